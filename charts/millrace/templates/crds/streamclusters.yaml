{{- if .Values.crds.install }}
# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streamclusters.millrace.dev
spec:
  group: millrace.dev
  names:
    categories:
    - millrace
    kind: StreamCluster
    plural: streamclusters
    singular: streamcluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.replicas
      name: Brokers
      type: integer
    - jsonPath: .status.readyReplicas
      name: Available
      type: integer
    - jsonPath: .status.listeners[0].bootstrapServers
      name: Bootstrap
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
        description: "A Millrace cluster: brokers that speak the Kafka protocol, and their coordinators."
        properties:
          spec:
            description: The desired state of the cluster.
            properties:
              affinity:
                description: The brokers' affinity, as in `kubectl explain pod.spec.affinity`. Without a `podAntiAffinity` here, brokers prefer different nodes.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              allowedNamespaces:
                description: The other namespaces whose StreamTopics and StreamUsers may use this cluster, and the names that they may use. Every listener must require authentication. Removing an entry revokes the namespace's users and deletes nothing.
                items:
                  properties:
                    name:
                      description: The namespace's name.
                      pattern: ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$
                      type: string
                    prefixes:
                      description: The names of the namespace's topics, users, groups and transactional ids must start with one of these prefixes. End each prefix with a separator, because `shop` also covers `shopping`.
                      items:
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9._]{0,199}$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                  required:
                  - name
                  - prefixes
                  type: object
                maxItems: 1000
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              balancing:
                default:
                  mode: Auto
                description: Whether replicas are reassigned to balance the brokers, and the throttle for all reassignments.
                properties:
                  mode:
                    default: Auto
                    description: With `Auto`, replicas and leaders are reassigned until the brokers are balanced. With `Off`, they are reassigned only to drain a broker that is being removed, to change a replication factor, or on request.
                    enum:
                    - Auto
                    - "Off"
                    - false
                    x-kubernetes-preserve-unknown-fields: true
                  throttle:
                    description: "The replication throttle for reassignments: the bytes per second that each broker may send, and may receive, such as `20Mi`. Defaults to `100Mi`."
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$
                    x-kubernetes-int-or-string: true
                type: object
              certificates:
                default:
                  overlap: 30d
                description: How the certificates that clients hold are rotated.
                properties:
                  overlap:
                    default: 30d
                    description: How long clients have to load a new CA or a new client certificate before the old one stops working. The unit is `d`, `h`, `m` or `s`, and the maximum is `99d`.
                    pattern: ^([0-9]{1,3}[smh]|[0-9]{1,2}d)$
                    type: string
                type: object
              clientQuotas:
                description: Byte-rate quotas by `client.id`. A user's own quota takes precedence.
                items:
                  properties:
                    clientId:
                      description: The `client.id` whose clients share these rates. An entry without one is the default quota, which applies separately to each other `client.id`.
                      maxLength: 255
                      minLength: 1
                      nullable: true
                      type: string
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
                maxItems: 1000
                type: array
              config:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Cluster settings under Kafka's names, as strings, numbers or booleans. A change needs no restart.
                type: object
              coordinator:
                default:
                  healthCheckInterval: 500ms
                  replicas: 2
                description: "The coordinators, which do the job of Kafka's controller: they monitor the brokers and elect leaders."
                properties:
                  healthCheckInterval:
                    default: 500ms
                    description: The time between health checks, from `100ms` to `9999ms` or from `1s` to `60s`. A broker that misses three in a row is declared dead.
                    pattern: ^([1-9][0-9]{2,3}ms|[1-9]s|[1-5][0-9]s|60s)$
                    type: string
                  podTemplate:
                    description: Overrides that are merged last into the coordinators' pod template, as `podTemplate` is for brokers. The container is `coordinator`, and its image cannot be set here. A `serviceAccountName` is granted the coordinators' access to StreamStates.
                    nullable: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    default: 2
                    description: The number of coordinators. One is active and the others are standbys.
                    format: int32
                    maximum: 5.0
                    minimum: 1.0
                    type: integer
                  resources:
                    description: The compute resources of each coordinator. By default a coordinator requests 100m CPU and 128Mi of memory, and has no limit.
                    nullable: true
                    properties:
                      claims:
                        description: "Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.\n\nThis is an alpha field and requires enabling the DynamicResourceAllocation feature gate.\n\nThis field is immutable. It can only be set for containers."
                        items:
                          description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                          properties:
                            name:
                              description: Name must match the name of one entry in pod.spec.resourceClaims of the Pod where this field is used. It makes that resource available inside a container.
                              type: string
                            request:
                              description: Request is the name chosen for a request in the referenced claim. If empty, everything from the claim is made available, otherwise only the result of this request.
                              type: string
                          required:
                          - name
                          type: object
                        type: array
                      limits:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: "Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                      requests:
                        additionalProperties:
                          description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                          x-kubernetes-int-or-string: true
                        description: "Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                        type: object
                    type: object
                type: object
              image:
                description: The image of the brokers and coordinators. Defaults to the operator's own image. A change causes a rolling restart of the brokers. An image that is too old for the format level is rejected.
                nullable: true
                pattern: ^[!-~]+$
                type: string
              listeners:
                description: The listeners to which clients connect. The default is one internal listener named `plain`, on port 9092, without TLS or authentication. Adding or removing a listener causes a rolling restart of the brokers.
                items:
                  properties:
                    advertisedHost:
                      description: The host that each broker advertises, in which `{id}` is the broker's id. Defaults to the address of the broker's Service, node or load balancer.
                      maxLength: 253
                      nullable: true
                      pattern: ^([-A-Za-z0-9.:]|\{id\})+$
                      type: string
                    advertisedPort:
                      description: The port that each broker advertises, such as `443`, `"3100{id}"` or `"31000+{id}"`. It does not change the port of any Service.
                      nullable: true
                      pattern: ^[0-9]{1,5}(\+\{id\}|\{id\}[0-9]{0,3})?$
                      x-kubernetes-int-or-string: true
                    authentication:
                      description: How clients authenticate. Once any listener requires authentication, ACLs apply on all listeners.
                      nullable: true
                      properties:
                        type:
                          description: "`Scram` enables SCRAM-SHA-256 and SCRAM-SHA-512, and with TLS also PLAIN. `MutualTls` accepts the client certificates of StreamUsers."
                          enum:
                          - None
                          - Scram
                          - MutualTls
                          type: string
                      required:
                      - type
                      type: object
                    externalTrafficPolicy:
                      description: The traffic policy of an external listener's Services. Defaults to `Cluster`. `Local` preserves the clients' IP addresses, for ACLs that name a host.
                      enum:
                      - Cluster
                      - Local
                      - null
                      nullable: true
                      type: string
                    name:
                      description: The listener's name, of at most 12 lowercase letters, digits or '-'. It is part of the names of the listener's Services.
                      pattern: ^[a-z]([-a-z0-9]{0,10}[a-z0-9])?$
                      type: string
                    port:
                      description: The port of the listener's Services. The pods listen on the same port, except that 10000 is added to 9093, 9095 and ports below 1024.
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    serviceAnnotations:
                      additionalProperties:
                        type: string
                      description: Annotations for the Services of an external listener. In a value, `{id}` is the broker's id, or `bootstrap`.
                      type: object
                    tls:
                      description: Enables TLS. With `{}`, the cluster's clients CA signs the certificate.
                      nullable: true
                      properties:
                        certificateSecretRef:
                          description: A Secret with `tls.crt`, `tls.key` and optionally `ca.crt`, as cert-manager creates it. Brokers load a renewed certificate without a restart.
                          nullable: true
                          properties:
                            name:
                              description: The Secret's name, in this resource's namespace.
                              pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                              type: string
                          required:
                          - name
                          type: object
                      type: object
                    type:
                      default: Internal
                      description: "`Internal` is for clients inside the Kubernetes cluster. `NodePort` and `LoadBalancer` create a Service of that type for each broker, and one for bootstrapping."
                      enum:
                      - Internal
                      - NodePort
                      - LoadBalancer
                      type: string
                  required:
                  - name
                  - port
                  type: object
                  x-kubernetes-validations:
                  - message: an external listener must state authentication.type, even if None
                    rule: self.type == 'Internal' || has(self.authentication)
                  - message: MutualTls needs tls
                    rule: has(self.tls) || !has(self.authentication) || self.authentication.type != 'MutualTls'
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: each listener needs a port of its own
                  rule: self.all(a, self.exists_one(b, a.port == b.port))
              networkPolicy:
                default: {}
                description: Which pods may reach the listeners and the metrics. The internal ports admit only the cluster's own pods and the operator.
                properties:
                  clients:
                    description: The peers that may reach every listener, each as in `kubectl explain networkpolicy.spec.ingress.from`.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 100
                    type: array
                  metrics:
                    description: The peers that may scrape metrics, in addition to the cluster's namespace and the Prometheus namespace that the operator was given. With `OpenToClients`, anyone may scrape unless this list has a peer.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 100
                    type: array
                  mode:
                    description: Defaults to `Auto`, with which internal listeners without authentication, and the metrics port, admit only the cluster's namespace and the listed peers, while other listeners admit everyone. `OpenToClients` lets anyone reach all listeners, whatever other policies say. `ClosedToClients` admits only the listed peers to the listeners. `None` creates no NetworkPolicy.
                    enum:
                    - Auto
                    - OpenToClients
                    - ClosedToClients
                    - None
                    - null
                    nullable: true
                    type: string
                type: object
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels that a node must have to run a broker or a coordinator.
                type: object
              objectStorage:
                description: The bucket that holds the topics' history and a continuous backup. Adding it needs no restart. Deleting the StreamCluster leaves the bucket alone.
                nullable: true
                properties:
                  ambientCredentials:
                    description: With `true`, the pods get their credentials from the platform, as with workload identity. Both brokers and coordinators need access to the bucket, so name their service accounts in `podTemplate` and in `coordinator.podTemplate`.
                    type: boolean
                  backupInterval:
                    default: 10s
                    description: "The time between backups, which is about how much a restore loses: `1s` to `999s`, `1m` to `60m`, or `1h`."
                    pattern: ^([1-9][0-9]{0,2}s|([1-9]|[1-5][0-9]|60)m|1h)$
                    type: string
                  caSecretRef:
                    description: A Secret whose `ca.crt` holds the CA of the endpoint's certificate, if that is not a public CA.
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name, in this resource's namespace.
                        pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  credentialsSecretRef:
                    description: "A Secret whose keys are the provider's usual variables: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`; or `GOOGLE_SERVICE_ACCOUNT_KEY`; or `AZURE_STORAGE_ACCOUNT_NAME` and `AZURE_STORAGE_ACCOUNT_KEY`. A change of the Secret needs no restart."
                    nullable: true
                    properties:
                      name:
                        description: The Secret's name, in this resource's namespace.
                        pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  endpoint:
                    description: The URL of the store's API, such as `https://minio.storage.svc:9000`. Defaults to the provider's public endpoint.
                    maxLength: 512
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: endpoint must be an http:// or https:// URL without a user, a password or a query
                      rule: self.matches('^https?://([-A-Za-z0-9_.]+|\\[[0-9A-Fa-f:.]+\\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~/]*)?$')
                  region:
                    description: The region of an S3 bucket, such as `eu-west-1`.
                    nullable: true
                    pattern: ^[-A-Za-z0-9_.]{1,64}$
                    type: string
                  url:
                    description: "The bucket and an optional prefix, which no other cluster may use: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or `az://CONTAINER/PREFIX`."
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: url must be s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX, with only letters, digits and - _ . = in each part
                      rule: self.matches('^(s3|gs|az)://[-A-Za-z0-9_.=]+(/[-A-Za-z0-9_.=]+)*/?$')
                required:
                - url
                type: object
                x-kubernetes-validations:
                - message: "set exactly one of credentialsSecretRef and ambientCredentials: true"
                  rule: has(self.credentialsSecretRef) != (has(self.ambientCredentials) && self.ambientCredentials)
              podTemplate:
                description: Overrides that are merged last into the brokers' pod template, as in `kubectl explain statefulset.spec.template`. Containers and volumes merge by name, and the broker's container is `broker`. Coordinators also get the template's `imagePullSecrets` and `priorityClassName`.
                nullable: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              rack:
                default:
                  topologyKey: topology.kubernetes.io/zone
                description: How brokers are grouped into racks. A partition's replicas go to different racks.
                properties:
                  topologyKey:
                    default: topology.kubernetes.io/zone
                    description: The node label whose value is a broker's rack.
                    pattern: ^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                    type: string
                type: object
              recovery:
                description: Administrator overrides, which give up volumes or records so that the cluster can stop waiting for them. `status.recovery` shows what to write here. An entry that has taken effect has no further effect, and may stay.
                properties:
                  acceptDataLoss:
                    description: The offline partitions that may hold an unclean leader election. Each elects the most complete replica that responds, even an empty one. `status.losses` then lists the lost offsets.
                    items:
                      properties:
                        leaderEpoch:
                          description: The leader epoch in which the partition has no leader. The entry applies only to this epoch.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                        partition:
                          description: The partition's index.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                        topic:
                          description: The topic's name.
                          maxLength: 249
                          type: string
                        topicId:
                          description: The topic's id, which keeps the entry from applying to a later topic of the same name.
                          nullable: true
                          pattern: ^[-A-Za-z0-9_]{21}[AQgw]$
                          type: string
                      required:
                      - leaderEpoch
                      - partition
                      - topic
                      type: object
                    maxItems: 1000
                    type: array
                  acknowledgedLosses:
                    description: The ids of acknowledged losses. `status.losses` keeps each loss until its id is listed here. An id is never reused.
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 1000
                    type: array
                  lostVolumes:
                    description: The ids of volumes that are permanently lost. The cluster stops waiting for them and rejects them from then on, even after the entry is removed. A volume that a running broker uses cannot be listed.
                    items:
                      pattern: ^[-A-Za-z0-9_]{21}[AQgw]$
                      type: string
                    maxItems: 1000
                    type: array
                type: object
              replicas:
                default: 3
                description: The number of brokers. A broker is drained before it is removed, so the number cannot fall below any topic's replication factor.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                type: integer
              resources:
                description: The compute resources of each broker. By default a broker requests 250m CPU and 512Mi of memory, and has no limit.
                nullable: true
                properties:
                  claims:
                    description: "Claims lists the names of resources, defined in spec.resourceClaims, that are used by this container.\n\nThis is an alpha field and requires enabling the DynamicResourceAllocation feature gate.\n\nThis field is immutable. It can only be set for containers."
                    items:
                      description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                      properties:
                        name:
                          description: Name must match the name of one entry in pod.spec.resourceClaims of the Pod where this field is used. It makes that resource available inside a container.
                          type: string
                        request:
                          description: Request is the name chosen for a request in the referenced claim. If empty, everything from the claim is made available, otherwise only the result of this request.
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  limits:
                    additionalProperties:
                      description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                      x-kubernetes-int-or-string: true
                    description: "Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                    type: object
                  requests:
                    additionalProperties:
                      description: "Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.\n\nThe serialization format is:\n\n``` <quantity>        ::= <signedNumber><suffix>\n\n\t(Note that <suffix> may be empty, from the \"\" case in <decimalSI>.)\n\n<digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= \"+\" | \"-\" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei\n\n\t(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)\n\n<decimalSI>       ::= m | \"\" | k | M | G | T | P | E\n\n\t(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)\n\n<decimalExponent> ::= \"e\" <signedNumber> | \"E\" <signedNumber> ```\n\nNo matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.\n\nWhen a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.\n\nBefore serializing, Quantity will be put in \"canonical form\". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:\n\n- No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.\n\nThe sign will be omitted unless the number is negative.\n\nExamples:\n\n- 1.5 will be serialized as \"1500m\" - 1.5Gi will be serialized as \"1536Mi\"\n\nNote that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.\n\nNon-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)\n\nThis format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation."
                      x-kubernetes-int-or-string: true
                    description: "Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                    type: object
                type: object
              restore:
                description: Starts a new cluster from the last complete backup in `objectStorage.url`.
                nullable: true
                properties:
                  mode:
                    description: "`TakeOver` replaces a lost cluster, and continues its backups. It has no effect once the cluster has data, so it may stay in the manifest. `ReadOnly` is a drill, which never writes to the bucket and rejects producers. It lasts for the cluster's life."
                    enum:
                    - TakeOver
                    - ReadOnly
                    type: string
                required:
                - mode
                type: object
              storage:
                default:
                  deletionPolicy: Retain
                  size: 10Gi
                description: The volume of each broker.
                properties:
                  deletionPolicy:
                    default: Retain
                    description: Whether deleting the StreamCluster keeps the PersistentVolumeClaims and the CAs (`Retain`), or deletes them after a grace period (`Delete`). A new StreamCluster of the same name adopts what was kept.
                    enum:
                    - Retain
                    - Delete
                    type: string
                  size:
                    default: 10Gi
                    description: The size of each volume, such as `100Gi`. The size can be increased if the StorageClass allows volume expansion.
                    nullable: true
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$
                    x-kubernetes-int-or-string: true
                  storageClassName:
                    description: The StorageClass of the volumes. Defaults to the Kubernetes cluster's default class. It cannot change once the cluster exists.
                    nullable: true
                    type: string
                type: object
              superUsers:
                description: The users to whom ACLs do not apply, without the `User:` prefix. `ANONYMOUS` stands for every client that has not authenticated.
                items:
                  pattern: ^[^:*]{1,255}$
                  type: string
                maxItems: 100
                type: array
              tolerations:
                description: The taints that brokers and coordinators tolerate.
                items:
                  description: The pod this Toleration is attached to tolerates any taint that matches the triple <key,value,effect> using the matching operator <operator>.
                  properties:
                    effect:
                      description: Effect indicates the taint effect to match. Empty means match all taint effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                      type: string
                    key:
                      description: Key is the taint key that the toleration applies to. Empty means match all taint keys. If the key is empty, operator must be Exists; this combination means to match all values and all keys.
                      type: string
                    operator:
                      description: Operator represents a key's relationship to the value. Valid operators are Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so that a pod can tolerate all taints of a particular category.
                      type: string
                    tolerationSeconds:
                      description: TolerationSeconds represents the period of time the toleration (which must be of effect NoExecute, otherwise this field is ignored) tolerates the taint. By default, it is not set, which means tolerate the taint forever (do not evict). Zero and negative values will be treated as 0 (evict immediately) by the system.
                      format: int64
                      type: integer
                    value:
                      description: Value is the taint value the toleration matches to. If the operator is Exists, the value should be empty, otherwise just a regular string.
                      type: string
                  type: object
                type: array
              upgrade:
                default:
                  finalizeAfter: 1h
                description: When an upgrade to a new release is finalized.
                properties:
                  finalizeAfter:
                    default: 1h
                    description: How long every process must have run a new release before the upgrade is finalized, in `s`, `m`, `h` or `d`, or `Never`. Finalizing raises the format level, after which a rollback is impossible.
                    pattern: ^(Never|[0-9]{1,4}[smhd])$
                    type: string
                type: object
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the cluster, as the operator last observed it.
            nullable: true
            properties:
              activeCoordinator:
                description: The pod of the active coordinator. Absent while no active coordinator responds.
                nullable: true
                type: string
              certificates:
                description: The CA that clients must trust, and the rotations that are in progress.
                nullable: true
                properties:
                  clientsCa:
                    description: The CA certificates that clients of a TLS listener must trust, in PEM. There are two during a rotation, and otherwise one.
                    type: string
                  clientsRotation:
                    description: The progress of a rotation of the clients CA. Absent unless a rotation is in progress.
                    nullable: true
                    type: string
                  internalRotation:
                    description: The progress of a rotation of the internal CA, which authenticates the brokers, the coordinators and the operator to each other. Absent unless a rotation is in progress.
                    nullable: true
                    type: string
                required:
                - clientsCa
                type: object
              clusterId:
                description: The cluster id, which clients see and to which the volumes are bound.
                nullable: true
                type: string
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
              listeners:
                description: The address and the security settings of each listener.
                items:
                  properties:
                    authentication:
                      default: None
                      description: How clients authenticate.
                      enum:
                      - None
                      - Scram
                      - MutualTls
                      type: string
                    bootstrapServers:
                      description: The value for a client's `bootstrap.servers`.
                      type: string
                    name:
                      description: The listener's name.
                      type: string
                    ownCa:
                      description: "Present if the listener has a custom certificate: the `ca.crt` of its Secret, which is empty for a public CA. Otherwise, clients must trust `status.certificates.clientsCa`."
                      nullable: true
                      type: string
                    tls:
                      default: false
                      description: Whether the listener uses TLS.
                      type: boolean
                  required:
                  - bootstrapServers
                  - name
                  type: object
                type: array
              losses:
                description: The losses of committed records that `spec.recovery.acknowledgedLosses` does not list, oldest first.
                items:
                  properties:
                    certain:
                      description: Whether records are known to be lost. If false, all replicas crashed, and it is unknown whether their last records survived.
                      type: boolean
                    id:
                      description: The id to add to `spec.recovery.acknowledgedLosses`.
                      type: string
                    rangeCount:
                      description: The number of offset ranges in the loss.
                      format: int64
                      type: integer
                    ranges:
                      description: The first 16 ranges. The coordinator's log lists all of them.
                      items:
                        properties:
                          firstOffset:
                            description: The first offset that is lost or may be lost.
                            format: int64
                            type: integer
                          lastOffset:
                            description: The last offset that is known to be lost. Absent if no offset is known to be lost.
                            format: int64
                            nullable: true
                            type: integer
                          message:
                            description: A description of the range and of the cause of its loss.
                            type: string
                          partition:
                            description: The partition's index.
                            format: int32
                            type: integer
                          topic:
                            description: The topic's name.
                            type: string
                        required:
                        - firstOffset
                        - message
                        - partition
                        - topic
                        type: object
                      type: array
                    time:
                      description: When the loss was detected.
                      nullable: true
                      type: string
                  required:
                  - certain
                  - id
                  - rangeCount
                  type: object
                type: array
              moves:
                description: The progress of replica reassignments. Absent unless a reassignment is in progress.
                nullable: true
                properties:
                  message:
                    default: ""
                    description: A summary of the progress, including what a blocked reassignment is waiting for.
                    type: string
                  moving:
                    default: 0
                    description: The number of replicas whose reassignment has begun.
                    format: int64
                    type: integer
                  remaining:
                    default: 0
                    description: The number of replicas whose reassignment has begun or is queued.
                    format: int64
                    type: integer
                  remainingBytes:
                    default: 0
                    description: The number of bytes that are left to copy.
                    format: int64
                    type: integer
                  waiting:
                    default: false
                    description: Whether a reassignment is blocked.
                    type: boolean
                type: object
              objectStorage:
                description: The bucket, its last backup and the progress of a restore. Absent without object storage.
                nullable: true
                properties:
                  backupBytes:
                    default: 0
                    description: The approximate size of the backup objects, which hold the newest records.
                    format: int64
                    type: integer
                  generation:
                    default: 0
                    description: Increases whenever a cluster takes the bucket over. It is 0 until the cluster uses the bucket.
                    format: int64
                    type: integer
                  historyBytes:
                    default: 0
                    description: The approximate size of the remote segments, which hold the topics' history.
                    format: int64
                    type: integer
                  lastBackupTime:
                    description: The time up to which a restore would have every record. While backups succeed, this field is refreshed only about once a minute.
                    nullable: true
                    type: string
                  problems:
                    description: What is wrong with object storage now.
                    items:
                      properties:
                        confirmation:
                          description: The value of the annotation `millrace.dev/confirm` that confirms the remedy which gives up data or takes the bucket over. Absent if there is no such remedy.
                          nullable: true
                          type: string
                        message:
                          default: ""
                          description: The cause and the remedies, the least destructive one first.
                          type: string
                        reason:
                          default: ""
                          description: The reason, as conditions and metrics name it.
                          type: string
                      type: object
                    type: array
                  readOnly:
                    default: false
                    description: Whether the cluster is a drill, which never writes to the bucket and rejects producers.
                    type: boolean
                  restoredBackupTime:
                    description: The time of the backup from which this cluster was restored, if it was.
                    nullable: true
                    type: string
                  restoringPartitions:
                    default: 0
                    description: The number of partitions whose leaders are still loading their records from the bucket.
                    format: int64
                    type: integer
                  topicsNotBackedUp:
                    description: The first 100 topics that the last complete backup lacks, in whole or in part.
                    items:
                      type: string
                    type: array
                  topicsNotBackedUpCount:
                    default: 0
                    description: The number of topics that the last complete backup lacks.
                    format: int64
                    type: integer
                  url:
                    default: ""
                    description: The bucket that the cluster uses. It differs from the spec's until a change is safe.
                    type: string
                type: object
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes, or -1 until the operator has observed the resource.
                format: int64
                type: integer
              operatorRollout:
                description: Present from the start of a rolling restart that an operator upgrade caused, until the cluster is ready on the new version. Meanwhile, other clusters wait for their turn.
                nullable: true
                type: string
              previousClusterId:
                description: The id that the cluster had before it lost its data. Present until that loss is confirmed.
                nullable: true
                type: string
              readyReplicas:
                description: The number of broker pods that are ready.
                format: int32
                nullable: true
                type: integer
              recovery:
                description: The entries for `spec.recovery` that would end the cluster's current waits. A volume is listed as soon as it is missing, so copy only the volumes that are permanently lost.
                properties:
                  acceptDataLoss:
                    description: The offline partitions that may hold an unclean leader election. Each elects the most complete replica that responds, even an empty one. `status.losses` then lists the lost offsets.
                    items:
                      properties:
                        leaderEpoch:
                          description: The leader epoch in which the partition has no leader. The entry applies only to this epoch.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                        partition:
                          description: The partition's index.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                        topic:
                          description: The topic's name.
                          maxLength: 249
                          type: string
                        topicId:
                          description: The topic's id, which keeps the entry from applying to a later topic of the same name.
                          nullable: true
                          pattern: ^[-A-Za-z0-9_]{21}[AQgw]$
                          type: string
                      required:
                      - leaderEpoch
                      - partition
                      - topic
                      type: object
                    maxItems: 1000
                    type: array
                  acknowledgedLosses:
                    description: The ids of acknowledged losses. `status.losses` keeps each loss until its id is listed here. An id is never reused.
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 1000
                    type: array
                  lostVolumes:
                    description: The ids of volumes that are permanently lost. The cluster stops waiting for them and rejects them from then on, even after the entry is removed. A volume that a running broker uses cannot be listed.
                    items:
                      pattern: ^[-A-Za-z0-9_]{21}[AQgw]$
                      type: string
                    maxItems: 1000
                    type: array
                type: object
              replicas:
                description: The number of broker pods.
                format: int32
                nullable: true
                type: integer
              selector:
                description: The label selector of the broker pods.
                nullable: true
                type: string
              versions:
                description: The releases that are running, the format level, and whether a rollback is possible.
                nullable: true
                properties:
                  brokers:
                    description: The releases that the brokers run. A coordinator of release 0.1 does not report them.
                    items:
                      type: string
                    type: array
                  coordinators:
                    description: The releases that the coordinators run.
                    items:
                      type: string
                    type: array
                  finalization:
                    description: What the finalization of an upgrade is waiting for. Absent if no upgrade is pending.
                    nullable: true
                    type: string
                  finalizeAt:
                    description: When the upgrade will be finalized. Absent unless the delay is running.
                    nullable: true
                    type: string
                  formatLevel:
                    description: The format level that the cluster writes, like Kafka's `metadata.version`. An image must support this level.
                    format: int64
                    type: integer
                  rollbackPossible:
                    description: Whether an upgrade is not finalized yet, so that `image` can be rolled back to the previous release.
                    type: boolean
                  waitingSettings:
                    description: The keys of `spec.config` that take effect only at a higher format level.
                    items:
                      type: string
                    type: array
                required:
                - formatLevel
                - rollbackPossible
                type: object
              warnings:
                description: Problems that block nothing but deserve attention, such as a setting that has no effect.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: StreamCluster
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 40 characters, all lowercase letters, digits or '-', start with a letter and not end with '-'
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')
        - fieldPath: .spec.allowedNamespaces
          message: allowedNamespaces needs listeners that all authenticate
          rule: "!has(self.spec.allowedNamespaces) || size(self.spec.allowedNamespaces) == 0 || (has(self.spec.listeners) && size(self.spec.listeners) > 0 && self.spec.listeners.all(listener, has(listener.authentication) && listener.authentication.type != 'None'))"
        - fieldPath: .spec.restore
          message: restore needs objectStorage, which names the bucket to restore from
          rule: "!has(self.spec.restore) || has(self.spec.objectStorage)"
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
{{- end }}
