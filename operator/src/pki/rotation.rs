//! The timeline of an authority. A successor is trusted everywhere before it signs, and its
//! predecessor stays trusted until all that it signed has been replaced.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::certificate::DAY;
use super::{CertificateError, Credential, Facts};
use crate::clock::Time;

/// Longer than a leaf lives, with room for the longest overlap twice.
const ROTATE_BEFORE_EXPIRY: Duration = DAY.saturating_mul(2 * 365);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Authority {
    pub signer: Credential,
    pub stage: Stage,
    /// When everyone was first seen to hold what this stage gives them.
    pub delivered: Option<Timestamp>,
    /// The owner's last request that was acted on.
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
pub(crate) struct Circumstances<'a> {
    pub now: Time,
    /// How long each stage lasts once it is delivered.
    pub overlap: Duration,
    pub request: Option<&'a String>,
    /// Whether everyone trusts the present bundle, and has a leaf by the present signer.
    pub is_delivered: bool,
}

impl Authority {
    pub(crate) fn new(signer: Credential, request: Option<&String>) -> Self {
        Self { signer, stage: Stage::Steady, delivered: None, request: request.cloned() }
    }

    /// What is to be trusted.
    pub(crate) fn bundle(&self) -> String {
        let signer = self.signer.certificate.as_str();
        let certificates = match &self.stage {
            Stage::Steady => [signer, ""],
            Stage::Trusting(next) => [signer, &next.certificate],
            Stage::Retiring(previous) => [previous, signer],
        };
        let present = certificates.into_iter().filter(|it| !it.is_empty());
        present.map(|it| format!("{}\n", it.trim_end())).collect()
    }

    /// Differs whenever the holders need something new.
    pub(crate) fn stamp(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.bundle(), &self.signer.certificate).hash(&mut hasher);
        hasher.finish()
    }

    /// One stage on at most. A request that comes during a rotation is served after it. Until the
    /// time is confirmed, an authority is dropped only if it has expired by every clock.
    pub(crate) fn advance(
        self,
        Circumstances { now, overlap, request, is_delivered }: Circumstances,
        mint: impl FnOnce() -> Result<Credential, CertificateError>,
    ) -> Result<Self, CertificateError> {
        let expires = self.signer.check()?.expires;
        let has_expired = |pem: &str| Facts::of(pem).map(|it| it.expires <= now.earliest);
        if expires <= now.earliest {
            // Nothing that it signed is valid, so there is nothing to go gently on.
            return Ok(match self.stage {
                Stage::Trusting(next) if !has_expired(&next.certificate)? => {
                    Self::new(next, self.request.as_ref())
                }
                _ => Self::new(mint()?, request),
            });
        }
        let delivered =
            self.delivered.or((is_delivered && now.is_confirmed()).then_some(now.latest));
        let is_over = delivered.is_some_and(|at| now.has_ended(overlap, at + overlap));
        let expires_within = |span| now.is_confirmed() && expires < now.earliest + span;
        let entering = |signer, stage, request| Self { signer, stage, delivered: None, request };
        let request = request.filter(|&it| Some(it) != self.request.as_ref());
        Ok(match self.stage {
            Stage::Steady if request.is_some() || expires_within(ROTATE_BEFORE_EXPIRY) => {
                entering(self.signer, Stage::Trusting(mint()?), request.cloned().or(self.request))
            }
            Stage::Steady => self,
            // An overlap that would end after the signer does is cut short.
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

    /// For the owner. `None` at rest.
    pub(crate) fn progress(&self, overlap: Duration) -> Option<String> {
        let until = self.delivered.map(|at| format!("{:.0}", at + overlap));
        Some(match (&self.stage, until) {
            (Stage::Steady, _) => return None,
            (Stage::Trusting(_), None) => "Handing out a new CA to be trusted.".to_owned(),
            (Stage::Trusting(_), Some(at)) => format!("A new CA is trusted, and signs from {at}."),
            (Stage::Retiring(_), None) => "Handing out certificates by the new CA.".to_owned(),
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
