//! The server's side of PLAIN, which checks the password against a SCRAM credential.

use std::fmt;

use millrace_credentials::{ScramCredential, ScramMechanism};
use subtle::ConstantTimeEq;

use crate::SaslError;
use crate::credential::derive;

pub struct PlainMessage {
    pub user: String,
    password: String,
}

impl PlainMessage {
    pub fn parse(message: &[u8]) -> Result<PlainMessage, SaslError> {
        let message = str::from_utf8(message).map_err(|_| SaslError::Malformed)?;
        match message.split('\0').collect::<Vec<_>>()[..] {
            [_, "", _] | [_, _, ""] => Err(SaslError::Malformed),
            [authzid, user, _] if !["", user].contains(&authzid) => Err(SaslError::Impersonation),
            [_, user, password] => {
                Ok(PlainMessage { user: user.into(), password: password.into() })
            }
            _ => Err(SaslError::Malformed),
        }
    }

    /// Returns whether the password matches `stored`. Hashing it takes milliseconds of CPU time.
    pub fn matches(&self, mechanism: ScramMechanism, stored: &ScramCredential) -> bool {
        let derived =
            derive(mechanism, self.password.as_bytes(), stored.salt.clone(), stored.iterations);
        derived.stored_key.ct_eq(&stored.stored_key).into()
    }
}

impl fmt::Debug for PlainMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plain").field("user", &self.user).finish_non_exhaustive()
    }
}
