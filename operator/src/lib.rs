//! The operator: reconciles resources into Kubernetes objects and coordinator requests.
