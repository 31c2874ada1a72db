//! Users, and the credentials and certificates with which they authenticate.

use std::collections::{BTreeMap, BTreeSet};

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_ids::MetadataSequence;
use sha2::{Digest, Sha256};

use super::WILDCARD;
use crate::OwningResource;

/// The user of a connection that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    /// The delta in which the user was created or got another owning resource. A connection that
    /// authenticated earlier belongs to a different user of the same name.
    pub since: MetadataSequence,
    pub credentials: BTreeMap<ScramMechanism, ScramCredential>,
    /// The fingerprints of the client certificates that authenticate as this user.
    pub certificates: BTreeSet<Fingerprint>,
    /// The resource that owns the user, if any. That resource also owns the user's ACLs and quota.
    pub owner: Option<OwningResource>,
}

pub type Fingerprint = [u8; 32];

/// Returns the SHA-256 fingerprint of a certificate in DER form.
pub fn fingerprint(certificate: &[u8]) -> Fingerprint {
    Sha256::digest(certificate).into()
}

/// Returns the principal by which an ACL names the user.
pub fn principal(user: &str) -> String {
    format!("User:{user}")
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UserNameError {
    #[error("a user's name has 1 to {MAX_NAME_BYTES} bytes")]
    Length,
    #[error("the user name {0:?} is reserved")]
    Reserved(String),
}

pub fn check_user_name(name: &str) -> Result<(), UserNameError> {
    match name {
        ANONYMOUS | WILDCARD => Err(UserNameError::Reserved(name.to_owned())),
        _ if !(1..=MAX_NAME_BYTES).contains(&name.len()) => Err(UserNameError::Length),
        _ => Ok(()),
    }
}
