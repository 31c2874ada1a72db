//! The gRPC contract between the parts, and its transport.

/// The messages, clients and servers generated from `proto/`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/millrace.rpc.v1.rs"));
}
