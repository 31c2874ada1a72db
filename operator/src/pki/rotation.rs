//! The rotation of a CA. A successor is trusted everywhere before it signs, and its predecessor
//! stays trusted until every certificate that the predecessor signed has been replaced.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::certificate::DAY;
use super::{CertificateError, CertificateInfo, Credential};
use crate::clock::Time;

/// Longer than a leaf certificate's lifetime plus twice the longest overlap.
const ROTATE_BEFORE_EXPIRY: Duration = DAY.saturating_mul(2 * 365);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct CertificateAuthority {
    pub signer: Credential,
    pub stage: Stage,
    /// When all pods and users were first seen to have the certificates of this stage.
    pub delivered: Option<Timestamp>,
    /// The last value of the rotation annotation that was acted on.
    pub request: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Stage {
    Steady,
    /// This successor is trusted, and signs nothing yet.
    Trusting(Credential),
    /// This predecessor is still trusted. Its key is gone.
    Retiring(String),
}

#[derive(Clone, Copy)]
pub(crate) struct RotationParameters<'a> {
    pub now: Time,
    /// How long each stage lasts once it is delivered.
    pub overlap: Duration,
    pub request: Option<&'a String>,
    /// Whether everyone trusts the current bundle, and has a certificate from the current signer.
    pub is_delivered: bool,
}

impl CertificateAuthority {
    pub(crate) fn new(signer: Credential, request: Option<&String>) -> Self {
        Self { signer, stage: Stage::Steady, delivered: None, request: request.cloned() }
    }

    /// The CA certificates to trust, in PEM.
    pub(crate) fn bundle(&self) -> String {
        let signer = self.signer.certificate.as_str();
        let certificates = match &self.stage {
            Stage::Steady => [signer, ""],
            Stage::Trusting(next) => [signer, &next.certificate],
            Stage::Retiring(previous) => [previous, signer],
        };
        let present = certificates.into_iter().filter(|pem| !pem.is_empty());
        present.map(|pem| format!("{}\n", pem.trim_end())).collect()
    }

    /// A hash that changes whenever pods and users need a new bundle or a new certificate.
    pub(crate) fn trust_hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.bundle(), &self.signer.certificate).hash(&mut hasher);
        hasher.finish()
    }

    /// Advances by at most one stage. A request that arrives during a rotation is handled after it.
    /// Until the time is confirmed, a CA is dropped only if it has expired by every clock.
    pub(crate) fn advance(
        self,
        RotationParameters { now, overlap, request, is_delivered }: RotationParameters,
        generate: impl FnOnce() -> Result<Credential, CertificateError>,
    ) -> Result<Self, CertificateError> {
        let expires = self.signer.check()?.expires;
        let has_expired =
            |pem: &str| CertificateInfo::of(pem).map(|info| info.expires <= now.earliest);
        if expires <= now.earliest {
            // No certificate of an expired CA is valid, so a gradual rotation would protect
            // nothing.
            return Ok(match self.stage {
                Stage::Trusting(next) if !has_expired(&next.certificate)? => {
                    Self::new(next, self.request.as_ref())
                }
                _ => Self::new(generate()?, request),
            });
        }
        let delivered =
            self.delivered.or((is_delivered && now.is_confirmed()).then_some(now.latest));
        let is_over = delivered.is_some_and(|at| now.has_ended(overlap, at + overlap));
        let expires_within = |span| now.is_confirmed() && expires < now.earliest + span;
        let entering = |signer, stage, request| Self { signer, stage, delivered: None, request };
        let request = request.filter(|&request| Some(request) != self.request.as_ref());
        Ok(match self.stage {
            Stage::Steady if request.is_some() || expires_within(ROTATE_BEFORE_EXPIRY) => entering(
                self.signer,
                Stage::Trusting(generate()?),
                request.cloned().or(self.request),
            ),
            Stage::Steady => self,
            // The overlap is shortened if it would outlast the signer.
            Stage::Trusting(next) if is_over || (delivered.is_some() && expires_within(DAY)) => {
                next.check()?;
                entering(next, Stage::Retiring(self.signer.certificate), self.request)
            }
            Stage::Retiring(ref previous) if is_over || has_expired(previous)? => {
                entering(self.signer, Stage::Steady, self.request)
            }
            Stage::Trusting(_) | Stage::Retiring(_) => Self { delivered, ..self },
        })
    }

    /// Describes the rotation for the status. Returns `None` if no rotation is under way.
    pub(crate) fn progress(&self, overlap: Duration) -> Option<String> {
        let until = self.delivered.map(|at| format!("{:.0}", at + overlap));
        Some(match (&self.stage, until) {
            (Stage::Steady, _) => return None,
            (Stage::Trusting(_), None) => {
                "Distributing a new CA for pods and users to trust.".to_owned()
            }
            (Stage::Trusting(_), Some(at)) => format!("A new CA is trusted, and signs from {at}."),
            (Stage::Retiring(_), None) => {
                "Distributing certificates that the new CA has signed.".to_owned()
            }
            (Stage::Retiring(_), Some(at)) => format!("The old CA is trusted until {at}."),
        })
    }

    /// Whether a step is to be expected within `span`.
    pub(crate) fn moves_within(&self, span: Duration, now: Time, overlap: Duration) -> bool {
        self.stage != Stage::Steady
            && now.is_confirmed()
            && self.delivered.is_none_or(|at| at + overlap <= now.earliest + span)
    }
}
