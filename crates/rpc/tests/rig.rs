//! Servers and certificates on loopback.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use millrace_rpc::Channel;
use millrace_rpc::proto::coordinator_health_client::CoordinatorHealthClient;
use millrace_rpc::proto::{CoordinatorCheckRequest, CoordinatorCheckResponse, StoredResponse};
use millrace_rpc::{GrpcListener, GrpcService, PeerRole, Security, authorize};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

pub(crate) const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);
/// Only ends a test that would otherwise hang.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) type ResponseFuture = BoxFuture<'static, Result<u64, Status>>;

/// Serves any unary method with a number. The number is sent as field 1, which `StoredResponse` and
/// `CoordinatorCheckResponse` share.
pub(crate) fn service(
    handler: impl Fn(Request<()>) -> ResponseFuture + Clone + Send + 'static,
) -> impl GrpcService {
    tower::service_fn(move |request: hyper::Request<tonic::body::Body>| {
        let handler = handler.clone();
        let method = tower::service_fn(move |request| {
            handler(request)
                .map(|number| number.map(|sequence| Response::new(StoredResponse { sequence })))
        });
        async move {
            let mut grpc = tonic::server::Grpc::new(tonic_prost::ProstCodec::default());
            Ok::<_, Infallible>(grpc.unary(method, request).await)
        }
    })
}

/// Responds to brokers with `number`, and rejects other roles.
pub(crate) fn responding_with(number: u64) -> impl GrpcService {
    service(move |request| {
        std::future::ready(authorize(&request, &[PeerRole::Broker]).map(|()| number)).boxed()
    })
}

/// Never responds, and cancels `called` when a request arrives.
pub(crate) fn hanging(called: &CancellationToken) -> impl GrpcService + use<> {
    let called = called.clone();
    service(move |_| {
        called.cancel();
        std::future::pending().boxed()
    })
}

pub(crate) async fn send_request(channel: &Channel) -> Result<u64, Status> {
    let mut client = CoordinatorHealthClient::new(channel.clone());
    let result =
        tokio::time::timeout(TIMEOUT, client.check(CoordinatorCheckRequest::default())).await;
    result.unwrap().map(|response: Response<CoordinatorCheckResponse>| response.get_ref().term)
}

pub(crate) const HEALTH_CHECK_RESPONSE: u64 = 999;

pub(crate) struct Server {
    pub address: SocketAddr,
    stop: CancellationToken,
    task: JoinHandle<std::io::Result<()>>,
}

impl Server {
    pub(crate) fn start(security: Security, main: impl GrpcService) -> Server {
        Server::start_at(ANY_PORT, security, main)
    }

    pub(crate) fn start_at(
        address: SocketAddr,
        security: Security,
        main: impl GrpcService,
    ) -> Server {
        let listener = GrpcListener::bind(address).unwrap();
        let address = listener.local_addr();
        let stop = CancellationToken::new();
        let serving =
            listener.serve(security, main, responding_with(HEALTH_CHECK_RESPONSE), stop.clone());
        Server { address, stop, task: tokio::spawn(serving) }
    }

    pub(crate) async fn stop(self) {
        self.stop.cancel();
        self.task.await.unwrap().unwrap();
    }
}

/// Holds a port without listening on it: connections are refused, and no other test is given it.
pub(crate) fn reserve_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(ANY_PORT).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new(name: &str) -> Authority {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Authority(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// Returns a certificate and its private key, in PEM form.
    pub(crate) fn sign(&self, params: &CertificateParams) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    pub(crate) fn issue(&self, name: &str) -> (String, String) {
        self.sign(&CertificateParams::new([name.to_owned()]).unwrap())
    }

    pub(crate) fn security(&self, role: PeerRole) -> Security {
        let (certificate, key) = self.issue(role.dns_name());
        Security::from_pem(self.pem(), certificate, key).unwrap()
    }

    pub(crate) fn write(&self, role: PeerRole, directory: &Path) {
        let (certificate, key) = self.issue(role.dns_name());
        for (name, pem) in [("ca.crt", self.pem()), ("tls.crt", certificate), ("tls.key", key)] {
            std::fs::write(directory.join(name), pem).unwrap();
        }
    }
}
