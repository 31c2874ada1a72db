//! The admin APIs for ACLs, SCRAM credentials and quotas, which the coordinator decides.

pub(super) mod acls;
pub(super) mod credentials;
pub(super) mod quotas;

use millrace_rpc::proto::alter_access_request::Edit;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_rpc::proto::{AdminResult, AlterAccessRequest};

use super::codes::Failure;
use super::forward::{UNSTATED_TIMEOUT, forward};
use crate::control::Client;
use crate::node::Node;

async fn alter(
    node: &Node,
    asked: impl Iterator<Item = Result<Kind, Failure>>,
    validate_only: bool,
) -> Vec<Result<AdminResult, Failure>> {
    let edits = asked.map(|it| it.map(|kind| Edit { kind: Some(kind) })).collect();
    let call = |mut client: Client, edits| async move {
        client.alter_access(AlterAccessRequest { edits, validate_only }).await
    };
    forward(node, edits, UNSTATED_TIMEOUT, call).await
}
