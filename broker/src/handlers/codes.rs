//! The error fields of a response.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;

/// A message may quote the request, and must fit a string of any version.
const MAX_MESSAGE_BYTES: usize = 4096;

/// Returns the error code and the error message that a response gives for `result`.
pub(crate) fn code_and_message<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    let Err(ApiError { code, message, .. }) = result else { return (0, None) };
    let message = message.as_deref().or(default_message(*code));
    let truncate = |text: &str| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
    (code.code(), message.map(|message| truncate(message).into()))
}

fn default_message(code: Code) -> Option<&'static str> {
    match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopicId => {
            Some("there is no such topic or partition")
        }
        Code::TopicAuthorizationFailed => Some("the ACLs do not allow this on the topic"),
        Code::GroupAuthorizationFailed => Some("the ACLs do not allow this on the group"),
        Code::ClusterAuthorizationFailed => Some("the ACLs do not allow this on the cluster"),
        Code::TransactionalIdAuthorizationFailed => {
            Some("the ACLs do not allow this on the transactional id")
        }
        _ => None,
    }
}
