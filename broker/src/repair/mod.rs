//! Finding corrupt ranges in the logs, and repairing them from other replicas.

use std::sync::Arc;

use millrace_metrics::Page;
use millrace_rpc::proto::{ReadRangeRequest, ReadRangeResponse};
use tonic::Status;

use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Repairs {}

impl Repairs {
    /// The ranges that are not repaired yet. Health checks call this, so it takes no replica's lock.
    pub(crate) fn corrupt_ranges(&self) -> u32 {
        0
    }

    pub(crate) fn report(&self, _node: &Node, _page: &mut Page) {}
}

pub(crate) async fn run(_node: Arc<Node>) {}

pub(crate) async fn serve_read_range(
    node: &Arc<Node>,
    request: ReadRangeRequest,
) -> Result<ReadRangeResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    Err(Status::unimplemented("not yet"))
}
