{{/* What the operator may do in each namespace that it serves. */}}
{{- define "millrace.rules" }}
  # Patched only to set the finalizer.
  - apiGroups: [millrace.dev]
    resources: [streamclusters, streamtopics, streamusers]
    verbs: [get, list, watch, patch]
  - apiGroups: [millrace.dev]
    resources: [streammirrors]
    verbs: [get, list, watch]
  - apiGroups: [millrace.dev]
    resources: [streamclusters/status, streammirrors/status, streamtopics/status, streamusers/status]
    verbs: [patch]
  # Only a connector is patched, to set the finalizer.
  - apiGroups: [millrace.dev]
    resources: [streamconnects]
    verbs: [get, list, watch]
  - apiGroups: [millrace.dev]
    resources: [streamconnectors]
    verbs: [get, list, watch, patch]
  - apiGroups: [millrace.dev]
    resources: [streamconnects/status, streamconnectors/status]
    verbs: [patch]
  # The operator patches only the owner. It needs the other verbs to grant them to the coordinators.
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
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  # Read only by name, and never listed or watched.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update, patch]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, create, patch]
  # Deleted in rolling restarts, created only in dry runs, and annotated to refresh their certificates.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  # Grown with storage.size, and deleted under storage.deletionPolicy: Delete.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
{{- end }}

{{- define "millrace.nodeRules" }}
  # Nodes supply the brokers' racks and external addresses.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # Read to report whether the volumes outlive their claims.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list]
{{- end }}

{{- define "millrace.volumeRules" }}
  # Patched only to follow storage.deletionPolicy, and never deleted.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, patch]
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
