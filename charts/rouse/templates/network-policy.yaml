{{- if .Values.networkPolicy.enabled }}
{{- $pods := dict }}
{{- range list "gateway" "operator" "worker" }}
{{- $_ := set $pods . (dict "matchLabels" (include "rouse.selector" (list $ .) | fromYaml) | toJson) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rouse.metadata" (list . "gateway") | nindent 2 }}
spec:
  podSelector: {{ $pods.gateway }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: 9090}]
      from: {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rouse.metadata" (list . "operator") | nindent 2 }}
spec:
  podSelector: {{ $pods.operator }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7000}]
      from:
        - podSelector: {{ $pods.gateway }}
        - podSelector: {{ $pods.worker }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rouse.metadata" (list . "worker") | nindent 2 }}
spec:
  podSelector: {{ $pods.worker }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7001}]
      from:
        - podSelector: {{ $pods.gateway }}
        - podSelector: {{ $pods.operator }}
{{- end }}
