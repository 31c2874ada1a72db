apiVersion: v1
kind: Namespace
metadata:
  name: events-staging
  labels:
    pod-security.kubernetes.io/enforce: restricted
  # Deleting a namespace deletes its claims, so a mistake in Git must not delete the namespace.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
