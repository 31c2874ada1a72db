# For the cluster in ../secured.
apiVersion: millrace.dev/v1
kind: StreamConnect
metadata:
  name: pipes
spec:
  clusterRef: {name: shared}
  userRef: {name: pipes}
  replicas: 2
---
apiVersion: millrace.dev/v1
kind: StreamUser
metadata:
  name: pipes
spec:
  clusterRef: {name: shared}
  acls:
    # The workers' own three topics, and those that their connectors use.
    - resource: {type: Topic, name: pipes-, patternType: Prefixed}
      operations: [Read, Write, Create, DescribeConfigs]
    - resource: {type: Group, name: pipes-connect}
      operations: [Read]
    # Each sink connector reads in the group connect-NAME.
    - resource: {type: Group, name: connect-, patternType: Prefixed}
      operations: [Read]
