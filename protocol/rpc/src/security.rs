//! Mutual TLS between the parts.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use crate::role::{Role, Roles};

const CA: &str = "ca.crt";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

/// What a process trusts, and how it proves its own role.
#[derive(Clone)]
pub struct Security(Source);

#[derive(Clone)]
enum Source {
    Insecure,
    Fixed(Tls),
    Folder(Arc<Folder>),
}

#[derive(Debug, thiserror::Error)]
pub enum SecurityError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{file} is unusable: {reason}")]
    Invalid { file: &'static str, reason: String },
}

impl Security {
    /// No encryption, and every caller has every role.
    pub fn insecure() -> Security {
        Security(Source::Insecure)
    }

    /// Reads `ca.crt`, `tls.crt` and `tls.key`, now and for each new connection. While they are
    /// unusable, as in the middle of a renewal, the last good ones serve.
    pub fn from_dir(folder: impl AsRef<Path>) -> Result<Security, SecurityError> {
        let path = folder.as_ref().to_owned();
        let pems = read(&path)?;
        let good = Mutex::new(LastGood { tls: Tls::new(&pems)?, pems, warned: false });
        Ok(Security(Source::Folder(Arc::new(Folder { path, good }))))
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
    pub fn has_role(&self, role: Role) -> bool {
        self.tls().is_none_or(|tls| tls.roles.contains(role))
    }

    /// For one new connection; `None` when insecure.
    pub(crate) fn tls(&self) -> Option<Tls> {
        match &self.0 {
            Source::Insecure => None,
            Source::Fixed(tls) => Some(tls.clone()),
            Source::Folder(folder) => Some(folder.current()),
        }
    }
}

impl fmt::Debug for Security {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Insecure => f.write_str("Security(insecure)"),
            Source::Fixed(_) => f.write_str("Security(mutual TLS)"),
            Source::Folder(folder) => write!(f, "Security(mutual TLS from {:?})", folder.path),
        }
    }
}

/// The CA, the certificate and the key.
type Pems = [Vec<u8>; 3];

struct Folder {
    path: PathBuf,
    good: Mutex<LastGood>,
}

struct LastGood {
    pems: Pems,
    tls: Tls,
    warned: bool,
}

impl Folder {
    /// Compares contents, which cost less to read than a handshake does: a Secret's files change
    /// by a swapped symlink, and their times prove nothing.
    fn current(&self) -> Tls {
        let pems = read(&self.path);
        let mut good = self.good.lock();
        let reloaded = pems.and_then(|pems| {
            if pems != good.pems {
                (good.tls, good.pems) = (Tls::new(&pems)?, pems);
                tracing::info!(folder = ?self.path, "loaded new certificates");
            }
            Ok(())
        });
        if let (Err(error), false) = (&reloaded, good.warned) {
            tracing::warn!(folder = ?self.path, "keeping the previous certificates: {error}");
        }
        good.warned = reloaded.is_err();
        good.tls.clone()
    }
}

fn read(folder: &Path) -> Result<Pems, SecurityError> {
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).map_err(|cause| SecurityError::Read { path, cause })
    };
    Ok([read(CA)?, read(CERTIFICATE)?, read(KEY)?])
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    roles: Roles,
}

impl Tls {
    fn new([ca, certificate, key]: &Pems) -> Result<Tls, SecurityError> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        for root in certificates(CA, ca)? {
            roots.add(root).map_err(|error| invalid(CA, error))?;
        }
        let roots = Arc::new(roots);
        let chain = certificates(CERTIFICATE, certificate)?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| invalid(KEY, "it holds no private key in PEM form"))?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let verifier = verifier.build().map_err(|error| invalid(CA, error))?;

        // Peers would find these faults too, but could say only that a handshake failed.
        let verified = verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
        verified.map_err(|error| match error {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => invalid(CERTIFICATE, format!("it is not signed by {CA}")),
            rustls::Error::InvalidCertificate(fault) => invalid(CERTIFICATE, fault),
            other => invalid(CERTIFICATE, other),
        })?;
        let roles = Roles::named_by(&chain[0]);
        if roles == Roles::default() {
            let names = Role::ALL.map(Role::dns_name).join(", ");
            return Err(invalid(CERTIFICATE, format!("its DNS names include none of {names}")));
        }

        let bad_key = |error| match error {
            rustls::Error::InconsistentKeys(_) => {
                invalid(KEY, format!("it is not the key of {CERTIFICATE}"))
            }
            other => invalid(KEY, other),
        };
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring supports TLS 1.3")
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(bad_key)?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("ring supports TLS 1.3")
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .map_err(bad_key)?;
        // A resumed session would skip the check of a certificate that has since expired.
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = server.alpn_protocols.clone();
        Ok(Tls { client: Arc::new(client), server: Arc::new(server), roles })
    }
}

/// At least one.
fn certificates(
    file: &'static str,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, SecurityError> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(invalid(file, "it holds no certificate in PEM form")),
    }
}

fn invalid(file: &'static str, reason: impl ToString) -> SecurityError {
    SecurityError::Invalid { file, reason: reason.to_string() }
}
