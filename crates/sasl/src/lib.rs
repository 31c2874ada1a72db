//! SASL mechanisms: the credentials and both sides of SCRAM (RFC 5802), and the server's side of
//! PLAIN (RFC 4616).
//!
//! This crate follows Kafka where Kafka departs from the RFCs: names and passwords are UTF-8 as
//! typed, without SASLprep. It does no I/O and draws no random numbers.

mod client;
mod credential;
mod plain;
mod server;
#[cfg(test)]
mod tests;

pub use client::{ClientFinalMessage, ScramClient};
pub use credential::{ITERATIONS, decoy_credential, derive_credentials, from_salted_password};
pub use plain::PlainMessage;
pub use server::{Challenge, ClientFirstMessage};

/// Why authentication failed. No variant quotes the client's message, which may hold a password.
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
