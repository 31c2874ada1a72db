//! The errors of a client.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;

/// An error prints as one line, which says what to try where that is known.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {address}: {cause}. {hint}")]
    Unreachable { address: String, cause: String, hint: &'static str },
    #[error("TLS with {address} failed: {cause}")]
    Tls { address: String, cause: String },
    #[error("cannot authenticate to {address}: {cause}")]
    Authentication { address: String, cause: String },
    #[error("{address} supports no version of {api:?} that this client can send")]
    Unsupported { address: String, api: ApiKey },
    #[error("{subject}: {}", explain(*.code, .message.as_deref()))]
    Rejected { subject: String, code: Code, message: Option<String> },
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub fn code(&self) -> Option<Code> {
        match self {
            Error::Rejected { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_retriable(&self) -> bool {
        match self {
            Error::Unreachable { .. } => true,
            Error::Rejected { code, .. } => code.is_retriable(),
            _ => false,
        }
    }

    pub(crate) fn rejected(subject: impl ToString, code: Code) -> Error {
        Error::Rejected { subject: subject.to_string(), code, message: None }
    }
}

/// Turns the error code of a response into an error about `subject`. Code 0 is success.
pub(crate) fn check_code(
    code: i16,
    message: Option<&StrBytes>,
    subject: impl FnOnce() -> String,
) -> Result<(), Error> {
    let Some(code) = Code::try_from_code(code) else { return Ok(()) };
    let message = message.filter(|message| !message.is_empty()).map(|message| message.to_string());
    Err(Error::Rejected { subject: subject(), code, message })
}

/// Returns the broker's message, or else an explanation of our own, followed by the name of the
/// code.
fn explain(code: Code, message: Option<&str>) -> String {
    let fallback = match code {
        Code::UnknownTopicOrPartition | Code::GroupIdNotFound => "it does not exist",
        Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed => "the ACLs do not allow this",
        Code::LeaderNotAvailable => "it has no leader",
        Code::NonEmptyGroup => "it has members: stop them first",
        Code::InvalidTopicException => "no topic can have this name, or it is internal",
        _ => "the broker rejected the request",
    };
    format!("{} ({code:?})", message.unwrap_or(fallback).trim_end_matches('.'))
}
