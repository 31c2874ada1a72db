//! The broker's side of its dealings with the coordinator.

mod client_gate;
mod copy;
mod health;
mod membership;
mod purge;
mod reports;
mod service;

pub(crate) use copy::StateCopy;
pub(crate) use health::{Contact, HealthService, watch_contact};
pub(crate) use membership::{hand_over, keep_registered};
pub(crate) use purge::confirm_purges;
pub(crate) use reports::{
    Reports, is_in_effect, report_lost_records, send_failures, send_proposals,
};
pub(crate) use service::PeerService;

use millrace_ids::{ClusterId, Term};
use millrace_rpc::Channel;
use millrace_rpc::proto::CoordinatorHeader;
use millrace_rpc::proto::coordinator_client::CoordinatorClient;
use tonic::Status;

use crate::node::Node;

pub(crate) type Client = CoordinatorClient<Channel>;

/// The term is the fence. The rest guards against an address that has passed to another process.
fn admit(node: &Node, envelope: Option<&CoordinatorHeader>) -> Result<(), Status> {
    let envelope = envelope.ok_or_else(|| Status::invalid_argument("no envelope"))?;
    let state = node.state();
    let refusal = if (envelope.broker, envelope.incarnation) != (node.id.0, node.incarnation.0) {
        format!("this is another process, of broker {}", node.id)
    } else if let Some(ours) = state.id()
        && envelope.cluster_id.map(ClusterId::from) != Some(ours)
    {
        format!("this broker belongs to cluster {ours}")
    } else if Term(envelope.term) < state.position().term {
        format!("term {} has been superseded by term {}", envelope.term, state.position().term)
    } else {
        return Ok(());
    };
    Err(Status::failed_precondition(refusal))
}
