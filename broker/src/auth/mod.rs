//! Who a client is, what it may do, and the audit log of both.

mod audit;
mod caller;
mod certificate;
mod identity;
mod password;

pub(crate) use audit::audit_authentication_failure;
pub(crate) use caller::Caller;
pub(crate) use certificate::{CertificateRejection, CertificateVerifier};
pub(crate) use identity::{Identity, Proof, SaslMechanism, SaslSession};
pub(crate) use password::{HashQueue, PasswordHasher, credential_or_decoy};
