{{- $name := include "rouse.name" . }}
{{- $own := list . "operator" }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (printf "%s-operator" $name) "namespace" .Release.Namespace) | toJson }}
{{- range $role := list "operator" "gateway" "worker" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rouse.metadata" (list $ $role) | nindent 2 }}
  {{- if and (ne $role "gateway") $.Values.storage.serviceAccountAnnotations }}
  annotations: {{ toJson $.Values.storage.serviceAccountAnnotations }}
  {{- end }}
automountServiceAccountToken: {{ eq $role "operator" }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "rouse.labels" $own | nindent 4 }}
rules:
  - {apiGroups: [rouse.dev], resources: [models], verbs: [list, watch]}
  - {apiGroups: [rouse.dev], resources: [gpupools], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [rouse.dev], resources: [models/status, gpupools/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  # It owns the pools of the chart's values.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ $name }}-operator], verbs: [get]}
  {{- if not (kindIs "slice" .Values.secretNamespaces) }}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "rouse.labels" $own | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-operator}
subjects: {{ $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $name }}-operator], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-operator], verbs: [get, update]}
  {{- $secrets := list }}
  {{- range list "authority" "gateway" "operator" "worker" }}
  {{- $secrets = append $secrets (printf "%s-peer-%s" $name .) }}
  {{- end }}
  {{- if include "rouse.makesCertificate" . }}
  {{- $secrets = concat $secrets (list (include "rouse.tlsSecret" .) (printf "%s-authority" $name)) }}
  {{- end }}
  {{- if .Values.apiKeys.enabled }}
  {{- $secrets = append $secrets (include "rouse.keysSecret" .) }}
  {{- end }}
  {{- if include "rouse.makesKeys" . }}
  {{- $secrets = append $secrets (printf "%s-first-key" $name) }}
  {{- end }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $secrets }}, verbs: [get, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rouse.metadata" $own | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects: {{ $subjects }}
{{- range .Values.secretNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}-secrets, namespace: {{ quote . }}}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}-secrets, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-secrets}
subjects: {{ $subjects }}
{{- end }}
