//! PLAIN, checked against a SCRAM credential.

use std::fmt;

use millrace_credentials::{ScramCredential, ScramMechanism};
use subtle::ConstantTimeEq;

use crate::Refusal;
use crate::credential::derive;

pub struct Plain {
    pub user: String,
    password: String,
}

impl Plain {
    pub fn parse(message: &[u8]) -> Result<Plain, Refusal> {
        let message = str::from_utf8(message).map_err(|_| Refusal::Malformed)?;
        match message.split('\0').collect::<Vec<_>>()[..] {
            [_, "", _] | [_, _, ""] => Err(Refusal::Malformed),
            [acting_as, user, _] if !["", user].contains(&acting_as) => Err(Refusal::Impersonation),
            [_, user, password] => Ok(Plain { user: user.into(), password: password.into() }),
            _ => Err(Refusal::Malformed),
        }
    }

    /// Takes milliseconds.
    pub fn fits(&self, mechanism: ScramMechanism, known: &ScramCredential) -> bool {
        let given =
            derive(mechanism, self.password.as_bytes(), known.salt.clone(), known.iterations);
        given.stored_key.ct_eq(&known.stored_key).into()
    }
}

impl fmt::Debug for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plain").field("user", &self.user).finish_non_exhaustive()
    }
}
