//! A cluster's two certificate authorities (CAs), and what they sign. Nothing here reads a clock or
//! talks to Kubernetes.
//!
//! The internal CA authenticates the brokers, the coordinators and the operator to each other. The
//! clients' CA signs for listeners and users, so that no client's certificate is ever valid for
//! gRPC.

mod certificate;
mod rotation;
#[cfg(test)]
mod tests;

use millrace_rpc::{PeerRole, Security};

use crate::clock::Time;
pub(crate) use certificate::{
    CertificateError, CertificateInfo, Credential, Subject, new_authority, only_certificates,
};
pub(crate) use rotation::{CertificateAuthority, RotationParameters, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CaPurpose {
    Internal,
    Clients,
}

impl CaPurpose {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Internal => "internal",
            Self::Clients => "clients",
        }
    }
}

/// The operator's own certificate for one cluster. It is never stored.
#[derive(Clone)]
pub(crate) struct Identity {
    pub security: Security,
    pub bundle: String,
    pub leaf: Credential,
}

impl Identity {
    pub(crate) fn new(
        authority: &CertificateAuthority,
        now: Time,
    ) -> Result<Self, CertificateError> {
        let leaf = authority.signer.issue(Subject::Component(PeerRole::Operator), now)?;
        let bundle = authority.bundle();
        Ok(Self {
            security: Security::from_pem(&bundle, &leaf.certificate, &leaf.key)?,
            bundle,
            leaf,
        })
    }

    pub(crate) fn is_current(&self, authority: &CertificateAuthority, now: Time) -> bool {
        self.bundle == authority.bundle()
            && self.leaf.check().is_ok_and(|info| info.is_valid_by_every_clock(now))
            && self.leaf.is_usable_for(
                Subject::Component(PeerRole::Operator),
                &authority.signer,
                now,
            )
    }
}
