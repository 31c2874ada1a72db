//! A listener's TLS files, and the handshake with a client.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use millrace_broker_runtime::MetadataCache;
use millrace_ids::Timestamp;
use millrace_rpc::{Reloadable, SecurityError, TLS_READ_BYTES, pem};
use rustls::ServerConfig;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_rustls::TlsAcceptor;

use super::stream::{self, ReadHalf, WriteHalf};
use crate::auth::{
    CertificateRejection, CertificateVerifier, Identity, audit_authentication_failure,
};
use crate::metrics::ListenerMetrics;
use crate::options::Authentication;

const CLIENT_CA: &str = "the client CA";
/// The most that is read and discarded from a client whose handshake has failed.
const MAX_DISCARDED_BYTES: u64 = 64 << 10;

/// The parsed content of a listener's TLS files.
#[derive(Clone, Debug)]
pub(super) struct TlsCredentials {
    certificate: Arc<SingleCertAndKey>,
    client_verifier: Arc<dyn ClientCertVerifier>,
    /// When the listener's own certificate expires.
    pub(super) expires: Option<Timestamp>,
}

/// A connection whose TLS handshake has succeeded.
pub(super) struct TlsConnection {
    pub(super) halves: (ReadHalf, WriteHalf),
    /// The identity that the client's certificate proves, on a listener with mutual TLS.
    pub(super) identity: Option<Identity>,
}

impl TlsCredentials {
    pub(super) fn load(
        directory: &Path,
        authentication: &Authentication,
    ) -> Result<Reloadable<TlsCredentials>, SecurityError> {
        let mut paths = vec![directory.join(pem::CERTIFICATE_FILE), directory.join(pem::KEY_FILE)];
        if let Authentication::MutualTls { client_ca, .. } = authentication {
            paths.push(client_ca.clone());
        }
        Reloadable::load(paths, TlsCredentials::parse)
    }

    /// The files are the certificate, its key and, for mutual TLS, the CA of clients' certificates.
    fn parse(files: &[Vec<u8>]) -> Result<TlsCredentials, SecurityError> {
        let chain = pem::certificates(pem::CERTIFICATE_FILE, &files[0])?;
        let key = pem::key(&files[1])?;
        let client_verifier = match files.get(2) {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ca) => {
                let roots = pem::roots(CLIENT_CA, ca)?;
                let builder = WebPkiClientVerifier::builder_with_provider(roots, pem::provider());
                builder.build().map_err(|error| pem::invalid_file(CLIENT_CA, error))?
            }
        };
        let leaf = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
        let expires = leaf.map(|(_, leaf)| Timestamp(leaf.validity().not_after.timestamp() * 1000));
        let certified =
            CertifiedKey::from_der(chain, key, &pem::provider()).map_err(pem::key_error)?;
        Ok(TlsCredentials { certificate: Arc::new(certified.into()), client_verifier, expires })
    }

    fn into_config(self) -> Arc<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .expect("ring supports TLS 1.2 and 1.3")
            .with_client_cert_verifier(self.client_verifier)
            .with_cert_resolver(self.certificate);
        // A resumed session would skip the check of a certificate that has since expired.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }

    /// Runs the handshake. Returns `None` if it fails, and audits a failure that is the client's fault.
    pub(super) async fn accept(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: SocketAddr,
        authentication: &Authentication,
        metadata: &MetadataCache,
        listener: &ListenerMetrics,
    ) -> Option<TlsConnection> {
        let mut verifier = None;
        if let Authentication::MutualTls { only_declared, .. } = authentication {
            let declared = only_declared.then(|| metadata.image());
            let identifying = Arc::new(CertificateVerifier::new(self.client_verifier, declared));
            self.client_verifier = verifier.insert(identifying).clone();
        }
        let stream = BufReader::with_capacity(TLS_READ_BYTES, stream);
        let accepted = TlsAcceptor::from(self.into_config()).accept(stream).into_fallible().await;
        let verified = verifier.as_ref().and_then(|verifier| verifier.outcome.get());
        let (error, mut stream) = match accepted {
            Ok(stream) => {
                let identity = verified.and_then(|verified| verified.as_ref().ok()).cloned();
                return Some(TlsConnection { halves: stream::split(stream), identity });
            }
            Err(failed) => failed,
        };
        if let Some(Err(CertificateRejection { user, reason })) = verified {
            audit_authentication_failure(listener, peer, user, reason);
        } else if error.kind() == io::ErrorKind::InvalidData {
            audit_authentication_failure(
                listener,
                peer,
                "",
                &format!("the TLS handshake: {error}"),
            );
        } else {
            return None;
        }
        // Closing with the client's first request unread would reset the connection, and lose the alert.
        _ = stream.shutdown().await;
        _ = tokio::io::copy(&mut stream.take(MAX_DISCARDED_BYTES), &mut tokio::io::sink()).await;
        None
    }
}
