apiVersion: millrace.dev/v1
kind: StreamCluster
metadata:
  name: shared
spec:
  listeners:
    - name: internal
      port: 9092
      tls: {}
      authentication: {type: Scram}
    - name: external
      port: 9094
      type: NodePort
      tls: {}
      authentication: {type: Scram}
  superUsers: [admin]
  allowedNamespaces:
    - name: shop
      prefixes: [shop-]
