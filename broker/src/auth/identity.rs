//! The user that a connection has authenticated as.

use millrace_credentials::ScramMechanism;
use millrace_ids::{MetadataSequence, Moment};
use millrace_metadata::ClusterState;
use millrace_metadata::access::{ANONYMOUS, Fingerprint};

#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) user: String,
    pub(crate) proof: Proof,
}

/// What must stay true in the metadata image for the connection to stay open.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Proof {
    /// No change of the metadata ends the connection.
    Irrevocable,
    /// The user that was created at `since` must still have a password.
    Password {
        since: MetadataSequence,
        session: SaslSession,
    },
    Certificate(Fingerprint),
}

/// How and when a connection authenticated with SASL.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SaslSession {
    pub(crate) mechanism: SaslMechanism,
    pub(crate) start: Moment,
    /// The client was told a lifetime, within which it must reauthenticate.
    pub(crate) has_lifetime: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SaslMechanism {
    Scram(ScramMechanism),
    Plain,
}

impl Identity {
    pub(crate) fn anonymous() -> Identity {
        Identity { user: ANONYMOUS.to_owned(), proof: Proof::Irrevocable }
    }

    pub(crate) fn is_valid_in(&self, image: &ClusterState) -> bool {
        let user = image.access().user(&self.user);
        match &self.proof {
            Proof::Irrevocable => true,
            Proof::Password { since, .. } => {
                user.is_some_and(|user| user.since == *since && !user.credentials.is_empty())
            }
            Proof::Certificate(fingerprint) => {
                user.is_some_and(|user| user.certificates.contains(fingerprint))
            }
        }
    }
}

impl SaslMechanism {
    pub(crate) fn name(self) -> &'static str {
        match self {
            SaslMechanism::Scram(mechanism) => mechanism.name(),
            SaslMechanism::Plain => "PLAIN",
        }
    }
}
