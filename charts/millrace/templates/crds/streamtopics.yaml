{{- if .Values.crds.install }}
# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streamtopics.millrace.dev
spec:
  group: millrace.dev
  names:
    categories:
    - millrace
    kind: StreamTopic
    plural: streamtopics
    singular: streamtopic
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
    - jsonPath: .status.partitions
      name: Partitions
      type: integer
    - jsonPath: .status.replicationFactor
      name: Replicas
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
        description: A topic of a StreamCluster. The operator creates the topic, or adopts an existing one.
        properties:
          spec:
            description: The desired state of the topic.
            properties:
              clusterRef:
                description: The StreamCluster that holds the topic. Immutable.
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
              config:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Topic settings under Kafka's names, as strings, numbers or booleans.
                type: object
              deletionPolicy:
                default: Retain
                description: Whether deleting this resource keeps the topic (`Retain`), or deletes the topic and all its records after a grace period (`Delete`). A topic that another StreamTopic names is kept.
                enum:
                - Retain
                - Delete
                type: string
              partitions:
                description: The number of partitions, which can only increase. Defaults to the cluster's `num.partitions`.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
              replicationFactor:
                description: The number of replicas of each partition, which cannot exceed the number of brokers. Defaults to the cluster's `default.replication.factor` at the time when the topic is created. A change adds or removes replicas.
                format: int32
                maximum: 32767.0
                minimum: 1.0
                nullable: true
                type: integer
              topicName:
                description: The topic's name in Kafka. Defaults to the resource's name. Immutable.
                maxLength: 249
                nullable: true
                pattern: ^[A-Za-z0-9._-]+$
                type: string
            required:
            - clusterRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the topic, as the operator last observed it.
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
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes, or -1 until the operator has observed the resource.
                format: int64
                type: integer
              partitions:
                description: The number of partitions that the topic has.
                format: int32
                nullable: true
                type: integer
              previousTopicId:
                description: The topic's previous id. Present while the cluster is gone, and after the topic has been recreated without its records, until that loss is confirmed.
                nullable: true
                type: string
              replicationFactor:
                description: The number of replicas that every partition has.
                format: int32
                nullable: true
                type: integer
              topicId:
                description: The topic's id, as Kafka's tools print it.
                nullable: true
                type: string
              warnings:
                description: Problems that block nothing but deserve attention, such as a setting that has no effect.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: StreamTopic
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 249 characters, unless spec.topicName is set
          rule: has(self.spec.topicName) || size(self.metadata.name) <= 249
        - fieldPath: .spec.topicName
          message: topicName is immutable
          rule: "(has(self.spec.topicName) ? self.spec.topicName : self.metadata.name) == (has(oldSelf.spec.topicName) ? oldSelf.spec.topicName : oldSelf.metadata.name)"
        - fieldPath: .spec.partitions
          message: partitions cannot be fewer than the topic already has
          rule: "!has(self.spec.partitions) || !has(oldSelf.status) || !has(oldSelf.status.partitions) || self.spec.partitions >= oldSelf.status.partitions || (has(oldSelf.spec.partitions) && self.spec.partitions >= oldSelf.spec.partitions)"
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
