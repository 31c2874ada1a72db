//! Identifiers from the operating system's random source.

use uuid::Uuid;

/// The value of the first six bits that URL-safe base64 writes as `-`.
const DASH: u128 = 62;

pub fn random_u64() -> u64 {
    // The halves fix different bits, so all 64 of these are random.
    let (high, low) = Uuid::new_v4().as_u64_pair();
    high ^ low
}

/// A version 4 UUID: never zero, and in base64 never mistaken for a command-line flag.
pub fn random_u128() -> u128 {
    loop {
        let id = Uuid::new_v4().as_u128();
        if id >> 122 != DASH {
            return id;
        }
    }
}
