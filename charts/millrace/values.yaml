# The operator's image, and that of every cluster which names none. No image is published:
# build one with deploy/Dockerfile.
image:
  repository: millrace
  tag: dev
  # Also for the pods of every cluster.
  pullPolicy: IfNotPresent

# The rest concerns only the operator's own pod. A StreamCluster has its own fields for these.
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
