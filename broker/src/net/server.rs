//! Serves the Kafka protocol on byte streams.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use millrace_broker_runtime::BrokerRuntime;
use millrace_metrics::Page;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::admission::{Admission, ConnectionPermit};
use super::connection::{Connection, ConnectionContext};
use super::frames::FrameReader;
use super::listener::Listener;
use super::response_writer::ResponseWriter;
use super::sasl_exchange::{AUTHENTICATION_TIMEOUT, SaslContext, SaslExchange};
use super::stream::{self, ReadHalf, WriteHalf};
use super::tls::TlsConnection;
use crate::auth::{Caller, Identity};
use crate::handlers::{Dispatcher, ProduceHandler, QuotaBuckets};
use crate::memory::MemoryPools;
use crate::metrics::{MemoryMetrics, RequestMetrics, ServerMetrics};
use crate::options::Authentication;

/// Serves one broker's clients. It has no sockets of its own, and shares nothing with other brokers in
/// the process.
pub struct KafkaServer {
    admission: Admission,
    context: ConnectionContext,
    metrics: ServerMetrics,
    /// At least one of this broker's listeners authenticates.
    has_authentication: bool,
    halted: CancellationToken,
}

/// A connection whose TLS and SASL handshakes have succeeded.
pub(super) struct Authenticated {
    reader: FrameReader<ReadHalf>,
    writer: ResponseWriter,
    identity: Identity,
}

impl KafkaServer {
    pub fn new(
        broker: &BrokerRuntime,
        listeners: &[Arc<Listener>],
        max_connections: usize,
    ) -> Arc<KafkaServer> {
        let foundation = &broker.foundation;
        let runtime = foundation.supervisor.runtime();
        let pools = MemoryPools::new(runtime, &foundation.memory);
        let requests = Arc::<RequestMetrics>::default();
        let metrics = ServerMetrics {
            broker_id: foundation.metadata.broker_id(),
            max_connections,
            listeners: listeners.iter().map(|listener| listener.metrics.clone()).collect(),
            certificates: foundation.certificates.clone(),
            memory: MemoryMetrics::new(broker, pools.clone()),
            requests: requests.clone(),
        };
        let context = ConnectionContext {
            runtime: runtime.clone(),
            metadata: foundation.metadata.clone(),
            memory: foundation.memory,
            sasl: SaslContext::new(runtime.clone(), foundation.metadata.clone()),
            quota_buckets: QuotaBuckets::new(runtime.clone()),
            produce: ProduceHandler::new(broker, pools.decompression.clone(), requests.clone()),
            dispatcher: Dispatcher::new(broker, pools.fetch_sessions.clone(), requests.clone()),
            request_metrics: requests,
            pools,
        };
        Arc::new(KafkaServer {
            admission: Admission::new(foundation, max_connections),
            context,
            metrics,
            has_authentication: listeners.iter().any(|listener| listener.authenticates()),
            halted: foundation.supervisor.halted().clone(),
        })
    }

    /// Serves one client until the connection ends or the broker halts. If the broker accepts no
    /// clients at the moment, this drops the stream at once.
    pub async fn serve(
        self: Arc<Self>,
        listener: Arc<Listener>,
        peer: SocketAddr,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        let Some(permit) = self.admit(&listener, peer) else { return };
        let handshake = Box::pin(async {
            let handshake = self.handshake(&listener, peer, stream, stream::split);
            self.context.runtime.timeout(AUTHENTICATION_TIMEOUT, handshake).await.ok()
        });
        self.halted
            .run_until_cancelled(self.serve_admitted(&listener, peer, permit, handshake))
            .await;
    }

    pub fn report_metrics(&self, page: &mut Page) {
        self.metrics.report(page);
    }

    pub(super) fn admit(&self, listener: &Listener, peer: SocketAddr) -> Option<ConnectionPermit> {
        self.admission.admit(peer, self.has_authentication && !listener.authenticates())
    }

    /// `handshake` gives `None` if it times out, and otherwise the result of [`KafkaServer::handshake`].
    /// It is boxed, so that a connection does not carry the handshake's state for its whole life.
    pub(super) async fn serve_admitted(
        &self,
        listener: &Listener,
        peer: SocketAddr,
        permit: ConnectionPermit,
        handshake: BoxFuture<'_, Option<Option<Authenticated>>>,
    ) {
        let _open = listener.metrics.count_connection();
        let serve = async {
            let Some(authenticated) = handshake.await else {
                return tracing::debug!(%peer, "a client took too long to authenticate");
            };
            let Some(Authenticated { reader, writer, identity }) = authenticated else { return };
            let (runtime, metrics) = (self.context.runtime.clone(), listener.metrics.clone());
            let caller = Caller::new(runtime, metrics, peer, identity, self.has_authentication);
            Connection::new(&self.context, listener, reader, writer, caller).serve().await;
        };
        tokio::select! {
            biased;
            () = serve => {}
            () = permit.disconnect.cancelled() => {}
        }
    }

    /// Runs the TLS and SASL handshakes that the listener requires. Returns `None` if either fails.
    pub(super) async fn handshake<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        listener: &Listener,
        peer: SocketAddr,
        stream: S,
        split_plaintext: fn(S) -> (ReadHalf, WriteHalf),
    ) -> Option<Authenticated> {
        let ConnectionContext { runtime, metadata, memory, pools, sasl, .. } = &self.context;
        let Listener { tls, authentication, metrics } = listener;
        let ((read_half, write_half), certified) = match tls {
            None => (split_plaintext(stream), None),
            Some(tls) => {
                let accept = tls.current().accept(stream, peer, authentication, metadata, metrics);
                let TlsConnection { halves, identity } = accept.await?;
                (halves, identity)
            }
        };
        let mut reader =
            FrameReader::new(read_half, pools.requests.clone(), memory.max_request_bytes());
        let overdraft_bytes = memory.response_overdraft_bytes;
        let mut writer =
            ResponseWriter::new(runtime.clone(), write_half, &pools.responses, overdraft_bytes);
        let identity = match authentication {
            Authentication::None => Identity::anonymous(),
            Authentication::Scram => {
                let (reader, writer) = (&mut reader, &mut writer);
                SaslExchange { context: sasl, listener, peer, reader, writer }
                    .authenticate()
                    .await?
            }
            Authentication::MutualTls { .. } => certified?,
        };
        Some(Authenticated { reader, writer, identity })
    }
}

impl std::fmt::Debug for KafkaServer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("KafkaServer").finish_non_exhaustive()
    }
}
