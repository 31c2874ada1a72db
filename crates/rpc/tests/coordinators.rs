use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use millrace_rpc::proto::BrokerIdentity;
use millrace_rpc::{ActiveCoordinatorClient, Security, standby_status};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::rig::*;

fn seeded(addresses: &[SocketAddr]) -> ActiveCoordinatorClient {
    ActiveCoordinatorClient::over_tcp(
        addresses.iter().map(ToString::to_string).collect(),
        Security::insecure(),
    )
}

async fn call(coordinators: &ActiveCoordinatorClient, timeout: Duration) -> Result<u64, Status> {
    let coordinators = coordinators.clone();
    // Spawned, since callers need the future to be `Send`.
    let call = tokio::spawn(async move {
        coordinators
            .call(timeout, |mut client| async move {
                client.begin_shutdown(BrokerIdentity::default()).await
            })
            .await
    });
    tokio::time::timeout(PATIENCE, call).await.unwrap().unwrap().map(|r| r.get_ref().sequence)
}

fn active(number: u64) -> Server {
    Server::start(Security::insecure(), answering(number))
}

/// And how often it was asked.
fn failing(status: Status) -> (Server, Arc<AtomicUsize>) {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let main = service(move |_| {
        counter.fetch_add(1, Ordering::SeqCst);
        std::future::ready(Err(status.clone())).boxed()
    });
    (Server::start(Security::insecure(), main), asked)
}

#[tokio::test]
async fn it_passes_over_the_dead_and_the_standby_and_remembers() {
    let (_reserved, dead) = reserve_port();
    let ((standby, asked), first, second) = (failing(standby_status()), active(1), active(2));
    let coordinators = seeded(&[dead, standby.address, first.address, second.address]);
    assert_eq!(call(&coordinators, PATIENCE).await.unwrap(), 1);
    assert_eq!(call(&coordinators, PATIENCE).await.unwrap(), 1);
    assert_eq!(asked.load(Ordering::SeqCst), 1);
    first.stop().await;
    assert_eq!(call(&coordinators, PATIENCE).await.unwrap(), 2);
}

#[tokio::test]
async fn it_moves_on_from_silence() {
    let silent = Server::start(Security::insecure(), hanging(&CancellationToken::new()));
    let active = active(1);
    let coordinators = seeded(&[silent.address, active.address]);
    assert_eq!(call(&coordinators, Duration::from_secs(3)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_hint_redirects_a_call_in_flight() {
    let asked = CancellationToken::new();
    let (silent, active) = (Server::start(Security::insecure(), hanging(&asked)), active(1));
    let coordinators = seeded(&[silent.address]);
    let hint = asked.cancelled().map(|()| coordinators.set_preferred_address(active.address));
    let (answer, ()) = tokio::join!(call(&coordinators, PATIENCE * 2), hint);
    assert_eq!(answer.unwrap(), 1);
}

#[tokio::test]
async fn a_stale_hint_is_tried_once() {
    let ((old, asked), new) = (failing(standby_status()), active(1));
    let coordinators = seeded(&[old.address, new.address]);
    for _ in 0..3 {
        coordinators.set_preferred_address(old.address);
        assert_eq!(call(&coordinators, PATIENCE).await.unwrap(), 1);
    }
    assert_eq!(asked.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_final_answer_ends_the_pass() {
    let ((refusing, _), other) = (failing(Status::failed_precondition("no")), active(1));
    let status = call(&seeded(&[refusing.address, other.address]), PATIENCE).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::FailedPrecondition, "no"));
}

#[tokio::test]
async fn the_most_informative_reason_is_returned() {
    let (_reserved, dead) = reserve_port();
    let (standby, _) = failing(standby_status());
    let (waiting, _) = failing(Status::unavailable("waiting for broker 2"));
    for (seeds, expected) in [
        (&[standby.address, waiting.address, dead][..], "waiting for broker 2"),
        (&[dead, waiting.address, standby.address], "waiting for broker 2"),
        (&[dead, standby.address], "not the active one"),
        (&[dead], &format!("coordinator {dead}: Connection refused")),
        (&[], "no coordinator's address resolves"),
    ] {
        let status = call(&seeded(seeds), PATIENCE).await.unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().contains(expected), "{status:?}");
    }
}
