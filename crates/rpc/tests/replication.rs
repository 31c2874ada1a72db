//! Tests each of our ends of the replication stream against the other end that tonic generates.

use futures::stream::{self, BoxStream, StreamExt};
use millrace_rpc::Channel;
use millrace_rpc::proto::leader_message::{Item, Records, item::Kind};
use millrace_rpc::proto::replication_client::ReplicationClient;
use millrace_rpc::proto::replication_server::{Replication, ReplicationServer};
use millrace_rpc::proto::{FollowerMessage, LeaderMessage, ReplicationSession};
use millrace_rpc::{
    InboundStream, PeerRole, Security, TrafficClass, dial, is_connection_refused, replication,
};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::rig::*;

/// Sizes around the threshold from which records are not copied, and one above an HTTP/2 frame.
const SIZES: [u64; 6] = [0, 1, (32 << 10) - 1, 32 << 10, 5 << 20, 7];

fn follower_messages() -> Vec<FollowerMessage> {
    SIZES.map(|credit_bytes| FollowerMessage { credit_bytes, ..Default::default() }).into()
}

fn leader_message(request: FollowerMessage) -> LeaderMessage {
    let batches = (0..request.credit_bytes).map(|n| (n % 251) as u8).collect();
    let records = Kind::Records(Records {
        tiered_offset: 0,
        high_watermark: 3,
        batches,
        log_start_offset: 1,
        compacted_offset: 2,
        purged_offset: 4,
    });
    let session = Some(ReplicationSession { number: 9, ..Default::default() });
    let kinds = [records.clone(), Kind::RestartAt(5), records];
    LeaderMessage {
        items: kinds.map(|kind| Item { session, kind: Some(kind) }).into(),
        throttled_bytes: 8,
    }
}

fn our_leader(security: Security) -> Server {
    let lead = async |requests: InboundStream<FollowerMessage>| {
        Ok(stream::unfold(requests, async |mut requests| {
            Some((leader_message(requests.message().await.ok()??), requests))
        }))
    };
    Server::start(security, replication::serve(lead, responding_with(4)))
}

fn channel(server: &Server, security: &Security) -> Channel {
    dial(server.address, PeerRole::Broker, TrafficClass::Main, security)
}

struct Generated;

#[tonic::async_trait]
impl Replication for Generated {
    type ReplicateStream = BoxStream<'static, Result<LeaderMessage, Status>>;

    async fn replicate(
        &self,
        request: Request<Streaming<FollowerMessage>>,
    ) -> Result<Response<Self::ReplicateStream>, Status> {
        let responses = request.into_inner().map(|request| request.map(leader_message));
        Ok(Response::new(responses.chain(stream::iter([Err(Status::aborted("done"))])).boxed()))
    }
}

#[tokio::test]
async fn a_generated_follower_understands_our_leader() {
    let server = our_leader(Security::insecure());
    let channel = channel(&server, &Security::insecure());
    let mut client = ReplicationClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
    let mut responses =
        client.replicate(stream::iter(follower_messages())).await.unwrap().into_inner();
    for request in follower_messages() {
        assert!(responses.message().await.unwrap() == Some(leader_message(request)));
    }
    assert_eq!(responses.message().await.unwrap(), None);
    assert_eq!(send_request(&channel).await.unwrap(), 4, "other calls pass");
}

#[tokio::test]
async fn our_follower_understands_a_generated_leader() {
    let server = Server::start(Security::insecure(), ReplicationServer::new(Generated));
    let channel = channel(&server, &Security::insecure());
    let mut responses =
        replication::follow(channel, stream::iter(follower_messages())).await.unwrap();
    for request in follower_messages() {
        assert!(responses.message().await.unwrap() == Some(leader_message(request)));
    }
    assert_eq!(responses.message().await.unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn only_a_broker_may_follow_and_it_notices_a_leader_that_is_gone() {
    let ca = Authority::new("ours");
    let server = our_leader(ca.security(PeerRole::Broker));
    let follow =
        |role| replication::follow(channel(&server, &ca.security(role)), stream::pending());
    assert_eq!(follow(PeerRole::Coordinator).await.unwrap_err().code(), Code::PermissionDenied);
    let (mut responses, late) = (follow(PeerRole::Broker).await.unwrap(), follow(PeerRole::Broker));
    server.stop().await;
    assert!(is_connection_refused(&responses.message().await.unwrap_err()));
    assert!(is_connection_refused(&late.await.unwrap_err()));
}
