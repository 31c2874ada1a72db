apiVersion: v1
kind: Namespace
metadata:
  name: millrace-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
