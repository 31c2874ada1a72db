# For a GitRepository named millrace that holds this tree. Flux needs no help to judge the resources'
# health, since their status follows kstatus.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: millrace-operator
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: millrace}
  path: ./deploy
  interval: 10m
  wait: true
  # The CRDs are annotated against pruning, which would delete every cluster.
  prune: true
  images:
    - {name: millrace, newName: registry.example.com/millrace, newTag: dev}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: events-staging
  namespace: flux-system
spec:
  dependsOn:
    - name: millrace-operator
  sourceRef: {kind: GitRepository, name: millrace}
  path: ./deploy/gitops/staging
  interval: 10m
  wait: true
  timeout: 10m
  prune: true
