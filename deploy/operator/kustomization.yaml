# The operator without the CRDs or its namespace. Deleting it leaves every cluster running.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - operator.yaml
# Makes `images:`, here or in an overlay, also set the image of the clusters.
configurations:
  - image-fields.yaml
