//! Mutual TLS between brokers, coordinators and the operator.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::{CertificateError, ClientConfig, ServerConfig};

use crate::Reloadable;
use crate::pem::{self, CERTIFICATE_FILE, KEY_FILE, invalid_file, key_error};
use crate::role::{PeerRole, PeerRoles};

const CA_FILE: &str = "ca.crt";

/// What a process trusts, and how it proves its own role.
#[derive(Clone)]
pub struct Security(Source);

#[derive(Clone)]
enum Source {
    Insecure,
    Fixed(Tls),
    Directory(Arc<Reloadable<Tls>>),
}

#[derive(Debug, thiserror::Error)]
pub enum SecurityError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{file} is unusable: {reason}")]
    Invalid { file: &'static str, reason: String },
}

impl Security {
    /// Disables TLS, and gives every caller every role.
    pub fn insecure() -> Security {
        Security(Source::Insecure)
    }

    /// Reads `ca.crt`, `tls.crt` and `tls.key` from `directory`, now and again for each new
    /// connection.
    pub fn from_dir(directory: impl AsRef<Path>) -> Result<Security, SecurityError> {
        let paths = [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| directory.as_ref().join(name));
        Ok(Security(Source::Directory(Arc::new(Reloadable::load(paths.into(), Tls::new)?))))
    }

    /// `ca` may hold several certificates, and `certificate` a chain.
    pub fn from_pem(
        ca: impl AsRef<[u8]>,
        certificate: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Security, SecurityError> {
        let pems = [ca.as_ref(), certificate.as_ref(), key.as_ref()].map(Vec::from);
        Ok(Security(Source::Fixed(Tls::new(&pems)?)))
    }

    /// Whether peers will accept this process in the role.
    pub fn has_role(&self, role: PeerRole) -> bool {
        self.tls().is_none_or(|tls| tls.roles.contains(role))
    }

    /// Returns the current TLS configuration for a new connection, or `None` if TLS is disabled.
    pub(crate) fn tls(&self) -> Option<Tls> {
        match &self.0 {
            Source::Insecure => None,
            Source::Fixed(tls) => Some(tls.clone()),
            Source::Directory(directory) => Some(directory.current()),
        }
    }
}

impl fmt::Debug for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Insecure => f.write_str("Security(insecure)"),
            Source::Fixed(_) => f.write_str("Security(mutual TLS)"),
            Source::Directory(directory) => write!(f, "Security(mutual TLS from {directory:?})"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    roles: PeerRoles,
}

impl Tls {
    fn new(pems: &[Vec<u8>]) -> Result<Tls, SecurityError> {
        let [ca, certificate, key] = pems else { unreachable!("there are three files") };
        let provider = pem::provider();
        let roots = pem::roots(CA_FILE, ca)?;
        let chain = pem::certificates(CERTIFICATE_FILE, certificate)?;
        let key = pem::key(key)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let verifier = verifier.build().map_err(|error| invalid_file(CA_FILE, error))?;

        // Peers would detect a bad certificate too, but could report only that a handshake failed.
        let verified = verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
        verified.map_err(|error| match error {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => invalid_file(CERTIFICATE_FILE, format!("it is not signed by {CA_FILE}")),
            rustls::Error::InvalidCertificate(cause) => invalid_file(CERTIFICATE_FILE, cause),
            other => invalid_file(CERTIFICATE_FILE, other),
        })?;
        let roles = PeerRoles::from_certificate(&chain[0]);
        if roles == PeerRoles::default() {
            let names = PeerRole::ALL.map(PeerRole::dns_name).join(", ");
            return Err(invalid_file(
                CERTIFICATE_FILE,
                format!("its DNS names include none of {names}"),
            ));
        }

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring supports TLS 1.3")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(key_error)?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring supports TLS 1.3")
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .map_err(key_error)?;
        // A resumed session would skip the check of a certificate that has since expired.
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = server.alpn_protocols.clone();
        Ok(Tls { client: Arc::new(client), server: Arc::new(server), roles })
    }
}
