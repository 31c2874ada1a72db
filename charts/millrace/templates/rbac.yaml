apiVersion: v1
kind: ServiceAccount
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-operator
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
rules:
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
  # storage.deletionPolicy: Delete.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, delete]
  # Racks.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: millrace-operator
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: millrace-operator
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: {{ .Release.Namespace | quote }}
