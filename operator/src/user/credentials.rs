//! A user's password or certificate, and when it is replaced.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_crds::{StreamUser, UserAuthenticationType};
use millrace_metadata::access::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::pki::{CertificateError, CertificateInfo, Credential, Subject};

/// kcat reads lines of 512 bytes at most.
const MAX_PASSWORD_BYTES: usize = 256;
const MAX_PREVIOUS_CERTIFICATES: usize = 8;

/// This type has no `Debug`, so that its secrets cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Credentials {
    Password(String),
    Certificate { leaf: Credential, previous: Vec<PreviousCertificate> },
}

/// A certificate that has been replaced, and that clients may still hold.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PreviousCertificate {
    fingerprint: Fingerprint,
    until: Timestamp,
}

pub(super) struct RenewalParameters<'a> {
    pub signer: &'a Credential,
    /// Whether the rotation annotation asks for new credentials.
    pub is_requested: bool,
    pub overlap: Duration,
    pub now: Time,
}

/// `held` are the credentials in the user's Secret, and `given` is the password from
/// `passwordSecretRef`.
pub(super) fn renew(
    user: &StreamUser,
    held: Option<Credentials>,
    given: Option<String>,
    &RenewalParameters { signer, is_requested, overlap, now }: &RenewalParameters,
) -> Result<Credentials, CertificateError> {
    if user.spec.authentication.type_ == UserAuthenticationType::Scram {
        return Ok(Credentials::Password(match (given, held) {
            (Some(given), _) => given,
            (None, Some(Credentials::Password(held))) if !is_requested => held,
            _ => format!(
                "{:016x}{:016x}",
                millrace_runtime::random_u64(),
                millrace_runtime::random_u64()
            ),
        }));
    }
    let name = user.user_name();
    let (held, mut previous) = match held {
        Some(Credentials::Certificate { leaf, previous }) => (Some(leaf), previous),
        _ => (None, Vec::new()),
    };
    let leaf = match held {
        Some(leaf) if !is_requested && leaf.is_usable_for(Subject::User(&name), signer, now) => {
            leaf
        }
        replaced => {
            // Most clients read their certificate only once, so the old one stays valid after a
            // renewal.
            let info = replaced.and_then(|leaf| CertificateInfo::of(&leaf.certificate).ok());
            previous.extend(info.map(|info| PreviousCertificate {
                fingerprint: info.fingerprint,
                until: info.expires,
            }));
            signer.issue(Subject::User(&name), now)?
        }
    };
    if is_requested && overlap.is_zero() {
        previous.clear();
    } else if is_requested {
        previous.iter_mut().for_each(|certificate| {
            certificate.until = certificate.until.min(now.latest + overlap)
        });
    }
    previous.retain(|certificate| !now.has_ended(overlap, certificate.until));
    previous.drain(..previous.len().saturating_sub(MAX_PREVIOUS_CERTIFICATES));
    Ok(Credentials::Certificate { leaf, previous })
}

impl Credentials {
    /// The fingerprints of the certificates that the brokers are to accept.
    pub(super) fn fingerprints(&self) -> Vec<Fingerprint> {
        let Self::Certificate { leaf, previous } = self else { return Vec::new() };
        let own = CertificateInfo::of(&leaf.certificate).map(|info| info.fingerprint);
        previous.iter().map(|certificate| certificate.fingerprint).chain(own).collect()
    }

    /// The time until the next previous certificate is revoked.
    pub(super) fn changes_in(&self, now: Timestamp) -> Option<Duration> {
        let Self::Certificate { previous, .. } = self else { return None };
        previous
            .iter()
            .map(|certificate| certificate.until.duration_since(now).unsigned_abs())
            .min()
    }
}

/// librdkafka's files have no escapes, so some passwords cannot be written in them.
pub(super) fn check_password(bytes: &[u8]) -> Result<&str, &'static str> {
    match str::from_utf8(bytes) {
        Err(_) => Err("it is not UTF-8"),
        Ok(_) if !(1..=MAX_PASSWORD_BYTES).contains(&bytes.len()) => {
            Err("it must have 1 to 256 bytes")
        }
        Ok(text) if text.contains(char::is_control) => {
            Err("it has a line break or another control character, perhaps at its end")
        }
        Ok(text) if text.trim() != text => Err("it starts or ends with a space"),
        Ok(text) => Ok(text),
    }
}
