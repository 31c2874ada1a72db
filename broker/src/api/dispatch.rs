//! From each request to its handler. Produce requests do not come this way.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_groups::Client;
use millrace_wire::request::{Request, RequestHead};
use millrace_wire::response::{
    EncodeError, api_versions, api_versions_too_new, encode, encode_fetch,
};

use super::budget::Share;
use super::fetch::{Fetcher, Shares};
use super::groups::{self, admin, classic, consumer};
use super::sending::Sending;
use super::transactions::{self, markers};
use super::{
    alterations, cluster, configs, delete_records, metadata, offsets, producer_id, reassignments,
    topic_partitions, topics,
};
use crate::node::Node;

/// A client's id is kept for as long as it is a member of a group.
const MAX_CLIENT_ID_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) head: &'a RequestHead,
    pub(super) peer: SocketAddr,
}

impl Call<'_> {
    /// A request that waits gives up at `hung_up`. `share` is its part of the budget for requests.
    pub(super) async fn answer(
        self,
        request: Request,
        fetcher: &mut Fetcher,
        hung_up: impl Future<Output = ()>,
        share: Option<Share>,
        sending: &mut Sending,
    ) -> Result<(), EncodeError> {
        let (node, head, version) = (self.node, self.head, self.head.version);
        let Sending { output: out, share: answer_share, .. } = sending;
        macro_rules! reply {
            ($response:expr) => {
                encode(head, &$response, out)
            };
        }
        match request {
            Request::Produce(_) => unreachable!("Produce requests are pipelined"),
            Request::Fetch(it) => {
                let shares = Shares { request: share, answer: answer_share };
                encode_fetch(head, &fetcher.fetch(node, version, it, shares, hung_up).await, out)
            }
            Request::ListOffsets(it) => reply!(offsets::list(node, version, it).await),
            Request::OffsetForLeaderEpoch(it) => reply!(offsets::epoch_ends(node, it)),
            Request::InitProducerId(it) => reply!(producer_id::issue(node, version, it).await),
            Request::DeleteRecords(it) => reply!(delete_records::delete(node, it).await),

            Request::ApiVersions(_) => reply!(api_versions()),
            Request::ApiVersionsTooNew => reply!(api_versions_too_new()),
            Request::Metadata(it) => reply!(metadata::describe(node, version, it).await),
            Request::DescribeTopicPartitions(it) => reply!(topic_partitions::describe(node, it)),
            Request::DescribeCluster(it) => reply!(cluster::describe(node, &it)),
            Request::DescribeLogDirs(it) => reply!(cluster::describe_log_dirs(node, it).await),
            Request::ListPartitionReassignments(it) => reply!(reassignments::list(node, it)),
            Request::AlterPartitionReassignments(it) => {
                reply!(reassignments::alter(node, it).await)
            }
            Request::ElectLeaders(it) => reply!(cluster::elect(node, it).await),

            Request::CreateTopics(it) => reply!(topics::create(node, it).await),
            Request::DeleteTopics(it) => reply!(topics::delete(node, it).await),
            Request::CreatePartitions(it) => reply!(alterations::create_partitions(node, it).await),
            Request::AlterConfigs(it) => reply!(alterations::replace_configs(node, it).await),
            Request::IncrementalAlterConfigs(it) => {
                reply!(alterations::edit_configs(node, it).await)
            }
            Request::DescribeConfigs(it) => reply!(configs::describe(node, it)),
            Request::ListConfigResources(it) => reply!(configs::list_resources(node, version, &it)),

            Request::AddPartitionsToTxn(it) => {
                reply!(transactions::add_partitions(node, version, it).await)
            }
            Request::AddOffsetsToTxn(it) => {
                reply!(transactions::add_offsets(node, version, it).await)
            }
            Request::TxnOffsetCommit(it) => {
                reply!(groups::transactional::commit(node, version, it).await)
            }
            Request::EndTxn(it) => reply!(transactions::end(node, version, it).await),
            Request::WriteTxnMarkers(it) => reply!(markers::abort(node, it).await),
            Request::ListTransactions(it) => reply!(transactions::admin::list(node, it).await),
            Request::DescribeTransactions(it) => {
                reply!(transactions::admin::describe(node, it).await)
            }
            Request::DescribeProducers(it) => {
                reply!(transactions::admin::describe_producers(node, it))
            }

            Request::FindCoordinator(it) => {
                reply!(groups::find_coordinator(node, version, it).await)
            }
            Request::JoinGroup(it) => {
                // A rebalance may take minutes, and needs the other members' requests to get in.
                drop(share);
                reply!(classic::join(self, it, hung_up).await)
            }
            Request::SyncGroup(it) => {
                drop(share);
                reply!(classic::sync(node, version, it, hung_up).await)
            }
            Request::Heartbeat(it) => reply!(classic::heartbeat(node, it).await),
            Request::LeaveGroup(it) => reply!(classic::leave(node, version, it).await),
            Request::ConsumerGroupHeartbeat(it) => reply!(consumer::heartbeat(self, it).await),
            Request::ConsumerGroupDescribe(it) => reply!(consumer::describe(node, it).await),
            Request::DescribeGroups(it) => reply!(admin::describe(node, version, it).await),
            Request::ListGroups(it) => reply!(admin::list(node, it).await),
            Request::DeleteGroups(it) => reply!(admin::delete(node, it).await),
            Request::OffsetCommit(it) => reply!(groups::offsets::commit(node, version, it).await),
            Request::OffsetFetch(it) => reply!(groups::offsets::fetch(node, version, it).await),
            Request::OffsetDelete(it) => reply!(groups::offsets::delete(node, it).await),
        }
    }

    /// The host as Java prints an address, which is what tools expect.
    pub(super) fn client(self) -> Client {
        let id = self.head.client_id.as_deref().unwrap_or_default();
        let id = id[..id.floor_char_boundary(MAX_CLIENT_ID_BYTES)].to_owned();
        Client { id, host: format!("/{}", self.peer.ip().to_canonical()) }
    }
}
