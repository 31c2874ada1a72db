//! From each request to its handler, which asks the caller's rights before it looks at anything.
//! Produce requests do not come this way.

use std::sync::Arc;

use millrace_groups::ClientInfo;
use millrace_kafka_wire::request::{Request, RequestContext};
use millrace_kafka_wire::response::{
    EncodeError, FetchResponse, api_versions, api_versions_too_new, encode, encode_fetch,
    encode_list_offsets_v0,
};
use millrace_metadata::access::QuotaType;

use super::access::{acls, credentials, quotas};
use super::budget::Share;
use super::caller::Caller;
use super::fetch::{Fetcher, Shares};
use super::groups::{self, admin, classic, consumer};
use super::metering::Meter;
use super::sending::Sending;
use super::transactions::{self, markers};
use super::{
    alterations, cluster, configs, delete_records, elections, find_coordinator, metadata, offsets,
    producer_id, reassignments, sasl, topic_partitions, topics,
};
use crate::node::Node;

/// A client's id is kept for as long as it is a member of a group.
pub(super) const MAX_CLIENT_ID_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) head: &'a RequestContext,
    pub(super) caller: &'a Caller,
}

impl Call<'_> {
    /// A request that waits gives up at `hung_up`. `share` is its part of the budget for requests.
    pub(super) async fn answer(
        self,
        request: Request,
        fetcher: &mut Fetcher,
        meter: &mut Meter,
        hung_up: impl Future<Output = ()>,
        share: Option<Share>,
        sending: &mut Sending,
    ) -> Result<(), EncodeError> {
        let (Call { node, head, caller }, version) = (self, self.head.version);
        let Sending { output: out, share: answer_share, .. } = sending;
        macro_rules! reply {
            ($response:expr) => {
                encode(head, &$response, out)
            };
        }
        match request {
            Request::Produce(_) => unreachable!("Produce requests are pipelined"),
            Request::Fetch(_) if let Some(throttle_ms) = meter.arrears(QuotaType::Fetch) => {
                encode_fetch(
                    head,
                    &FetchResponse { throttle_time_ms: throttle_ms, ..FetchResponse::default() },
                    out,
                )
            }
            Request::Fetch(mut it) => {
                it.max_bytes = it.max_bytes.min(meter.max_bytes(QuotaType::Fetch));
                let shares = Shares { request: share, answer: answer_share };
                let mut response = fetcher.fetch(self, it, shares, hung_up).await;
                let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
                let size_bytes =
                    partitions.flat_map(|it| &it.records).map(|chunk| chunk.len()).sum();
                response.throttle_time_ms = meter.charge(QuotaType::Fetch, size_bytes);
                node.metrics.requests.note_fetch(&response);
                encode_fetch(head, &response, out)
            }
            Request::ListOffsets(it) if version == 0 => {
                encode_list_offsets_v0(head, &offsets::list(node, caller, version, it).await, out)
            }
            Request::ListOffsets(it) => reply!(offsets::list(node, caller, version, it).await),
            Request::OffsetForLeaderEpoch(it) => reply!(offsets::epoch_ends(node, caller, it)),
            Request::InitProducerId(it) => {
                reply!(producer_id::issue(node, caller, version, it).await)
            }
            Request::DeleteRecords(it) => reply!(delete_records::delete(node, caller, it).await),

            Request::ApiVersions(_) => reply!(api_versions()),
            Request::ApiVersionsTooNew => reply!(api_versions_too_new()),
            Request::Metadata(it) => reply!(metadata::describe(node, caller, version, it).await),
            Request::DescribeTopicPartitions(it) => {
                reply!(topic_partitions::describe(node, caller, it))
            }
            Request::DescribeCluster(it) => reply!(cluster::describe(node, caller, &it)),
            Request::DescribeLogDirs(it) => {
                reply!(cluster::describe_log_dirs(node, caller, it).await)
            }
            Request::ListPartitionReassignments(it) => {
                reply!(reassignments::list(node, caller, it))
            }
            Request::AlterPartitionReassignments(it) => {
                reply!(reassignments::alter(node, caller, it).await)
            }
            Request::ElectLeaders(it) => reply!(elections::elect(node, caller, version, it).await),

            Request::CreateTopics(it) => reply!(topics::create(node, caller, it).await),
            Request::DeleteTopics(it) => reply!(topics::delete(node, caller, it).await),
            Request::CreatePartitions(it) => {
                reply!(alterations::create_partitions(node, caller, it).await)
            }
            Request::AlterConfigs(it) => {
                reply!(alterations::replace_configs(node, caller, it).await)
            }
            Request::IncrementalAlterConfigs(it) => {
                reply!(alterations::edit_configs(node, caller, it).await)
            }
            Request::DescribeConfigs(it) => reply!(configs::describe(node, caller, it)),
            Request::ListConfigResources(it) => {
                reply!(configs::list_resources(node, caller, version, &it))
            }

            Request::SaslHandshake(_) => reply!(sasl::needless_handshake()),
            Request::SaslAuthenticate(_) => reply!(sasl::needless_token()),
            Request::DescribeAcls(it) => reply!(acls::describe(node, caller, it)),
            Request::CreateAcls(it) => reply!(acls::create(node, caller, it).await),
            Request::DeleteAcls(it) => reply!(acls::delete(node, caller, it).await),
            Request::DescribeClientQuotas(it) => reply!(quotas::describe(node, caller, it)),
            Request::AlterClientQuotas(it) => reply!(quotas::alter(node, caller, it).await),
            Request::DescribeUserScramCredentials(it) => {
                reply!(credentials::describe(node, caller, it))
            }
            Request::AlterUserScramCredentials(it) => {
                reply!(credentials::alter(node, caller, it).await)
            }

            Request::AddPartitionsToTxn(it) => {
                reply!(transactions::add_partitions(node, caller, version, it).await)
            }
            Request::AddOffsetsToTxn(it) => {
                reply!(transactions::add_offsets(node, caller, version, it).await)
            }
            Request::TxnOffsetCommit(it) => {
                reply!(groups::transactional::commit(node, caller, version, it).await)
            }
            Request::EndTxn(it) => reply!(transactions::end(node, caller, version, it).await),
            Request::WriteTxnMarkers(it) => reply!(markers::abort(node, caller, it).await),
            Request::ListTransactions(it) => {
                reply!(transactions::admin::list(node, caller, it).await)
            }
            Request::DescribeTransactions(it) => {
                reply!(transactions::admin::describe(node, caller, it).await)
            }
            Request::DescribeProducers(it) => {
                reply!(transactions::admin::describe_producers(node, caller, it))
            }

            Request::FindCoordinator(it) => {
                reply!(find_coordinator::find(node, caller, version, it).await)
            }
            Request::JoinGroup(it) => {
                // A rebalance may take minutes, and needs the other members' requests to get in.
                drop(share);
                reply!(classic::join(self, it, hung_up).await)
            }
            Request::SyncGroup(it) => {
                drop(share);
                reply!(classic::sync(node, caller, version, it, hung_up).await)
            }
            Request::Heartbeat(it) => reply!(classic::heartbeat(node, caller, it).await),
            Request::LeaveGroup(it) => reply!(classic::leave(node, caller, version, it).await),
            Request::ConsumerGroupHeartbeat(it) => reply!(consumer::heartbeat(self, it).await),
            Request::ConsumerGroupDescribe(it) => {
                reply!(consumer::describe(node, caller, it).await)
            }
            Request::DescribeGroups(it) => reply!(admin::describe(node, caller, version, it).await),
            Request::ListGroups(it) => reply!(admin::list(node, caller, it).await),
            Request::DeleteGroups(it) => reply!(admin::delete(node, caller, it).await),
            Request::OffsetCommit(it) => {
                reply!(groups::offsets::commit(node, caller, version, it).await)
            }
            Request::OffsetFetch(it) => {
                reply!(groups::offset_fetch::fetch(node, caller, version, it).await)
            }
            Request::OffsetDelete(it) => reply!(groups::offsets::delete(node, caller, it).await),
        }
    }

    /// The host as Java prints an address, which is what tools expect.
    pub(super) fn client(self) -> ClientInfo {
        let host = format!("/{}", self.caller.peer.ip().to_canonical());
        ClientInfo { id: client_id(self.head).to_owned(), host }
    }
}

pub(super) fn client_id(head: &RequestContext) -> &str {
    let id = head.client_id.as_deref().unwrap_or_default();
    &id[..id.floor_char_boundary(MAX_CLIENT_ID_BYTES)]
}
