# The image of the operator, and of every cluster that does not set its own. No image is published,
# so build one with deploy/Dockerfile.
image:
  repository: millrace
  tag: dev
  # The pods of every cluster use these too.
  pullPolicy: IfNotPresent

# The namespaces that the operator watches, which must exist. If the list is empty, the operator
# watches all namespaces and gets a ClusterRole.
namespaces: []
# A ClusterRole that reads nodes and PersistentVolumes. Without it, brokers have no racks, and node
# ports are advertised at the nodes' internal addresses.
readNodes: true
# A ClusterRole that sets the reclaim policy of the brokers' volumes to Retain, so that they outlive
# their namespace. A release that serves only some namespaces never gets it.
retainVolumes: true
# How long a deleted resource waits for a renamed successor before anything is deleted.
deletionGracePeriod: 1m
crds:
  # Installs the CustomResourceDefinitions and the roles for users. Only one release can own them.
  install: true
# text or json. The pods of every cluster use this format too, so a change restarts them.
logFormat: text
monitoring:
  # A PodMonitor and a PrometheusRule, which need the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # The namespace in which Prometheus runs, which every cluster then admits to its metrics. It is
  # required with podMonitor.
  prometheusNamespace: ""
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # Labels for those three objects, such as the `release` label by which kube-prometheus-stack selects.
  labels: {}
  # Where your readers find docs/runbook.md. Each alert links to its entry there.
  runbookUrl: docs/runbook.md

# The rest concerns only the operator's own pods. A StreamCluster has its own fields for these.
# One replica is the leader, and the others stand by. Clusters serve and fail over without any.
replicas: 1
imagePullSecrets: []
resources:
  requests:
    cpu: 50m
    memory: 64Mi
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
