{{/* What the operator may do in each namespace that it serves. */}}
{{- define "millrace.rules" }}
  # Patched only to set the finalizer.
  - apiGroups: [millrace.dev]
    resources: [streamclusters, streamtopics]
    verbs: [get, list, watch, patch]
  - apiGroups: [millrace.dev]
    resources: [streamclusters/status, streamtopics/status]
    verbs: [patch]
  # Patched only to set the owner. The rest is held to be granted to each cluster's coordinators.
  - apiGroups: [millrace.dev]
    resources: [streamstates]
    verbs: [get, list, create, update, patch, delete]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  # By name only: never listed or watched.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, create, patch]
  # Deleted in rolling restarts, and created only in dry runs.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  # Grown with storage.size, and deleted under storage.deletionPolicy: Delete.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
{{- end }}

{{- define "millrace.nodeRules" }}
  # Racks.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
{{- end }}

{{- define "millrace.leaseRules" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [millrace-operator]
    verbs: [get, update]
{{- end }}

{{/* A role and its binding to the operator: in `namespace`, or without one in the whole cluster. */}}
{{- define "millrace.grant" }}
{{- $kind := .namespace | empty | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
rules:
{{- include .rules . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: {{ .home | quote }}
{{- end }}
