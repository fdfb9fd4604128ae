{{- $name := include "rouse.name" . }}
{{- $own := list . "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "rouse.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "rouse.labels" $own | fromYaml) .Values.gateway.podLabels | toJson }}
      {{- with .Values.gateway.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "rouse.pod" . | nindent 6 }}
      {{- include "rouse.scheduling" .Values.gateway | indent 6 }}
      serviceAccountName: {{ $name }}-gateway
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int .Values.gateway.terminationGracePeriodSeconds }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rouse.selector" $own | nindent 14 }}
      containers:
        - name: gateway
          {{- include "rouse.container" . | nindent 10 }}
          args:
            - gateway
            - --operator={{ include "rouse.poolUrl" . }}
            - --peer-certs=/etc/rouse/peer
            - --queue-memory={{ .Values.gateway.queueMemory }}
            - --listen=:8443
            - --admin-listen=:9090
            {{- if .Values.gateway.accessLog }}
            - --access-log
            {{- end }}
            {{- with .Values.domain }}
            - --domain={{ . }}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/rouse/tls/tls.crt
            - --tls-key=/etc/rouse/tls/tls.key
            {{- end }}
            {{- if .Values.apiKeys.enabled }}
            - --api-keys=/etc/rouse/keys/keys.yaml
            {{- end }}
          env:
            - {name: ROUSE_LOG, value: {{ quote .Values.logLevel }}}
            - {name: ROUSE_URL, value: "http://localhost:9090"}
            {{- range .Values.gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8443}
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: peer, mountPath: /etc/rouse/peer, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/rouse/tls, readOnly: true}
            {{- end }}
            {{- if .Values.apiKeys.enabled }}
            - {name: keys, mountPath: /etc/rouse/keys, readOnly: true}
            {{- end }}
      volumes:
        - {name: peer, secret: {secretName: {{ $name }}-peer-gateway}}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ include "rouse.tlsSecret" . | quote }}}}
        {{- end }}
        {{- if .Values.apiKeys.enabled }}
        - {name: keys, secret: {secretName: {{ include "rouse.keysSecret" . | quote }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "rouse.labels" $own | nindent 4 }}
  {{- with .Values.gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "rouse.selector" $own | nindent 4 }}
  ports:
    - name: {{ include "rouse.scheme" . }}
      appProtocol: {{ include "rouse.scheme" . }}
      port: {{ include "rouse.servicePort" . }}
      targetPort: api
      {{- with .Values.gateway.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
# Apart from the API's, so that no load balancer ever exposes it.
apiVersion: v1
kind: Service
metadata:
  {{- include "rouse.metadata" (list . "admin") | nindent 2 }}
spec:
  selector:
    {{- include "rouse.selector" $own | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.gateway.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rouse.selector" $own | nindent 6 }}
{{- end }}
