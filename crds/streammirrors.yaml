# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streammirrors.millrace.dev
spec:
  group: millrace.dev
  names:
    categories:
    - millrace
    kind: StreamMirror
    plural: streammirrors
    singular: streammirror
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.topics
      name: Topics
      type: integer
    - jsonPath: .status.lagRecords
      name: Lag
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: Copies topics and group offsets from another Kafka-compatible cluster, keeping every offset.
        properties:
          spec:
            description: The desired state of the mirror.
            properties:
              clusterRef:
                description: The target StreamCluster, which must be in this namespace. Immutable.
                properties:
                  name:
                    description: The StreamCluster's name.
                    maxLength: 40
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    type: string
                  namespace:
                    description: The StreamCluster's namespace. Defaults to this resource's namespace. A cluster in another namespace must list this resource's namespace in `allowedNamespaces`.
                    maxLength: 63
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: clusterRef is immutable
                  rule: self == oldSelf
              groups:
                default:
                  include:
                  - .*
                description: The consumer groups whose offsets to copy.
                properties:
                  exclude:
                    description: Regular expressions, none of which may match the whole name.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 100
                    type: array
                  include:
                    default:
                    - .*
                    description: Regular expressions, one of which must match the whole name. By default all names match.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 100
                    type: array
                type: object
              promotionTimeoutSeconds:
                default: 60
                description: "How long a promotion may take before the mirror is `Stalled`. The promotion then keeps waiting, and gives up no records. With 0, a promotion takes effect at once: records that are not copied yet are never copied, and open transactions are aborted."
                format: int32
                maximum: 86400.0
                minimum: 0.0
                type: integer
              replicationFactor:
                description: The replication factor of newly mirrored topics. Defaults to the cluster's `default.replication.factor`.
                format: int32
                maximum: 32767.0
                minimum: 1.0
                nullable: true
                type: integer
              source:
                description: The source cluster.
                properties:
                  bootstrapServers:
                    description: The source's bootstrap servers, as `host:port` separated by commas. Every broker of the target must be able to reach every broker of the source.
                    maxLength: 4096
                    minLength: 1
                    type: string
                  secretRef:
                    description: A Secret in this namespace with any of `username` and `password`, `ca.crt`, `tls.crt` and `tls.key`, `sasl.mechanism` and `security.protocol`. A StreamUser's Secret works unchanged.
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name, in this resource's namespace.
                        pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                required:
                - bootstrapServers
                type: object
              state:
                default: Mirroring
                description: "`Mirroring` copies records, and `Paused` does not. In both states, the mirrored topics reject producers. `Promoted` finishes copying and opens the topics to producers. A promotion cannot be undone."
                enum:
                - Mirroring
                - Paused
                - Promoted
                type: string
                x-kubernetes-validations:
                - message: a promotion cannot be undone
                  rule: oldSelf != 'Promoted' || self == 'Promoted'
              throttle:
                description: The bytes per second that each broker may fetch from the source, such as `20Mi`. By default there is no limit.
                nullable: true
                pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$
                x-kubernetes-int-or-string: true
              topics:
                default:
                  include:
                  - .*
                description: The topics to copy. Internal topics are never copied.
                properties:
                  exclude:
                    description: Regular expressions, none of which may match the whole name.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 100
                    type: array
                  include:
                    default:
                    - .*
                    description: Regular expressions, one of which must match the whole name. By default all names match.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 100
                    type: array
                type: object
            required:
            - clusterRef
            - source
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the mirror, as the operator last observed it.
            nullable: true
            properties:
              conditions:
                description: The conditions `Ready`, `Reconciling` and `Stalled`. Their messages say what the operator is waiting for and what to do. A StreamCluster with object storage also has `BackedUp`.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              groups:
                description: The number of the source's consumer groups that have offsets in the mirrored topics.
                format: int64
                nullable: true
                type: integer
              lagRecords:
                description: The number of offsets by which the mirrored topics lag behind the source. Absent while the lag is unknown.
                format: int64
                nullable: true
                type: integer
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes, or -1 until the operator has observed the resource.
                format: int64
                type: integer
              partitions:
                description: The number of partitions in the mirrored topics.
                format: int64
                nullable: true
                type: integer
              problems:
                description: The reasons why some topics or groups are not being copied.
                items:
                  type: string
                type: array
              state:
                description: "The state that is in effect: `Mirroring`, `Paused`, `Promoting` or `Promoted`."
                nullable: true
                type: string
              topics:
                description: The number of mirrored topics.
                format: int64
                nullable: true
                type: integer
              warnings:
                description: Problems that block nothing but deserve attention, such as a setting that has no effect.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: StreamMirror
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
