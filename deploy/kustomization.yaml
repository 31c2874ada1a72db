# To uninstall, delete deploy/operator instead. Deleting the CRDs deletes every cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - crds.yaml
  - operator
