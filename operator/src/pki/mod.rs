//! A cluster's two certificate authorities, and what they sign. Nothing here reads a clock or
//! talks to Kubernetes.
//!
//! By the internal one the parts know each other. The other signs for listeners and users, so that
//! no client's certificate is ever good for gRPC.

mod certificate;
mod rotation;
#[cfg(test)]
mod tests;

use millrace_rpc::{PeerRole, Security};

use crate::clock::Time;
pub(crate) use certificate::{
    CertificateError, Credential, Facts, Subject, new_authority, only_certificates,
};
pub(crate) use rotation::{Authority, Circumstances, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    Internal,
    Clients,
}

impl Purpose {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Internal => "internal",
            Self::Clients => "clients",
        }
    }
}

/// The operator's own leaf for one cluster. It is never stored.
#[derive(Clone)]
pub(crate) struct Identity {
    pub security: Security,
    pub bundle: String,
    pub leaf: Credential,
}

impl Identity {
    pub(crate) fn new(authority: &Authority, now: Time) -> Result<Self, CertificateError> {
        let leaf = authority.signer.issue(Subject::Part(PeerRole::Operator), now)?;
        let bundle = authority.bundle();
        Ok(Self {
            security: Security::from_pem(&bundle, &leaf.certificate, &leaf.key)?,
            bundle,
            leaf,
        })
    }

    pub(crate) fn is_current(&self, authority: &Authority, now: Time) -> bool {
        self.bundle == authority.bundle()
            && self.leaf.check().is_ok_and(|facts| facts.is_valid_by_every_clock(now))
            && self.leaf.serves(Subject::Part(PeerRole::Operator), &authority.signer, now)
    }
}
