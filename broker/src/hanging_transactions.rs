//! Ending the transactions that a loss has left open.

use std::sync::Arc;

use millrace_rpc::proto::{CheckTransactionsRequest, CheckTransactionsResponse};
use tonic::Status;

use crate::node::Node;

pub(crate) async fn run(_node: Arc<Node>) {}

pub(crate) async fn serve_check(
    node: &Arc<Node>,
    request: CheckTransactionsRequest,
) -> Result<CheckTransactionsResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    Err(Status::unimplemented("not yet"))
}
