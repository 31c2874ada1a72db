{{- if .Values.crds.install }}
# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streamconnectors.millrace.dev
spec:
  group: millrace.dev
  names:
    categories:
    - millrace
    kind: StreamConnector
    plural: streamconnectors
    singular: streamconnector
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.connectRef.name
      name: Connect
      type: string
    - jsonPath: .status.connector.state
      name: State
      type: string
    - jsonPath: .status.backoff.restarts
      name: Restarts
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.class
      name: Class
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A connector of a StreamConnect. The operator creates a connector with this name, or adopts an existing one.
        properties:
          spec:
            description: The desired state of the connector.
            properties:
              class:
                description: The connector's Java class, which must be in the workers' image.
                maxLength: 1000
                pattern: ^[!-~]+$
                type: string
              config:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: The connector's settings, as strings, numbers or booleans.
                type: object
              connectRef:
                description: The StreamConnect whose workers run the connector. Immutable.
                properties:
                  name:
                    description: The StreamConnect's name, in this resource's namespace.
                    maxLength: 40
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: connectRef is immutable
                  rule: self == oldSelf
              secretConfig:
                additionalProperties:
                  properties:
                    key:
                      description: The key in that Secret.
                      pattern: ^[-A-Za-z0-9._]{1,253}$
                      type: string
                    name:
                      description: The name of a Secret that the StreamConnect lists in `spec.secrets`.
                      pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                      type: string
                  required:
                  - key
                  - name
                  type: object
                description: Settings whose values come from Secrets, keyed by the setting's name. Connect stores only a reference to each value.
                type: object
              state:
                default: Running
                description: The target state. `Paused` keeps the tasks and their connections, and `Stopped` shuts them down. Both keep the connector's offsets.
                enum:
                - Running
                - Paused
                - Stopped
                type: string
              tasksMax:
                default: 1
                description: The maximum number of tasks that the connector may start.
                format: int32
                maximum: 1000.0
                minimum: 1.0
                type: integer
            required:
            - class
            - connectRef
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the connector, as the operator last observed it.
            nullable: true
            properties:
              backoff:
                description: The backoff of automatic restarts. Present from a failure until ten minutes after the last restart, or until the spec is edited.
                nullable: true
                properties:
                  restarts:
                    description: How many times the operator has restarted the failed connector or tasks. Each restart doubles the delay before the next.
                    format: int32
                    type: integer
                  since:
                    description: The time of the last restart. Before the first restart, the time at which the operator saw the failure.
                    format: date-time
                    type: string
                required:
                - restarts
                - since
                type: object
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
              connector:
                description: The status of the connector instance, which divides the work among the tasks. Absent while no worker responds.
                nullable: true
                properties:
                  cause:
                    description: The cause of the failure, with the values of Secrets removed. The worker's log has the stack trace.
                    nullable: true
                    type: string
                  state:
                    description: The state that Connect reports. `Unassigned` means that no worker runs the connector or task.
                    enum:
                    - Unassigned
                    - Running
                    - Paused
                    - Stopped
                    - Restarting
                    - Failed
                    type: string
                  worker:
                    description: The pod of the worker that runs the connector or task.
                    nullable: true
                    type: string
                required:
                - state
                type: object
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes, or -1 until the operator has observed the resource.
                format: int64
                type: integer
              tasks:
                description: The status of each task, in the order of the task ids, which start at 0.
                items:
                  properties:
                    cause:
                      description: The cause of the failure, with the values of Secrets removed. The worker's log has the stack trace.
                      nullable: true
                      type: string
                    state:
                      description: The state that Connect reports. `Unassigned` means that no worker runs the connector or task.
                      enum:
                      - Unassigned
                      - Running
                      - Paused
                      - Stopped
                      - Restarting
                      - Failed
                      type: string
                    worker:
                      description: The pod of the worker that runs the connector or task.
                      nullable: true
                      type: string
                  required:
                  - state
                  type: object
                type: array
              warnings:
                description: Problems that block nothing but deserve attention, such as a setting that has no effect.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: StreamConnector
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
