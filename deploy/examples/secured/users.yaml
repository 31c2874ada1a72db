apiVersion: millrace.dev/v1
kind: StreamUser
metadata:
  name: admin
spec:
  clusterRef: {name: shared}
  listener: external
---
apiVersion: millrace.dev/v1
kind: StreamUser
metadata:
  name: billing
spec:
  clusterRef: {name: shared}
  acls:
    - resource: {type: Topic, name: billing-, patternType: Prefixed}
      operations: [Read, Write]
    - resource: {type: Group, name: billing}
      operations: [Read]
  quotas:
    producerByteRate: 10Mi
