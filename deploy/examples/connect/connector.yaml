# Copies a file of the workers' image into a topic, line by line.
apiVersion: millrace.dev/v1
kind: StreamConnector
metadata:
  name: license
spec:
  connectRef: {name: pipes}
  class: org.apache.kafka.connect.file.FileStreamSourceConnector
  config:
    file: /opt/kafka/LICENSE
    topic: pipes-license
    topic.creation.default.partitions: 1
    topic.creation.default.replication.factor: -1
    value.converter: org.apache.kafka.connect.storage.StringConverter
