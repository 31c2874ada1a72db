//! Passes each request to its handler, and encodes the response. Produce requests do not come this way.

use std::sync::Arc;

use millrace_broker_runtime::BrokerRuntime;
use millrace_kafka_wire::request::Request;
use millrace_kafka_wire::response::{
    EncodeError, OutputBuffer, api_versions, api_versions_too_new, encode, encode_fetch,
    encode_list_offsets_v0,
};

use super::access::AccessHandlers;
use super::call::Call;
use super::client_quotas::ConnectionQuotas;
use super::cluster::ClusterHandlers;
use super::configs::ConfigHandlers;
use super::fetch::{FetchHandler, FetchReservations, FetchState};
use super::groups::GroupHandlers;
use super::list_offsets::ListOffsetsHandler;
use super::metadata::MetadataHandler;
use super::offset_for_leader_epoch::LeaderEpochHandler;
use super::sasl::{unexpected_sasl_authenticate, unexpected_sasl_handshake};
use super::topics::TopicHandlers;
use super::transactions::TransactionHandlers;
use crate::memory::{Budget, Reservation};
use crate::metrics::RequestMetrics;

pub(crate) struct Dispatcher {
    fetch: FetchHandler,
    offsets: ListOffsetsHandler,
    leader_epochs: LeaderEpochHandler,
    metadata: MetadataHandler,
    topics: TopicHandlers,
    configs: ConfigHandlers,
    cluster: ClusterHandlers,
    access: AccessHandlers,
    transactions: TransactionHandlers,
    groups: GroupHandlers,
}

/// The parts of a connection that one request and its response use.
pub(crate) struct ConnectionParts<'a, 'q> {
    /// A request that fits its connection's buffer has no reservation.
    pub(crate) request_reservation: Option<Reservation>,
    pub(crate) response_reservation: &'a mut Reservation,
    pub(crate) output: &'a mut OutputBuffer,
    pub(crate) fetch_state: &'a mut FetchState,
    pub(crate) quotas: &'a mut ConnectionQuotas<'q>,
}

impl Dispatcher {
    pub(crate) fn new(
        broker: &BrokerRuntime,
        fetch_session_budget: Budget,
        metrics: Arc<RequestMetrics>,
    ) -> Dispatcher {
        Dispatcher {
            fetch: FetchHandler::new(broker, fetch_session_budget, metrics.clone()),
            offsets: ListOffsetsHandler::new(broker),
            leader_epochs: LeaderEpochHandler::new(broker),
            metadata: MetadataHandler::new(broker),
            topics: TopicHandlers::new(broker),
            configs: ConfigHandlers::new(broker),
            cluster: ClusterHandlers::new(broker),
            access: AccessHandlers::new(broker),
            transactions: TransactionHandlers::new(broker),
            groups: GroupHandlers::new(broker, metrics),
        }
    }

