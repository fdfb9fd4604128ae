{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rouse.metadata" (list . "alerts") | nindent 2 }}
    {{- range $key, $value := .Values.alerts.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
