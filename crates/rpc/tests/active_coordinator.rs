//! How `ActiveCoordinatorClient` chooses among addresses.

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

fn client_of(addresses: &[SocketAddr]) -> ActiveCoordinatorClient {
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
    tokio::time::timeout(TIMEOUT, call)
        .await
        .unwrap()
        .unwrap()
        .map(|response| response.get_ref().sequence)
}

fn active(number: u64) -> Server {
    Server::start(Security::insecure(), responding_with(number))
}

/// Returns a server that fails every call with `status`, and the number of calls that it has had.
fn failing(status: Status) -> (Server, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let main = service(move |_| {
        counter.fetch_add(1, Ordering::SeqCst);
        std::future::ready(Err(status.clone())).boxed()
    });
    (Server::start(Security::insecure(), main), calls)
}

#[tokio::test]
async fn the_client_skips_dead_and_standby_coordinators_and_remembers_the_active_one() {
    let (_reserved, dead) = reserve_port();
    let (standby, calls) = failing(standby_status());
    let first = active(1);
    let second = active(2);
    let coordinators = client_of(&[dead, standby.address, first.address, second.address]);
    assert_eq!(call(&coordinators, TIMEOUT).await.unwrap(), 1);
    assert_eq!(call(&coordinators, TIMEOUT).await.unwrap(), 1);
    assert_eq!(calls.load(Ordering::SeqCst), 1);
    first.stop().await;
    assert_eq!(call(&coordinators, TIMEOUT).await.unwrap(), 2);
}

#[tokio::test]
async fn the_client_tries_the_next_address_after_a_timeout() {
    let silent = Server::start(Security::insecure(), hanging(&CancellationToken::new()));
    let active = active(1);
    let coordinators = client_of(&[silent.address, active.address]);
    assert_eq!(call(&coordinators, Duration::from_secs(3)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_hint_redirects_a_call_in_flight() {
    let calls = CancellationToken::new();
    let silent = Server::start(Security::insecure(), hanging(&calls));
    let active = active(1);
    let coordinators = client_of(&[silent.address]);
    let hint = calls.cancelled().map(|()| coordinators.set_preferred_address(active.address));
    let (response, ()) = tokio::join!(call(&coordinators, TIMEOUT * 2), hint);
    assert_eq!(response.unwrap(), 1);
}

#[tokio::test]
async fn a_stale_hint_is_tried_once() {
    let (old, calls) = failing(standby_status());
    let new = active(1);
    let coordinators = client_of(&[old.address, new.address]);
    for _ in 0..3 {
        coordinators.set_preferred_address(old.address);
        assert_eq!(call(&coordinators, TIMEOUT).await.unwrap(), 1);
    }
    assert_eq!(calls.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_final_error_is_not_retried_at_another_address() {
    let (rejecting, _) = failing(Status::failed_precondition("no"));
    let other = active(1);
    let status = call(&client_of(&[rejecting.address, other.address]), TIMEOUT).await.unwrap_err();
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
        let status = call(&client_of(seeds), TIMEOUT).await.unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().contains(expected), "{status:?}");
    }
}
