{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rouse.metadata" (list . "gateway") | nindent 2 }}
    {{- range $key, $value := .Values.serviceMonitor.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "rouse.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
