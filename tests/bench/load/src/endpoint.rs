//! A broker's address, and whether it is reached by TLS.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::Result;

/// Without this buffer, rustls makes a system call for every few kilobytes.
const TLS_BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Endpoint {
    address: String,
    tls: Option<TlsConnector>,
}

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

impl Endpoint {
    pub(crate) fn new(address: String, ca: Option<&Path>) -> Result<Endpoint> {
        let Some(ca) = ca else { return Ok(Endpoint { address, tls: None }) };
        let connector = tls_connector(ca).map_err(|error| format!("{}: {error}", ca.display()))?;
        Ok(Endpoint { address, tls: Some(connector) })
    }

    /// Returns the endpoint of another broker, with the same TLS settings.
    pub(crate) fn sibling(&self, address: String) -> Endpoint {
        Endpoint { address, tls: self.tls.clone() }
    }

    pub(crate) async fn connect(&self) -> Result<Box<dyn Socket>> {
        Ok(self.dial().await.map_err(|error| format!("{}: {error}", self.address))?)
    }

    async fn dial(&self) -> Result<Box<dyn Socket>> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        let (host, _) = self.address.rsplit_once(':').ok_or("the address has no port")?;
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        let mut stream =
            tls.connect(name, BufReader::with_capacity(TLS_BUFFER_BYTES, socket)).await?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        Ok(Box::new(stream))
    }
}

fn tls_connector(ca: &Path) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(ca)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no certificate in PEM form".into());
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
