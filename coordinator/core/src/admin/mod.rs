//! The admin requests of Kafka clients and the operator. Each function validates one request against
//! the draft, and applies it there.

pub(crate) mod access;
pub(crate) mod alterations;
pub(crate) mod declared_topics;
pub(crate) mod mirrors;
pub(crate) mod reassignments;
pub(crate) mod topics;
pub(crate) mod validation;
