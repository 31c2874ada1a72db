//! Derives the SCRAM credentials that a server stores in place of a password.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use millrace_credentials::{CredentialShape, ScramCredential, ScramMechanism};
use ring::{digest, hmac, pbkdf2};

/// The iteration counts that Kafka accepts. The lowest is the default of Kafka's tools, and ours.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

/// Derives a credential for each mechanism. `seed` must be unique to the user, and the same seed
/// gives the same salts.
pub fn derive_credentials(
    password: &[u8],
    seed: &[u8],
) -> BTreeMap<ScramMechanism, ScramCredential> {
    let credentials = ScramMechanism::ALL.iter().map(|&mechanism| {
        let salt = derive_salt(mechanism, seed);
        (mechanism, derive(mechanism, password, salt, *ITERATIONS.start()))
    });
    credentials.collect()
}

/// Returns a credential that no password matches, for a user that does not exist.
///
/// The decoy hides whether the user exists: its salt length and iteration count are those of some
/// real user. It changes only when a credential of a new shape is created, or when the last one of
/// its own shape is removed.
///
/// `key` is the secret that all brokers share, and `shapes` are those of the real users'
/// credentials.
pub fn decoy_credential(
    mechanism: ScramMechanism,
    key: u128,
    shapes: impl IntoIterator<Item = CredentialShape>,
    user: &str,
) -> ScramCredential {
    let seed = sign(mechanism, &key.to_be_bytes(), user.as_bytes());
    // Rendezvous hashing picks the shape, so a change to `shapes` affects as few decoys as possible.
    let rank = |shape: &CredentialShape| {
        let salt_bytes = shape.salt_bytes.map_or(u64::MAX, |count| count as u64);
        let encoded =
            [salt_bytes.to_be_bytes(), u64::from(shape.iterations).to_be_bytes()].concat();
        sign(mechanism, &seed, &encoded)
    };
    let default_shape = CredentialShape { iterations: *ITERATIONS.start(), salt_bytes: None };
    let CredentialShape { iterations, salt_bytes } =
        shapes.into_iter().max_by_key(rank).unwrap_or(default_shape);
    let salt = match salt_bytes {
        None => derive_salt(mechanism, &seed),
        Some(count) => {
            (0..=u8::MAX).flat_map(|block| sign(mechanism, &seed, &[block])).take(count).collect()
        }
    };
    let zeros = vec![0; seed.len()];
    ScramCredential { salt, iterations, stored_key: zeros.clone(), server_key: zeros }
}

/// Derives a credential from a salted password, which is what AlterUserScramCredentials carries.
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

/// Returns 130 bits written in base 36, which is how Kafka's Java client makes salts.
fn derive_salt(mechanism: ScramMechanism, seed: &[u8]) -> Vec<u8> {
    let mut number = sign(mechanism, seed, b"Salt")[..17].to_vec();
    number[0] &= 0b11;
    let mut digits = Vec::new();
    while number.iter().any(|&byte| byte != 0) {
        let mut remainder = 0;
        for byte in &mut number {
            let value = remainder << 8 | usize::from(*byte);
            (*byte, remainder) = ((value / 36) as u8, value % 36);
        }
        digits.insert(0, b"0123456789abcdefghijklmnopqrstuvwxyz"[remainder]);
    }
    digits
}

pub(crate) fn sign(mechanism: ScramMechanism, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(mechanism), key), message).as_ref().to_vec()
}

pub(crate) fn hash(mechanism: ScramMechanism, message: &[u8]) -> Vec<u8> {
    digest::digest(algorithm(mechanism).digest_algorithm(), message).as_ref().to_vec()
}

pub(crate) fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

fn algorithm(mechanism: ScramMechanism) -> hmac::Algorithm {
    match mechanism {
        ScramMechanism::ScramSha256 => hmac::HMAC_SHA256,
        ScramMechanism::ScramSha512 => hmac::HMAC_SHA512,
    }
}
