{{/* What the operator reads when it starts. Any change of `worker` replaces every worker. */}}
{{- define "rouse.settings" -}}
{{- $name := include "rouse.name" . -}}
namespace: {{ quote .Release.Namespace }}
name: {{ $name }}
deployment: {{ $name }}-operator
clusterRole: {{ $name }}-operator
poolUrl: {{ include "rouse.poolUrl" . }}
publicUrl: {{ include "rouse.publicUrl" . }}
hasDomain: {{ not (empty .Values.domain) }}
{{- $pools := dict }}
{{- range $pool, $spec := .Values.pools }}
{{- if kindIs "map" $spec }}
{{- $_ := set $pools $pool $spec }}
{{- if and (eq ($spec.resource | default "") "none") (not $spec.deviceMemory) }}
{{- fail (printf "pools.%s has no device, so it needs deviceMemory" $pool) }}
{{- end }}
{{- if and $spec.maxWorkers (gt (max $spec.minWorkers $spec.spareWorkers) (int64 $spec.maxWorkers)) }}
{{- fail (printf "pools.%s has minWorkers or spareWorkers above maxWorkers; raise maxWorkers" $pool) }}
{{- end }}
{{- if and ($spec.cache).claimName ($spec.cache).hostPath }}
{{- fail (printf "pools.%s.cache may have claimName or hostPath, not both" $pool) }}
{{- end }}
{{- end }}
{{- end }}
pools: {{ toJson $pools }}
vllmImage: {{ quote .Values.vllm.image }}
allowed: {{ .Values.allowed | default dict | toJson }}
{{- if .Values.usage.claimName }}
usageFolder: /usage/records
{{- end }}
{{- if include "rouse.makesCertificate" . }}
certificate:
  secret: {{ include "rouse.tlsSecret" . }}
  authoritySecret: {{ $name }}-authority
  names:
    {{- with .Values.domain }}
    - {{ quote . }}
    - "*.{{ . }}"
    {{- end }}
    - {{ include "rouse.serviceHost" . }}
    - {{ include "rouse.serviceHost" . }}.cluster.local
    - {{ $name }}.{{ .Release.Namespace }}
    - localhost
    {{- range .Values.tls.extraNames }}
    - {{ quote . }}
    {{- end }}
{{- end }}
{{- if include "rouse.makesKeys" . }}
keys:
  secret: {{ include "rouse.keysSecret" . }}
  firstKeySecret: {{ $name }}-first-key
{{- end }}
worker:
  metadata:
    labels:
      {{- include "rouse.selector" (list . "worker") | nindent 6 }}
  spec:
    {{- include "rouse.pod" . | nindent 4 }}
    serviceAccountName: {{ $name }}-worker
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: {{ int .Values.worker.terminationGracePeriodSeconds }}
    containers:
      - name: worker
        {{- include "rouse.container" . | nindent 8 }}
        env:
          - {name: ROUSE_DRAIN_TIMEOUT, value: {{ sub .Values.worker.terminationGracePeriodSeconds 10 | max 0 }}s}
          {{- include "rouse.storageEnv" . | nindent 10 }}
        envFrom: {{ toJson .Values.storage.envFrom }}
        volumeMounts: {{ concat (list (dict "name" "tmp" "mountPath" "/tmp") (dict "name" "peer" "mountPath" "/etc/rouse/peer" "readOnly" true)) .Values.storage.volumeMounts | toJson }}
    volumes: {{ concat (list (dict "name" "tmp" "emptyDir" dict) (dict "name" "peer" "secret" (dict "secretName" (printf "%s-peer-worker" $name)))) .Values.storage.volumes | toJson }}
{{- end }}
