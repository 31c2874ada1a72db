//! SCRAM (RFC 5802): its credentials and both its sides; and the server's side of PLAIN (RFC 4616).
//!
//! It follows Kafka where that departs from the RFCs: names and passwords are UTF-8 as typed,
//! without SASLprep. It does no I/O and draws no random numbers.

mod client;
mod credential;
mod exchange;
mod plain;
#[cfg(test)]
mod tests;

pub use client::{ClientFinalMessage, ScramClient};
pub use credential::{ITERATIONS, decoy_credential, derive_credentials, from_salted_password};
pub use exchange::{Challenge, ClientFirstMessage};
pub use plain::PlainMessage;

/// No variant quotes the client, whose message may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SaslError {
    #[error("the message is malformed")]
    Malformed,
    #[error("channel binding is not offered")]
    ChannelBinding,
    #[error("a user cannot act as another")]
    Impersonation,
    #[error("invalid user name or password")]
    InvalidCredentials,
}
