//! What a user proves itself with, and when that is replaced.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_crds::{StreamUser, UserAuthenticationType};
use millrace_metadata::access::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::pki::{CertificateError, Credential, Facts, Subject};

/// kcat reads lines of 512 bytes at most.
const MAX_PASSWORD_BYTES: usize = 256;
const MAX_EARLIER: usize = 8;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Login {
    Password(String),
    Certificate { leaf: Credential, earlier: Vec<Earlier> },
}

/// A certificate that has been replaced, and that clients may still hold.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Earlier {
    fingerprint: Fingerprint,
    until: Timestamp,
}

pub(super) struct Occasion<'a> {
    pub signer: &'a Credential,
    /// Whether the owner has asked for a new login.
    pub is_requested: bool,
    pub overlap: Duration,
    pub now: Time,
}

/// `held` is what its Secret has, and `given` the password that its owner supplies.
pub(super) fn settle(
    user: &StreamUser,
    held: Option<Login>,
    given: Option<String>,
    &Occasion { signer, is_requested, overlap, now }: &Occasion,
) -> Result<Login, CertificateError> {
    if user.spec.authentication.type_ == UserAuthenticationType::Scram {
        return Ok(Login::Password(match (given, held) {
            (Some(given), _) => given,
            (None, Some(Login::Password(held))) if !is_requested => held,
            _ => format!(
                "{:016x}{:016x}",
                millrace_runtime::random_u64(),
                millrace_runtime::random_u64()
            ),
        }));
    }
    let name = user.user_name();
    let (held, mut earlier) = match held {
        Some(Login::Certificate { leaf, earlier }) => (Some(leaf), earlier),
        _ => (None, Vec::new()),
    };
    let leaf = match held {
        Some(leaf) if !is_requested && leaf.serves(Subject::User(&name), signer, now) => leaf,
        replaced => {
            // Most clients read their certificate once, so a mere renewal takes nothing from them.
            let facts = replaced.and_then(|it| Facts::of(&it.certificate).ok());
            earlier
                .extend(facts.map(|it| Earlier { fingerprint: it.fingerprint, until: it.expires }));
            signer.issue(Subject::User(&name), now)?
        }
    };
    if is_requested && overlap.is_zero() {
        earlier.clear();
    } else if is_requested {
        earlier.iter_mut().for_each(|it| it.until = it.until.min(now.latest + overlap));
    }
    earlier.retain(|it| !now.has_ended(overlap, it.until));
    earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER));
    Ok(Login::Certificate { leaf, earlier })
}

impl Login {
    /// Of the certificates that are to work.
    pub(super) fn fingerprints(&self) -> Vec<Fingerprint> {
        let Self::Certificate { leaf, earlier } = self else { return Vec::new() };
        let own = Facts::of(&leaf.certificate).map(|it| it.fingerprint);
        earlier.iter().map(|it| it.fingerprint).chain(own).collect()
    }

    /// The time until an earlier certificate is to stop working.
    pub(super) fn changes_in(&self, now: Timestamp) -> Option<Duration> {
        let Self::Certificate { earlier, .. } = self else { return None };
        earlier.iter().map(|it| it.until.duration_since(now).unsigned_abs()).min()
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
