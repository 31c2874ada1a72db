//! SCRAM's mechanisms, and the credentials that a server stores for them.
//!
//! The cluster state holds these values, and `millrace-sasl` computes with them. This crate lets the
//! two share them, so that the state needs no cryptography and a client needs no cluster state.

use std::fmt;

/// A SCRAM mechanism. The discriminant is its number in Kafka's protocol and in the stored state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ScramMechanism {
    ScramSha256 = 1,
    ScramSha512 = 2,
}

impl ScramMechanism {
    pub const ALL: &[ScramMechanism] = &[ScramMechanism::ScramSha256, ScramMechanism::ScramSha512];

    pub fn from_code(code: impl Into<i32>) -> Option<ScramMechanism> {
        let code = code.into();
        Self::ALL.iter().copied().find(|&mechanism| mechanism as i32 == code)
    }

    pub const fn name(self) -> &'static str {
        match self {
            ScramMechanism::ScramSha256 => "SCRAM-SHA-256",
            ScramMechanism::ScramSha512 => "SCRAM-SHA-512",
        }
    }
}

/// What a server stores instead of a password (RFC 5802). It is not enough to authenticate with.
#[derive(Clone, PartialEq, Eq)]
pub struct ScramCredential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

/// The properties of a credential that SCRAM reveals to anyone who sends the user's name, apart
/// from the value of the salt. A decoy credential imitates them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CredentialShape {
    pub iterations: u32,
    /// The length of the salt. It is `None` if the salt is a number in base 36, which is how
    /// Kafka's Java client generates salts.
    pub salt_bytes: Option<usize>,
}

impl ScramCredential {
    pub fn shape(&self) -> CredentialShape {
        let is_base_36 = (22..=26).contains(&self.salt.len())
            && self.salt.iter().all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase());
        CredentialShape {
            iterations: self.iterations,
            salt_bytes: (!is_base_36).then_some(self.salt.len()),
        }
    }
}

impl fmt::Debug for ScramCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScramCredential")
            .field("iterations", &self.iterations)
            .finish_non_exhaustive()
    }
}
