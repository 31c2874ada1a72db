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
        description: A connector of a StreamConnect. It creates one of its own name, or adopts one that exists.
        properties:
          spec:
            description: The connector that the owner wants.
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
                description: The StreamConnect whose workers run it. Immutable.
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
                      description: A Secret that the StreamConnect lists in `spec.secrets`.
                      pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                      type: string
                  required:
                  - key
                  - name
                  type: object
                description: Settings whose values come from Secrets, by the setting's name. Connect stores only where each value is.
                type: object
              state:
                default: Running
                description: '`Paused` keeps the tasks and their connections, and `Stopped` ends them. Both keep its offsets.'
                enum:
                - Running
                - Paused
                - Stopped
                type: string
              tasksMax:
                default: 1
                description: The most tasks that it may divide its work into.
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
            description: What the operator last saw.
            nullable: true
            properties:
              backoff:
                description: Present from a failure until ten minutes after the last restart, or an edit of the spec.
                nullable: true
                properties:
                  restarts:
                    description: How often the operator has restarted what failed. Each doubles the wait for the next.
                    format: int32
                    type: integer
                  since:
                    description: When it last did, or else when it saw the failure.
                    format: date-time
                    type: string
                required:
                - restarts
                - since
                type: object
              conditions:
                description: '`Ready`, `Reconciling` and `Stalled`. Their messages say what is awaited and what to do.'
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
                description: The connector itself, which divides the work among its tasks. Absent while no worker answers.
                nullable: true
                properties:
                  cause:
                    description: Why it failed, without the values of Secrets. That worker's log has the stack trace.
                    nullable: true
                    type: string
                  state:
                    description: What it does. `Unassigned` means that no worker has it.
                    enum:
                    - Unassigned
                    - Running
                    - Paused
                    - Stopped
                    - Restarting
                    - Failed
                    type: string
                  worker:
                    description: The pod of the worker that has it.
                    nullable: true
                    type: string
                required:
                - state
                type: object
              observedGeneration:
                default: -1
                description: The `metadata.generation` that this status describes; -1 until the operator has seen any.
                format: int64
                type: integer
              tasks:
                description: Its tasks, in the order of their ids, which start at 0.
                items:
                  properties:
                    cause:
                      description: Why it failed, without the values of Secrets. That worker's log has the stack trace.
                      nullable: true
                      type: string
                    state:
                      description: What it does. `Unassigned` means that no worker has it.
                      enum:
                      - Unassigned
                      - Running
                      - Paused
                      - Stopped
                      - Restarting
                      - Failed
                      type: string
                    worker:
                      description: The pod of the worker that has it.
                      nullable: true
                      type: string
                  required:
                  - state
                  type: object
                type: array
              warnings:
                description: What deserves attention although it stops nothing, such as a setting that has no effect.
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
