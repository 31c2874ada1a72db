//! The coordinator: its gRPC service, health checks and file store.
