//! Why a call failed.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;

/// Each prints as one line, with what to try.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {address}: {cause}. {hint}")]
    Unreachable { address: String, cause: String, hint: &'static str },
    #[error("TLS with {address} failed: {cause}")]
    Tls { address: String, cause: String },
    #[error("cannot authenticate to {address}: {cause}")]
    Authentication { address: String, cause: String },
    #[error("{address} serves no version of {api:?} that this client speaks")]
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

    pub(crate) fn refused(subject: impl ToString, code: Code) -> Error {
        Error::Rejected { subject: subject.to_string(), code, message: None }
    }
}

/// Turns an answer's code into an error about `subject`.
pub(crate) fn check(
    code: i16,
    message: Option<&StrBytes>,
    subject: impl FnOnce() -> String,
) -> Result<(), Error> {
    let Some(code) = Code::try_from_code(code) else { return Ok(()) };
    let message = message.filter(|it| !it.is_empty()).map(|it| it.to_string());
    Err(Error::Rejected { subject: subject(), code, message })
}

fn explain(code: Code, message: Option<&str>) -> String {
    let ours = match code {
        Code::UnknownTopicOrPartition | Code::GroupIdNotFound => "it does not exist",
        Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed => "the ACLs do not allow this",
        Code::LeaderNotAvailable => "it has no leader",
        Code::NonEmptyGroup => "it has members: stop them first",
        Code::InvalidTopicException => "no topic can have this name, or it is internal",
        _ => "the broker refused",
    };
    format!("{} ({code:?})", message.unwrap_or(ours).trim_end_matches('.'))
}
