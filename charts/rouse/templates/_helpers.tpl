{{/* What the names of the release's objects begin with. */}}
{{- define "rouse.name" -}}
{{- $name := replace "." "-" .Release.Name }}
{{- $isApt := and (contains "rouse" $name) (regexMatch "^[a-z]" $name) }}
{{- $isApt | ternary $name (printf "rouse-%s" $name) | trunc 40 | trimAll "-" }}
{{- end }}

{{/* These three take (list $ COMPONENT). */}}
{{- define "rouse.selector" -}}
app.kubernetes.io/name: rouse
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rouse.labels" -}}
{{ include "rouse.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "rouse.metadata" -}}
name: {{ include "rouse.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "rouse.labels" . | nindent 2 }}
{{- end }}

{{/* What all pods have, and all their containers. */}}
{{- define "rouse.pod" -}}
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "rouse.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{/* Takes the values of the gateway or of the operator. */}}
{{- define "rouse.scheduling" -}}
{{- range $field, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* The environment of those who read sources, as items of a list. */}}
{{- define "rouse.storageEnv" -}}
{{- $own := dict "ROUSE_LOG" .Values.logLevel "HF_HOME" "/tmp/hub" }}
{{- range .Values.storage.env }}
{{- $own = omit $own .name }}
{{- end }}
{{- range $name, $value := $own }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- range .Values.storage.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "rouse.poolUrl" -}}
https://{{ include "rouse.name" . }}-operator.{{ .Release.Namespace }}.svc:7000
{{- end }}

{{- define "rouse.scheme" -}}
{{ .Values.tls.enabled | ternary "https" "http" }}
{{- end }}

{{- define "rouse.servicePort" -}}
{{ .Values.gateway.service.port | default (.Values.tls.enabled | ternary 443 80) }}
{{- end }}

{{- define "rouse.serviceHost" -}}
{{ include "rouse.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "rouse.publicUrl" -}}
{{- if .Values.domain -}}
{{- $isProxied := or .Values.ingress.enabled .Values.httpRoute.enabled -}}
{{ $isProxied | ternary "https" (include "rouse.scheme" .) }}://{{ .Values.domain }}{{ with .Values.publicPort }}:{{ . }}{{ end }}
{{- else -}}
{{ include "rouse.scheme" . }}://{{ include "rouse.serviceHost" . }}{{ with .Values.gateway.service.port }}:{{ . }}{{ end }}
{{- end -}}
{{- end }}

{{- define "rouse.tlsSecret" -}}
{{ .Values.tls.secretName | default (printf "%s-tls" (include "rouse.name" .)) }}
{{- end }}

{{- define "rouse.keysSecret" -}}
{{ .Values.apiKeys.secretName | default (printf "%s-keys" (include "rouse.name" .)) }}
{{- end }}

{{/* Not empty if the operator is to make them. */}}
{{- define "rouse.makesCertificate" -}}
{{ if and .Values.tls.enabled (not .Values.tls.secretName) (not .Values.tls.certManager.issuerRef) }}yes{{ end }}
{{- end }}

{{- define "rouse.makesKeys" -}}
{{ if and .Values.apiKeys.enabled (not .Values.apiKeys.secretName) }}yes{{ end }}
{{- end }}
