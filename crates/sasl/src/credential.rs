//! From a password to what a server keeps of it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use millrace_credentials::{CredentialShape, ScramCredential, ScramMechanism};
use ring::{digest, hmac, pbkdf2};

/// What Kafka takes. The first is its tools' default, and ours.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

/// For each mechanism. `seed` must be unique to the user, and the same one gives the same salts.
pub fn derive_credentials(
    password: &[u8],
    seed: &[u8],
) -> BTreeMap<ScramMechanism, ScramCredential> {
    let one = |&mechanism: &ScramMechanism| {
        (mechanism, derive(mechanism, password, salt(mechanism, seed), *ITERATIONS.start()))
    };
    ScramMechanism::ALL.iter().map(one).collect()
}

/// Stands in for a user that does not exist, and no password fits it. It looks like some user's,
/// and changes only if a credential of a new shape is made or the last of its shape goes.
///
/// `key` is the secret that all brokers share, and `shapes` are those of the real users' credentials.
pub fn decoy_credential(
    mechanism: ScramMechanism,
    key: u128,
    shapes: impl IntoIterator<Item = CredentialShape>,
    user: &str,
) -> ScramCredential {
    let seed = sign(mechanism, &key.to_be_bytes(), user.as_bytes());
    let rank = |it: &CredentialShape| {
        let size_bytes = it.salt_bytes.map_or(u64::MAX, |count| count as u64);
        sign(
            mechanism,
            &seed,
            &[size_bytes.to_be_bytes(), u64::from(it.iterations).to_be_bytes()].concat(),
        )
    };
    let usual = CredentialShape { iterations: *ITERATIONS.start(), salt_bytes: None };
    let CredentialShape { iterations, salt_bytes } =
        shapes.into_iter().max_by_key(rank).unwrap_or(usual);
    let salt = match salt_bytes {
        None => salt(mechanism, &seed),
        Some(count) => {
            (0..=u8::MAX).flat_map(|n| sign(mechanism, &seed, &[n])).take(count).collect()
        }
    };
    let nothing = vec![0; seed.len()];
    ScramCredential { salt, iterations, stored_key: nothing.clone(), server_key: nothing }
}

pub fn from_salted_password(
    mechanism: ScramMechanism,
    salted: &[u8],
    salt: Vec<u8>,
    iterations: u32,
) -> ScramCredential {
    let stored_key = hash(mechanism, &sign(mechanism, salted, b"Client Key"));
    ScramCredential {
        salt,
        iterations,
        stored_key,
        server_key: sign(mechanism, salted, b"Server Key"),
    }
}

pub(crate) fn derive(
    mechanism: ScramMechanism,
    password: &[u8],
    salt: Vec<u8>,
    iterations: u32,
) -> ScramCredential {
    let salted = salt_password(mechanism, password, &salt, iterations);
    from_salted_password(mechanism, &salted, salt, iterations)
}

pub(crate) fn salt_password(
    mechanism: ScramMechanism,
    password: &[u8],
    salt: &[u8],
    iterations: u32,
) -> Vec<u8> {
    let (algorithm, size_bytes) = match mechanism {
        ScramMechanism::ScramSha256 => (pbkdf2::PBKDF2_HMAC_SHA256, digest::SHA256_OUTPUT_LEN),
        ScramMechanism::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, digest::SHA512_OUTPUT_LEN),
    };
    let mut salted = vec![0; size_bytes];
    let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
    pbkdf2::derive(algorithm, rounds, salt, password, &mut salted);
    salted
}

/// 130 bits written in base 36, as Kafka's Java client makes them.
fn salt(mechanism: ScramMechanism, seed: &[u8]) -> Vec<u8> {
    let mut number = sign(mechanism, seed, b"Salt")[..17].to_vec();
    number[0] &= 0b11;
    let mut digits = Vec::new();
    while number.iter().any(|&byte| byte != 0) {
        let mut rest = 0;
        for byte in &mut number {
            let value = rest << 8 | usize::from(*byte);
            (*byte, rest) = ((value / 36) as u8, value % 36);
        }
        digits.insert(0, b"0123456789abcdefghijklmnopqrstuvwxyz"[rest]);
    }
    digits
}

pub(crate) fn sign(mechanism: ScramMechanism, key: &[u8], text: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(mechanism), key), text).as_ref().to_vec()
}

pub(crate) fn hash(mechanism: ScramMechanism, text: &[u8]) -> Vec<u8> {
    digest::digest(algorithm(mechanism).digest_algorithm(), text).as_ref().to_vec()
}

fn algorithm(mechanism: ScramMechanism) -> hmac::Algorithm {
    match mechanism {
        ScramMechanism::ScramSha256 => hmac::HMAC_SHA256,
        ScramMechanism::ScramSha512 => hmac::HMAC_SHA512,
    }
}
