//! Listeners, connections and the HTTP probes, on loopback.

use std::sync::mpsc;

use futures::FutureExt;
use millrace_rpc::Channel;
use millrace_rpc::{
    GrpcListener, PeerRole, Security, TrafficClass, bind_tcp, dial, is_connection_refused, probe,
    resolve,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::rig::*;

/// Returns a server's and a client's security, first without TLS and then with it.
fn security_pairs() -> [(Security, Security); 2] {
    let ca = Authority::new("ours");
    let secure = (ca.security(PeerRole::Coordinator), ca.security(PeerRole::Broker));
    [(Security::insecure(), Security::insecure()), secure]
}

fn plain(address: std::net::SocketAddr, class: TrafficClass) -> Channel {
    dial(address, PeerRole::Coordinator, class, &Security::insecure())
}

#[tokio::test]
async fn health_checks_are_served_while_the_main_runtime_is_blocked() {
    for (server_security, security) in security_pairs() {
        let main =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let main = main.unwrap();
        let server = {
            let _inside = main.enter();
            Server::start(server_security, responding_with(1))
        };
        let channel = |class| dial(server.address, PeerRole::Coordinator, class, &security);
        assert_eq!(send_request(&channel(TrafficClass::Main)).await.unwrap(), 1);

        let (release, released) = mpsc::channel::<()>();
        let (block, blocked) = mpsc::channel();
        main.spawn(async move { block.send(()).map(|()| released.recv()) });
        blocked.recv().unwrap();
        assert_eq!(
            send_request(&channel(TrafficClass::HealthCheck)).await.unwrap(),
            HEALTH_CHECK_RESPONSE
        );
        drop(release);
        server.stop().await;
        main.shutdown_background();
    }
}

#[tokio::test]
async fn stopping_cuts_requests_off_and_a_channel_finds_the_successor() {
    for (server_security, security) in security_pairs() {
        let (_reserved, address) = reserve_port();
        let called = CancellationToken::new();
        let server = Server::start_at(address, server_security.clone(), hanging(&called));
        let [main, check] = [TrafficClass::Main, TrafficClass::HealthCheck]
            .map(|class| dial(address, PeerRole::Coordinator, class, &security));
        send_request(&check).await.unwrap();

        let (cut_off, ()) =
            tokio::join!(send_request(&main), called.cancelled().then(|()| server.stop()));
        for status in
            [cut_off, send_request(&main).await, send_request(&check).await].map(Result::unwrap_err)
        {
            assert!(is_connection_refused(&status), "{status:?}");
        }

        let _successor = Server::start_at(address, server_security, responding_with(2));
        assert_eq!(send_request(&main).await.unwrap(), 2);
    }
}

#[tokio::test]
async fn a_timeout_ends_a_request_and_is_not_a_refused_connection() {
    // The kernel completes connections to it, and nothing ever reads them.
    let frozen = bind_tcp(ANY_PORT).unwrap();
    let address = frozen.local_addr().unwrap();
    let [insecure, secure] = security_pairs()
        .map(|(_, security)| dial(address, PeerRole::Coordinator, TrafficClass::Main, &security));
    let (by_keepalive, by_handshake) = tokio::join!(send_request(&insecure), send_request(&secure));
    for status in [by_keepalive.unwrap_err(), by_handshake.unwrap_err(), Status::unavailable("")] {
        assert!(!is_connection_refused(&status), "{status:?}");
    }
}

#[tokio::test]
async fn idle_connections_keep_nobody_out_and_are_closed() {
    let server = Server::start(Security::insecure(), responding_with(1));
    let established = plain(server.address, TrafficClass::Main);
    send_request(&established).await.unwrap();
    let mut silent = Vec::new();
    for index in 0..300 {
        let mut stream = TcpStream::connect(server.address).await.unwrap();
        stream.write_all([&b""[..], b"PRI", b"\xC1"][index % 3]).await.unwrap();
        silent.push(stream);
    }
    assert_eq!(
        send_request(&plain(server.address, TrafficClass::HealthCheck)).await.unwrap(),
        HEALTH_CHECK_RESPONSE
    );
    assert_eq!(send_request(&plain(server.address, TrafficClass::Main)).await.unwrap(), 1);
    for mut stream in silent {
        let closed = timeout(TIMEOUT, stream.read_to_end(&mut Vec::new())).await.is_ok();
        assert!(closed);
    }
    assert_eq!(send_request(&established).await.unwrap(), 1);
}

#[test]
fn a_port_in_use_is_one_line() {
    let first = GrpcListener::bind(ANY_PORT).unwrap();
    let address = first.local_addr();
    assert_eq!(
        GrpcListener::bind(address).unwrap_err().to_string(),
        format!("cannot listen on {address}: the port is already in use")
    );
}

#[tokio::test]
async fn resolving_keeps_order_and_skips_repeats_and_failures() {
    let names = ["127.0.0.1:2", "no port", "[::1]:1", "127.0.0.1:2"].map(String::from);
    let found: Vec<_> = resolve(&names).await.iter().map(ToString::to_string).collect();
    assert_eq!(found, ["127.0.0.1:2", "[::1]:1"]);
}

#[tokio::test]
async fn the_http_endpoints_report_liveness_readiness_and_metrics() {
    let listener = bind_tcp(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    let (ready, stop) = (CancellationToken::new(), CancellationToken::new());
    let flag = ready.clone();
    let is_ready = move || if flag.is_cancelled() { Ok(()) } else { Err("catching up".into()) };
    let metrics = millrace_metrics::source(|| async { Default::default() });
    let serving =
        tokio::spawn(probe::serve(listener, is_ready, Default::default(), metrics, stop.clone()));
    let get = async |path: &str| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: x\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        format!("{} {}", &text[9..12], text.lines().last().unwrap())
    };
    assert_eq!(get("/livez").await, "200 ok");
    assert_eq!(get("/readyz").await, "503 catching up");
    ready.cancel();
    assert_eq!(get("/readyz?verbose").await, "200 ok");
    assert!(get("/metrics").await.starts_with("200 process_start_time_seconds "));
    assert_eq!(get("/").await, "404 try /metrics, /readyz or /livez");
    stop.cancel();
    serving.await.unwrap().unwrap();
}
