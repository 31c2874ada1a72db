apiVersion: millrace.dev/v1
kind: StreamTopic
metadata:
  name: orders
spec:
  clusterRef:
    name: events
  partitions: 12
  replicationFactor: 3
