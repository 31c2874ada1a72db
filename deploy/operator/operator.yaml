# Generated from charts/millrace by deploy/render.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: millrace-operator
  namespace: "millrace-system"
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-operator
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
rules:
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-operator-nodes-millrace-system
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
rules:
  # Nodes supply the brokers' racks and external addresses.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # Read to report whether the volumes outlive their claims.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-operator-volumes
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
rules:
  # Patched only to follow storage.deletionPolicy, and never deleted.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: millrace-operator
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: millrace-operator
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: "millrace-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: millrace-operator-nodes-millrace-system
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: millrace-operator-nodes-millrace-system
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: "millrace-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: millrace-operator-volumes
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: millrace-operator-volumes
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: "millrace-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: millrace-operator-lease
  namespace: "millrace-system"
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [millrace-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: millrace-operator-lease
  namespace: "millrace-system"
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: millrace-operator-lease
subjects:
  - kind: ServiceAccount
    name: millrace-operator
    namespace: "millrace-system"
---
# These two roles are aggregated into Kubernetes' view, edit and admin roles. Neither covers StreamState.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-view
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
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
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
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
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
rules:
  - apiGroups: [millrace.dev]
    resources: [streamtopics, streamusers]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace-operator
  namespace: "millrace-system"
  labels:
    app.kubernetes.io/name: millrace
    app.kubernetes.io/component: operator
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: millrace
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: millrace
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: millrace-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "millrace:dev"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --image=$(IMAGE)
            - --image-pull-policy=IfNotPresent
            - --log-format=text
            - --metrics-listen=$(POD_IP):9095
            - --deletion-grace-period=1m
          env:
            - name: IMAGE
              value: "millrace:dev"
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: 9095
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /livez
              port: metrics
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
