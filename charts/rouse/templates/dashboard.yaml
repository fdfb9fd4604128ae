{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rouse.metadata" (list . "dashboard") | nindent 2 }}
    {{- range $key, $value := .Values.dashboard.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
data:
  rouse.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
