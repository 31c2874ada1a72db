//! PLAIN, checked against a SCRAM credential.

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
            [acting_as, user, _] if !["", user].contains(&acting_as) => {
                Err(SaslError::Impersonation)
            }
            [_, user, password] => {
                Ok(PlainMessage { user: user.into(), password: password.into() })
            }
            _ => Err(SaslError::Malformed),
        }
    }

    /// Takes milliseconds.
    pub fn matches(&self, mechanism: ScramMechanism, known: &ScramCredential) -> bool {
        let given =
            derive(mechanism, self.password.as_bytes(), known.salt.clone(), known.iterations);
        given.stored_key.ct_eq(&known.stored_key).into()
    }
}

impl fmt::Debug for PlainMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plain").field("user", &self.user).finish_non_exhaustive()
    }
}
