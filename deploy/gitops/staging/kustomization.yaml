# The base, on one small broker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: events-staging
resources:
  - namespace.yaml
  - ../base
patches:
  - target: {kind: StreamCluster}
    patch: |-
      - {op: replace, path: /spec/replicas, value: 1}
      - {op: replace, path: /spec/storage/size, value: 1Gi}
      - {op: add, path: /spec/coordinator, value: {replicas: 1}}
  - target: {kind: StreamTopic}
    patch: |-
      - {op: replace, path: /spec/replicationFactor, value: 1}
