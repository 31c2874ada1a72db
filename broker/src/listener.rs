//! The ports that clients come in by, and their certificates.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use millrace_ids::Timestamp;
use millrace_metadata::{self as cluster, Address, PLAIN_LISTENER};
use millrace_rpc::{Reloadable, SecurityError, bind_tcp, pem};
use rustls::ServerConfig;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::Error;
use crate::metrics::Visits;

const CLIENT_CA: &str = "the client CA";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerOptions {
    pub name: String,
    pub listen: SocketAddr,
    pub advertise: Advertise,
    /// The folder of `tls.crt` and `tls.key`.
    pub tls: Option<PathBuf>,
    pub authentication: Authentication,
}

/// What clients are told to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advertise {
    BoundAddress,
    Explicit(Address),
    /// Nothing, until the cluster's spec declares an address.
    FromSpec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Authentication {
    None,
    /// And PLAIN, if there is TLS.
    Scram,
    /// With `only_declared`, a certificate must also be one of its user's in the cluster state.
    MutualTls {
        client_ca: PathBuf,
        only_declared: bool,
    },
}

impl ListenerOptions {
    pub fn plain(listen: SocketAddr, advertise: Advertise) -> ListenerOptions {
        let name = PLAIN_LISTENER.to_owned();
        ListenerOptions { name, listen, advertise, tls: None, authentication: Authentication::None }
    }
}

#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) name: String,
    pub(crate) bound: SocketAddr,
    advertise: Advertise,
    pub(crate) tls: Option<Arc<Reloadable<Tls>>>,
    pub(crate) authentication: Authentication,
    pub(crate) visits: Arc<Visits>,
}

impl Listener {
    pub(crate) fn open(options: ListenerOptions) -> Result<(Listener, TcpListener), Error> {
        let ListenerOptions { name, listen, advertise, tls, authentication } = options;
        let tls = tls.map(|folder| {
            let mut paths = vec![folder.join(pem::CERTIFICATE_FILE), folder.join(pem::KEY_FILE)];
            if let Authentication::MutualTls { client_ca, .. } = &authentication {
                paths.push(client_ca.clone());
            }
            Reloadable::load(paths, Tls::parse).map(Arc::new)
        });
        let tls = tls.transpose().map_err(|cause| Error::Listener { name: name.clone(), cause })?;
        let socket = bind_tcp(listen)?;
        let bound = socket.local_addr().map_err(Error::io("read the client address"))?;
        Ok((
            Listener { name, bound, advertise, tls, authentication, visits: Arc::default() },
            socket,
        ))
    }

    pub(crate) fn registration(&self) -> cluster::AdvertisedListener {
        let address = match &self.advertise {
            Advertise::BoundAddress => {
                Some(Address { host: self.bound.ip().to_string(), port: self.bound.port() })
            }
            Advertise::Explicit(address) => Some(address.clone()),
            Advertise::FromSpec => None,
        };
        let authenticates = self.authentication != Authentication::None;
        cluster::AdvertisedListener { name: self.name.clone(), address, authenticates }
    }
}

/// What a listener's files hold.
#[derive(Clone, Debug)]
pub(crate) struct Tls {
    own: Arc<SingleCertAndKey>,
    pub(crate) clients: Arc<dyn ClientCertVerifier>,
    /// When the listener's own certificate expires.
    pub(crate) expires: Option<Timestamp>,
}

impl Tls {
    /// From a certificate, its key and, if clients must show theirs, whom to trust for them.
    fn parse(pems: &[Vec<u8>]) -> Result<Tls, SecurityError> {
        let (chain, key) =
            (pem::certificates(pem::CERTIFICATE_FILE, &pems[0])?, pem::key(&pems[1])?);
        let clients = match pems.get(2) {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ca) => WebPkiClientVerifier::builder_with_provider(
                pem::roots(CLIENT_CA, ca)?,
                pem::provider(),
            )
            .build()
            .map_err(|error| pem::invalid_file(CLIENT_CA, error))?,
        };
        let leaf = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
        let expires = leaf.map(|(_, leaf)| Timestamp(leaf.validity().not_after.timestamp() * 1000));
        let own = CertifiedKey::from_der(chain, key, &pem::provider()).map_err(pem::key_error)?;
        Ok(Tls { own: Arc::new(own.into()), clients, expires })
    }

    pub(crate) fn into_config(self) -> Arc<ServerConfig> {
        let mut config = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .expect("ring supports TLS 1.2 and 1.3")
            .with_client_cert_verifier(self.clients)
            .with_cert_resolver(self.own);
        // A resumed session would skip the check of a certificate that has since expired.
        (config.session_storage, config.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Arc::new(config)
    }
}
