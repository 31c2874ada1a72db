apiVersion: millrace.dev/v1
kind: StreamMirror
metadata:
  name: legacy
spec:
  clusterRef:
    name: events
  source:
    bootstrapServers: my-cluster-kafka-bootstrap.kafka.svc:9093
    secretRef:
      name: legacy-login
  topics:
    exclude: ["tmp-.*"]
  throttle: 50Mi
