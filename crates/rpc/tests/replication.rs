//! Each of our ends against the one that tonic generates.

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

/// Around the size from which records are shared, and above an HTTP/2 frame.
const SIZES: [u64; 6] = [0, 1, (32 << 10) - 1, 32 << 10, 5 << 20, 7];

fn asks() -> Vec<FollowerMessage> {
    SIZES.map(|credit_bytes| FollowerMessage { credit_bytes, ..Default::default() }).into()
}

fn answer(ask: FollowerMessage) -> LeaderMessage {
    let batches = (0..ask.credit_bytes).map(|n| (n % 251) as u8).collect();
    let records = Kind::Records(Records {
        high_watermark: 3,
        batches,
        log_start_offset: 1,
        compacted_offset: 2,
    });
    let subscription = Some(ReplicationSession { number: 9, ..Default::default() });
    let kinds = [records.clone(), Kind::RestartAt(5), records];
    LeaderMessage {
        items: kinds.map(|kind| Item { session: subscription, kind: Some(kind) }).into(),
        throttled_bytes: 8,
    }
}

fn our_leader(security: Security) -> Server {
    let lead = async |asks: InboundStream<FollowerMessage>| {
        Ok(stream::unfold(asks, async |mut asks| Some((answer(asks.message().await.ok()??), asks))))
    };
    Server::start(security, replication::serve(lead, answering(4)))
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
        let answers = request.into_inner().map(|ask| ask.map(answer));
        Ok(Response::new(answers.chain(stream::iter([Err(Status::aborted("done"))])).boxed()))
    }
}

#[tokio::test]
async fn a_generated_follower_understands_our_leader() {
    let server = our_leader(Security::insecure());
    let channel = channel(&server, &Security::insecure());
    let mut client = ReplicationClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
    let mut answers = client.replicate(stream::iter(asks())).await.unwrap().into_inner();
    for ask in asks() {
        assert!(answers.message().await.unwrap() == Some(answer(ask)));
    }
    assert_eq!(answers.message().await.unwrap(), None);
    assert_eq!(ask(&channel).await.unwrap(), 4, "other calls pass");
}

#[tokio::test]
async fn our_follower_understands_a_generated_leader() {
    let server = Server::start(Security::insecure(), ReplicationServer::new(Generated));
    let channel = channel(&server, &Security::insecure());
    let mut answers = replication::follow(channel, stream::iter(asks())).await.unwrap();
    for ask in asks() {
        assert!(answers.message().await.unwrap() == Some(answer(ask)));
    }
    assert_eq!(answers.message().await.unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn only_a_broker_may_follow_and_it_notices_a_leader_that_is_gone() {
    let ca = Authority::new("ours");
    let server = our_leader(ca.security(PeerRole::Broker));
    let follow =
        |role| replication::follow(channel(&server, &ca.security(role)), stream::pending());
    assert_eq!(follow(PeerRole::Coordinator).await.unwrap_err().code(), Code::PermissionDenied);
    let (mut answers, late) = (follow(PeerRole::Broker).await.unwrap(), follow(PeerRole::Broker));
    server.stop().await;
    assert!(is_connection_refused(&answers.message().await.unwrap_err()));
    assert!(is_connection_refused(&late.await.unwrap_err()));
}
