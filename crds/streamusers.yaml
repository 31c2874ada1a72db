# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streamusers.millrace.dev
spec:
  group: millrace.dev
  names:
    categories:
    - millrace
    kind: StreamUser
    plural: streamusers
    singular: streamuser
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.clusterRef.name
      name: Cluster
      type: string
    - jsonPath: .spec.authentication.type
      name: Authentication
      type: string
    - jsonPath: .status.listener
      name: Listener
      type: string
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
        description: A user of a StreamCluster. The operator creates a Secret of the same name, ready to mount.
        properties:
          spec:
            description: The desired state of the user.
            properties:
              acls:
                description: The user's ACLs. Anything that they do not allow is denied.
                items:
                  properties:
                    effect:
                      description: Defaults to `Allow`. `Deny` takes precedence over any `Allow`.
                      enum:
                      - Allow
                      - Deny
                      - null
                      nullable: true
                      type: string
                    host:
                      description: The client's IP address, as the broker sees it. By default the ACL applies to every address.
                      nullable: true
                      pattern: ^(\*|[0-9A-Fa-f:.]{2,45})$
                      type: string
                    operations:
                      description: The operations to allow or deny. As in Kafka, allowing `Read`, `Write`, `Delete` or `Alter` also allows `Describe`.
                      items:
                        enum:
                        - All
                        - Read
                        - Write
                        - Create
                        - Delete
                        - Alter
                        - Describe
                        - ClusterAction
                        - DescribeConfigs
                        - AlterConfigs
                        - IdempotentWrite
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    resource:
                      description: The resource to which the ACL applies.
                      properties:
                        name:
                          description: The resource's name or prefix. The literal `*` matches every name. The type `Cluster` needs no name.
                          maxLength: 255
                          minLength: 1
                          nullable: true
                          type: string
                        patternType:
                          default: Literal
                          description: Whether `name` is a whole name (`Literal`) or a prefix (`Prefixed`).
                          enum:
                          - Literal
                          - Prefixed
                          type: string
                        type:
                          description: The resource type.
                          enum:
                          - Topic
                          - Group
                          - TransactionalId
                          - Cluster
                          type: string
                      required:
                      - type
                      type: object
                      x-kubernetes-validations:
                      - message: a resource needs a name, unless its type is Cluster
                        rule: self.type == 'Cluster' || has(self.name)
                  required:
                  - operations
                  - resource
                  type: object
                maxItems: 1000
                type: array
              authentication:
                default:
                  type: Scram
                description: How the user authenticates.
                properties:
                  passwordSecretRef:
                    description: The Secret that holds the password. By default the operator generates a password.
                    nullable: true
                    properties:
                      key:
                        default: password
                        description: The key in that Secret.
                        pattern: ^[-A-Za-z0-9._]{1,253}$
                        type: string
                      name:
                        description: The name of a Secret in this resource's namespace, other than the Secret that the operator creates for the user.
                        pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  type:
                    default: Scram
                    description: "`Scram` uses a password. `MutualTls` uses a client certificate that the operator issues and renews."
                    enum:
                    - Scram
                    - MutualTls
                    type: string
                type: object
                x-kubernetes-validations:
                - message: passwordSecretRef goes only with the type Scram
                  rule: self.type == 'Scram' || !has(self.passwordSecretRef)
              clusterRef:
                description: The StreamCluster that the user may use. Immutable.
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
              listener:
                description: The listener for which the settings in the user's Secret are written. Defaults to the first listener with the user's type of authentication. The credentials work on every listener of that type.
                nullable: true
                pattern: ^[a-z]([-a-z0-9]{0,10}[a-z0-9])?$
                type: string
              mountPath:
                description: The path at which the user's Secret will be mounted, which `librdkafka.conf` needs because it refers to certificates by file name. By default the names are relative to the working directory.
                maxLength: 255
                nullable: true
                pattern: ^[!-~]+$
                type: string
              quotas:
                description: The byte-rate quotas, which all of the user's clients share.
                nullable: true
                properties:
                  consumerByteRate:
                    description: The bytes per second that clients may fetch from each broker.
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$
                    x-kubernetes-int-or-string: true
                  producerByteRate:
                    description: The bytes per second that clients may produce to each broker, such as `10Mi`.
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$
                    x-kubernetes-int-or-string: true
                type: object
              userName:
                description: The user's name in Kafka. Defaults to the resource's name. Immutable.
                maxLength: 255
                nullable: true
                pattern: ^[A-Za-z0-9._@-]+$
                type: string
            required:
            - clusterRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the user, as the operator last observed it.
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
              listener:
                description: The listener for which the settings in the user's Secret are written.
                nullable: true
                type: string
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes, or -1 until the operator has observed the resource.
                format: int64
                type: integer
              principal:
                description: The principal by which ACLs and the brokers' logs name the user. Absent until the user has been created in the cluster.
                nullable: true
                type: string
              restrictions:
                description: The ACLs in effect that deny access or name a host. The operator records them so that omitting a field cannot lift a restriction.
                items:
                  properties:
                    effect:
                      description: Defaults to `Allow`. `Deny` takes precedence over any `Allow`.
                      enum:
                      - Allow
                      - Deny
                      - null
                      nullable: true
                      type: string
                    host:
                      description: The client's IP address, as the broker sees it. By default the ACL applies to every address.
                      nullable: true
                      pattern: ^(\*|[0-9A-Fa-f:.]{2,45})$
                      type: string
                    operations:
                      description: The operations to allow or deny. As in Kafka, allowing `Read`, `Write`, `Delete` or `Alter` also allows `Describe`.
                      items:
                        enum:
                        - All
                        - Read
                        - Write
                        - Create
                        - Delete
                        - Alter
                        - Describe
                        - ClusterAction
                        - DescribeConfigs
                        - AlterConfigs
                        - IdempotentWrite
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    resource:
                      description: The resource to which the ACL applies.
                      properties:
                        name:
                          description: The resource's name or prefix. The literal `*` matches every name. The type `Cluster` needs no name.
                          maxLength: 255
                          minLength: 1
                          nullable: true
                          type: string
                        patternType:
                          default: Literal
                          description: Whether `name` is a whole name (`Literal`) or a prefix (`Prefixed`).
                          enum:
                          - Literal
                          - Prefixed
                          type: string
                        type:
                          description: The resource type.
                          enum:
                          - Topic
                          - Group
                          - TransactionalId
                          - Cluster
                          type: string
                      required:
                      - type
                      type: object
                      x-kubernetes-validations:
                      - message: a resource needs a name, unless its type is Cluster
                        rule: self.type == 'Cluster' || has(self.name)
                  required:
                  - operations
                  - resource
                  type: object
                maxItems: 2000
                type: array
              restrictionsGeneration:
                description: The generation of the spec in which `restrictions` last changed.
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
        title: StreamUser
        type: object
        x-kubernetes-validations:
        - fieldPath: .spec.userName
          message: userName is immutable
          rule: "(has(self.spec.userName) ? self.spec.userName : self.metadata.name) == (has(oldSelf.spec.userName) ? oldSelf.spec.userName : oldSelf.metadata.name)"
    served: true
    storage: true
    subresources:
      status: {}
