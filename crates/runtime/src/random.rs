//! Random numbers and identifiers.

use uuid::{Builder, Uuid};

use crate::Runtime;

/// The value of the first six bits that URL-safe base64 writes as `-`.
const DASH: u128 = 62;

/// Returns 64 bits from the operating system's random source.
pub fn random_u64() -> u64 {
    // The halves of a UUID fix different bits, so all 64 of these are random.
    let (high, low) = Uuid::new_v4().as_u64_pair();
    high ^ low
}

/// Returns a version 4 UUID. It is never zero, and in base64 never looks like a command-line flag.
pub fn random_uuid() -> u128 {
    uuid_from(random_u64)
}

impl dyn Runtime {
    /// Like [`random_uuid`], but from this runtime's random source.
    pub fn random_uuid(&self) -> u128 {
        uuid_from(|| self.random_u64())
    }
}

fn uuid_from(random_u64: impl Fn() -> u64) -> u128 {
    loop {
        let bits = u128::from(random_u64()) << 64 | u128::from(random_u64());
        let id = Builder::from_random_bytes(bits.to_be_bytes()).into_uuid().as_u128();
        if id >> 122 != DASH {
            return id;
        }
    }
}

#[test]
fn no_id_looks_like_a_flag() {
    assert!((0..5000).all(|_| !millrace_ids::TopicId(random_uuid()).to_string().starts_with('-')));
}
