apiVersion: millrace.dev/v1
kind: StreamCluster
metadata:
  name: events
spec:
  replicas: 3
  storage:
    size: 100Gi
