# The operator's image, and that of every cluster which names none. No image is published:
# build one with deploy/Dockerfile.
image:
  repository: millrace
  tag: dev
  # Also for the pods of every cluster.
  pullPolicy: IfNotPresent

# The namespaces to serve, which must exist. With none, it serves all and gets a ClusterRole.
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
  # The definitions, and the roles that open them to users. Only one release can have them.
  install: true
# text or json. Also for the pods of every cluster, which a change restarts.
logFormat: text
monitoring:
  # A PodMonitor and a PrometheusRule, which need the Prometheus operator's definitions.
  podMonitor: false
  alerts: false
  # The namespace in which Prometheus runs, which every cluster then admits to its metrics. It is
  # required with podMonitor.
  prometheusNamespace: ""
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # For all three, such as the `release` label by which kube-prometheus-stack selects.
  labels: {}
  # Where your readers find docs/runbook.md. Each alert links to its entry there.
  runbookUrl: docs/runbook.md

# The rest concerns only the operator's own pods. A StreamCluster has its own fields for these.
# One is at work, and the others stand by. Clusters serve and fail over without any.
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
