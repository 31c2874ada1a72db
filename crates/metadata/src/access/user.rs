//! Users, and what they prove themselves with.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use millrace_ids::Sequence;
use sha2::{Digest, Sha256};

use super::{WILDCARD, coded};
use crate::Owner;

/// The user of a connection that has not authenticated.
pub const ANONYMOUS: &str = "ANONYMOUS";
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    /// When it was made, or changed hands. A connection opened before that is another user's.
    pub since: Sequence,
    pub credentials: BTreeMap<Mechanism, Credential>,
    pub certificates: BTreeSet<Fingerprint>,
    /// It then owns the user's ACLs and quota too.
    pub owner: Option<Owner>,
}

coded! {
    Mechanism {
        ScramSha256 = 1,
        ScramSha512 = 2,
    }
}

impl Mechanism {
    pub const fn name(self) -> &'static str {
        match self {
            Mechanism::ScramSha256 => "SCRAM-SHA-256",
            Mechanism::ScramSha512 => "SCRAM-SHA-512",
        }
    }
}

/// What a server keeps of a password (RFC 5802). It is not enough to log in with.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

/// What anyone who names a user is shown of its credential, but for the salt's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub iterations: u32,
    /// `None` for a number in base 36, as Kafka's Java client makes them.
    pub salt_bytes: Option<usize>,
}

impl Credential {
    pub fn shape(&self) -> Shape {
        let is_number = (22..=26).contains(&self.salt.len())
            && self.salt.iter().all(|it| it.is_ascii_digit() || it.is_ascii_lowercase());
        Shape { iterations: self.iterations, salt_bytes: (!is_number).then_some(self.salt.len()) }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

pub type Fingerprint = [u8; 32];

/// Of a certificate in DER form.
pub fn fingerprint(certificate: &[u8]) -> Fingerprint {
    Sha256::digest(certificate).into()
}

/// How an ACL names a user.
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
