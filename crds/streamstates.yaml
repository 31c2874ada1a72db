# Generated from the types in crds/src by `MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
  name: streamstates.millrace.dev
spec:
  group: millrace.dev
  names:
    kind: StreamState
    plural: streamstates
    singular: streamstate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.term
      name: Term
      type: integer
    - jsonPath: .spec.sequence
      name: Sequence
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: "Internal: part of a StreamCluster's state, written only by its coordinator. Do not edit or delete it."
        properties:
          spec:
            description: Either the head of a cluster's state, or one immutable chunk of a snapshot.
            properties:
              chunks:
                description: "In the head: the names of the snapshot's chunks, in order."
                items:
                  type: string
                type: array
              data:
                description: "In a chunk: the chunk's part of the snapshot, in base64."
                nullable: true
                type: string
              deltas:
                description: "In the head: the changes since the snapshot, in base64."
                items:
                  type: string
                type: array
              format:
                description: The version of this object's layout.
                format: uint32
                minimum: 0.0
                type: integer
              holder:
                description: The token that identifies that coordinator as the holder of the term.
                type: string
              sequence:
                description: The sequence number of the last change that this object covers.
                format: uint64
                minimum: 0.0
                type: integer
              term:
                description: The term of the coordinator that wrote this object.
                format: uint64
                minimum: 0.0
                type: integer
            required:
            - format
            - holder
            - sequence
            - term
            type: object
        required:
        - spec
        title: StreamState
        type: object
    served: true
    storage: true