    /// A request that waits for records or for a rebalance gives up once the client has `disconnected`.
    pub(crate) async fn dispatch(
        &self,
        call: Call<'_>,
        request: Request,
        parts: ConnectionParts<'_, '_>,
        disconnected: impl Future<Output = ()>,
    ) -> Result<(), EncodeError> {
        let Dispatcher { fetch, offsets, leader_epochs, metadata, .. } = self;
        let Dispatcher { topics, configs, cluster, access, transactions, groups, .. } = self;
        let ConnectionParts {
            request_reservation,
            response_reservation,
            output,
            fetch_state,
            quotas,
        } = parts;
        macro_rules! respond {
            ($response:expr) => {
                encode(call.header, &$response, output)
            };
        }
        match request {
            Request::Produce(_) => unreachable!("Produce requests are pipelined"),
            Request::Fetch(request) => {
                let reservations = FetchReservations {
                    request: request_reservation,
                    response: response_reservation,
                };
                let response = fetch
                    .fetch(call, request, fetch_state, quotas, reservations, disconnected)
                    .await;
                encode_fetch(call.header, &response, output)
            }
            Request::ListOffsets(request) if call.version == 0 => encode_list_offsets_v0(
                call.header,
                &offsets.list_offsets(call, request).await,
                output,
            ),
            Request::ListOffsets(request) => respond!(offsets.list_offsets(call, request).await),
            Request::OffsetForLeaderEpoch(request) => {
                respond!(leader_epochs.offset_for_leader_epoch(call, request))
            }
            Request::Metadata(request) => respond!(metadata.metadata(call, request).await),

            Request::ApiVersions(_) => respond!(api_versions()),
            Request::ApiVersionsTooNew => respond!(api_versions_too_new()),
            Request::SaslHandshake(_) => respond!(unexpected_sasl_handshake()),
            Request::SaslAuthenticate(_) => respond!(unexpected_sasl_authenticate()),

            Request::CreateTopics(request) => respond!(topics.create_topics(call, request).await),
            Request::DeleteTopics(request) => respond!(topics.delete_topics(call, request).await),
            Request::CreatePartitions(request) => {
                respond!(topics.create_partitions(call, request).await)
            }
            Request::DescribeTopicPartitions(request) => {
                respond!(topics.describe_topic_partitions(call, request))
            }
            Request::DeleteRecords(request) => respond!(topics.delete_records(call, request).await),
            Request::AlterPartitionReassignments(request) => {
                respond!(topics.alter_partition_reassignments(call, request).await)
            }
            Request::ListPartitionReassignments(request) => {
                respond!(topics.list_partition_reassignments(call, request))
            }
            Request::ElectLeaders(request) => respond!(topics.elect_leaders(call, request).await),

            Request::DescribeConfigs(request) => respond!(configs.describe_configs(call, request)),
            Request::ListConfigResources(request) => {
                respond!(configs.list_config_resources(call, request))
            }
            Request::AlterConfigs(request) => respond!(configs.alter_configs(call, request).await),
            Request::IncrementalAlterConfigs(request) => {
                respond!(configs.incremental_alter_configs(call, request).await)
            }

            Request::DescribeCluster(request) => respond!(cluster.describe_cluster(call, request)),
            Request::DescribeLogDirs(request) => {
                respond!(cluster.describe_log_dirs(call, request).await)
            }
            Request::FindCoordinator(request) => {
                respond!(cluster.find_coordinator(call, request).await)
            }

            Request::DescribeAcls(request) => respond!(access.describe_acls(call, request)),
            Request::CreateAcls(request) => respond!(access.create_acls(call, request).await),
            Request::DeleteAcls(request) => respond!(access.delete_acls(call, request).await),
            Request::DescribeClientQuotas(request) => {
                respond!(access.describe_client_quotas(call, request))
            }
            Request::AlterClientQuotas(request) => {
                respond!(access.alter_client_quotas(call, request).await)
            }
            Request::DescribeUserScramCredentials(request) => {
                respond!(access.describe_user_scram_credentials(call, request))
            }
            Request::AlterUserScramCredentials(request) => {
                respond!(access.alter_user_scram_credentials(call, request).await)
            }

            Request::InitProducerId(request) => {
                respond!(transactions.init_producer_id(call, request).await)
            }
            Request::AddPartitionsToTxn(request) => {
                respond!(transactions.add_partitions_to_txn(call, request).await)
            }
            Request::AddOffsetsToTxn(request) => {
                respond!(transactions.add_offsets_to_txn(call, request).await)
            }
            Request::EndTxn(request) => respond!(transactions.end_txn(call, request).await),
            Request::WriteTxnMarkers(request) => {
                respond!(transactions.write_txn_markers(call, request).await)
            }
            Request::ListTransactions(request) => {
                respond!(transactions.list_transactions(call, request).await)
            }
            Request::DescribeTransactions(request) => {
                respond!(transactions.describe_transactions(call, request).await)
            }
            Request::DescribeProducers(request) => {
                respond!(transactions.describe_producers(call, request))
            }

            Request::Heartbeat(request) => respond!(groups.heartbeat(call, request).await),
            Request::LeaveGroup(request) => respond!(groups.leave_group(call, request).await),
            Request::ConsumerGroupHeartbeat(request) => {
                respond!(groups.consumer_group_heartbeat(call, request).await)
            }
            Request::ConsumerGroupDescribe(request) => {
                respond!(groups.consumer_group_describe(call, request).await)
            }
            Request::DescribeGroups(request) => {
                respond!(groups.describe_groups(call, request).await)
            }
            Request::ListGroups(request) => respond!(groups.list_groups(call, request).await),
            Request::DeleteGroups(request) => respond!(groups.delete_groups(call, request).await),
            Request::OffsetCommit(request) => respond!(groups.offset_commit(call, request).await),
            Request::OffsetFetch(request) => respond!(groups.offset_fetch(call, request).await),
            Request::OffsetDelete(request) => respond!(groups.offset_delete(call, request).await),
            Request::TxnOffsetCommit(request) => {
                respond!(groups.txn_offset_commit(call, request).await)
            }
            // A rebalance may take minutes, and needs memory for the other members' requests.
            Request::JoinGroup(request) => {
                drop(request_reservation);
                respond!(groups.join_group(call, request, disconnected).await)
            }
            Request::SyncGroup(request) => {
                drop(request_reservation);
                respond!(groups.sync_group(call, request, disconnected).await)
            }
        }
    }
}
