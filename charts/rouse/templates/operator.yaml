{{- $name := include "rouse.name" . }}
{{- $own := list . "operator" }}
{{- $settings := include "rouse.settings" . | fromYaml | toPrettyJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
data:
  settings.json: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "rouse.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "rouse.labels" $own | fromYaml) .Values.operator.podLabels | toJson }}
      annotations: {{ merge (dict "rouse.dev/settings" (sha256sum $settings)) .Values.operator.podAnnotations | toJson }}
    spec:
      {{- include "rouse.pod" . | nindent 6 }}
      {{- include "rouse.scheduling" .Values.operator | indent 6 }}
      serviceAccountName: {{ $name }}-operator
      containers:
        - name: operator
          {{- include "rouse.container" . | nindent 10 }}
          args:
            - operator
            - --settings=/etc/rouse/settings.json
            - --identity=$(POD_NAME)
            - --listen=$(POD_IP)
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if .Values.apiKeys.enabled }}
            - {name: ROUSE_KEYS_SECRET, value: {{ include "rouse.keysSecret" . | quote }}}
            {{- end }}
            {{- if .Values.usage.claimName }}
            - {name: ROUSE_USAGE_DIR, value: /usage/records}
            {{- end }}
            {{- include "rouse.storageEnv" . | nindent 12 }}
          {{- with .Values.storage.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: pool, containerPort: 7000}
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/rouse, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.usage.claimName }}
            - {name: usage, mountPath: /usage}
            {{- end }}
            {{- range .Values.storage.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}-operator}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.usage.claimName }}
        - {name: usage, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.storage.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# Only the leader listens. A client that the Service sends to another is refused, and tries again.
apiVersion: v1
kind: Service
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "rouse.selector" $own | nindent 4 }}
  ports:
    - {name: pool, port: 7000, targetPort: pool}
