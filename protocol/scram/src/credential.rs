//! From a password to what a server keeps of it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use millrace_cluster::access::{Credential, DecoyKey, Mechanism};
use ring::{digest, hmac, pbkdf2};

/// What Kafka takes. The first is its tools' default, and ours.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;

/// For each mechanism. `seed` must be unique to the user, and the same one gives the same salts.
pub fn credentials(password: &[u8], seed: &[u8]) -> BTreeMap<Mechanism, Credential> {
    let one = |&mechanism: &Mechanism| {
        (mechanism, derive(mechanism, password, salt(mechanism, seed), *ITERATIONS.start()))
    };
    Mechanism::ALL.iter().map(one).collect()
}

/// Stands in for a user that does not exist. Its salt looks like any other and never changes, and
/// no password fits it.
pub fn decoy(mechanism: Mechanism, key: DecoyKey, user: &str) -> Credential {
    let seed = sign(mechanism, &key.0.to_be_bytes(), user.as_bytes());
    let nothing = vec![0; seed.len()];
    Credential {
        salt: salt(mechanism, &seed),
        iterations: *ITERATIONS.start(),
        stored_key: nothing.clone(),
        server_key: nothing,
    }
}

pub fn from_salted_password(
    mechanism: Mechanism,
    salted: &[u8],
    salt: Vec<u8>,
    iterations: u32,
) -> Credential {
    let stored_key = hash(mechanism, &sign(mechanism, salted, b"Client Key"));
    Credential { salt, iterations, stored_key, server_key: sign(mechanism, salted, b"Server Key") }
}

pub(crate) fn derive(
    mechanism: Mechanism,
    password: &[u8],
    salt: Vec<u8>,
    iterations: u32,
) -> Credential {
    let (algorithm, size_bytes) = match mechanism {
        Mechanism::ScramSha256 => (pbkdf2::PBKDF2_HMAC_SHA256, digest::SHA256_OUTPUT_LEN),
        Mechanism::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, digest::SHA512_OUTPUT_LEN),
    };
    let mut salted = vec![0; size_bytes];
    let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
    pbkdf2::derive(algorithm, rounds, &salt, password, &mut salted);
    from_salted_password(mechanism, &salted, salt, iterations)
}

/// 130 bits written in base 36, as Kafka's Java client makes them.
fn salt(mechanism: Mechanism, seed: &[u8]) -> Vec<u8> {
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

pub(crate) fn sign(mechanism: Mechanism, key: &[u8], text: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(mechanism), key), text).as_ref().to_vec()
}

pub(crate) fn hash(mechanism: Mechanism, text: &[u8]) -> Vec<u8> {
    digest::digest(algorithm(mechanism).digest_algorithm(), text).as_ref().to_vec()
}

fn algorithm(mechanism: Mechanism) -> hmac::Algorithm {
    match mechanism {
        Mechanism::ScramSha256 => hmac::HMAC_SHA256,
        Mechanism::ScramSha512 => hmac::HMAC_SHA512,
    }
}
