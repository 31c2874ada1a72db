{{- if .Values.crds.install }}
# These two roles are aggregated into Kubernetes' view, edit and admin roles. Neither covers StreamState.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-view
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [millrace.dev]
    resources: [streamclusters, streammirrors, streamtopics, streamusers]
    verbs: [get, list, watch]
  - apiGroups: [millrace.dev]
    resources: [streamclusters/scale, streamclusters/status, streammirrors/status, streamtopics/status, streamusers/status]
    verbs: [get]
  - apiGroups: [millrace.dev]
    resources: [streamconnects, streamconnectors]
    verbs: [get, list, watch]
  - apiGroups: [millrace.dev]
    resources: [streamconnects/scale, streamconnects/status, streamconnectors/status]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-edit
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [millrace.dev]
    resources: [streamclusters, streammirrors, streamtopics, streamusers]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [millrace.dev]
    resources: [streamconnects, streamconnectors]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [millrace.dev]
    resources: [streamclusters/scale, streamconnects/scale]
    verbs: [get, update, patch]
---
# This role is for teams that share a cluster. It is not aggregated, so bind it in their namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-tenant
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
rules:
  - apiGroups: [millrace.dev]
    resources: [streamtopics, streamusers]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
