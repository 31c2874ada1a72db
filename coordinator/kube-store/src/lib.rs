//! The cluster state in the Kubernetes API.
