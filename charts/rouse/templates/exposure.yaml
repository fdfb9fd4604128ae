{{- $name := include "rouse.name" . }}
{{- $own := list . "gateway" }}
{{- $hosts := .Values.domain | empty | ternary list (list .Values.domain (printf "*.%s" .Values.domain)) }}
{{- if and (or .Values.ingress.enabled .Values.httpRoute.enabled) (not $hosts) }}
{{- fail "an Ingress or HTTPRoute needs a host name; set `domain`" }}
{{- end }}
{{- if .Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
  {{- /* A reply that is not streamed sends nothing while its model wakes. */}}
  {{- $nginx := dict "backend-protocol" (include "rouse.scheme" . | upper) "proxy-read-timeout" "900" "proxy-body-size" "8m" }}
  {{- $annotations := deepCopy .Values.ingress.annotations }}
  {{- range $key, $value := $nginx }}
  {{- $annotations = merge $annotations (dict (printf "nginx.ingress.kubernetes.io/%s" $key) $value) }}
  {{- end }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: {{ toJson $hosts }}
      {{- with .Values.ingress.secretName | default (.Values.tls.enabled | ternary (include "rouse.tlsSecret" .) "") }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $name }}, port: {number: {{ include "rouse.servicePort" $ }}}}}
    {{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
{{- if not .Values.httpRoute.parentRefs }}
{{- fail "an HTTPRoute needs a Gateway; set `httpRoute.parentRefs`" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  hostnames: {{ toJson $hosts }}
  rules:
    - backendRefs: [{name: {{ $name }}, port: {{ include "rouse.servicePort" . }}}]
      # The gateway has deadlines of its own.
      timeouts: {request: 0s}
{{- end }}
{{- if and .Values.tls.enabled .Values.tls.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
spec:
  secretName: {{ include "rouse.tlsSecret" . | quote }}
  issuerRef: {{ toJson .Values.tls.certManager.issuerRef }}
  {{- /* A public authority signs no name inside the cluster. */}}
  {{- $names := $hosts | default (list (include "rouse.serviceHost" .)) }}
  {{- $addresses := list }}
  {{- range .Values.tls.extraNames }}
  {{- if regexMatch "^[0-9.]+$|:" . }}
  {{- $addresses = append $addresses . }}
  {{- else }}
  {{- $names = append $names . }}
  {{- end }}
  {{- end }}
  dnsNames: {{ toJson $names }}
  {{- with $addresses }}
  ipAddresses: {{ toJson . }}
  {{- end }}
{{- end }}
