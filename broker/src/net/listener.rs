//! The listeners that clients connect to.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use millrace_metadata::{Address, AdvertisedListener};
use millrace_rpc::{BindError, Reloadable, bind_tcp};

use super::tls::TlsCredentials;
use crate::error::Error;
use crate::metrics::ListenerMetrics;
use crate::options::{Advertise, Authentication, ListenerOptions};

/// A listener's name and security settings, without its socket.
#[derive(Debug)]
pub struct Listener {
    pub(super) tls: Option<Reloadable<TlsCredentials>>,
    pub(super) authentication: Authentication,
    pub(super) metrics: Arc<ListenerMetrics>,
}

#[derive(Debug)]
pub(crate) struct BoundListener {
    pub(crate) listener: Arc<Listener>,
    pub(crate) address: SocketAddr,
    /// The listener as the broker registers it with the coordinator.
    pub(crate) advertised: AdvertisedListener,
    pub(super) socket: TcpListener,
}

impl Listener {
    /// Returns a listener without TLS and without authentication.
    pub fn plaintext(name: &str) -> Listener {
        let metrics = Arc::new(ListenerMetrics::new(name.to_owned()));
        Listener { tls: None, authentication: Authentication::None, metrics }
    }

    pub(super) fn name(&self) -> &str {
        &self.metrics.name
    }

    pub(super) fn authenticates(&self) -> bool {
        self.authentication != Authentication::None
    }
}

impl BoundListener {
    /// Loads the listener's TLS files, and binds its port. This blocks.
    pub(crate) fn bind(options: ListenerOptions) -> Result<BoundListener, Error> {
        let ListenerOptions { name, listen, advertise, tls, authentication } = options;
        let tls = tls.map(|directory| TlsCredentials::load(&directory, &authentication));
        let tls = tls.transpose().map_err(|cause| Error::Listener { name: name.clone(), cause })?;
        let listener = Arc::new(Listener { tls, authentication, ..Listener::plaintext(&name) });

        let socket = bind_tcp(listen)?;
        let address =
            socket.local_addr().map_err(|cause| BindError::Other { address: listen, cause })?;
        let advertised_address = match advertise {
            Advertise::BoundAddress => {
                Some(Address { host: address.ip().to_string(), port: address.port() })
            }
            Advertise::Explicit(address) => Some(address),
            Advertise::FromSpec => None,
        };
        let authenticates = listener.authenticates();
        let advertised = AdvertisedListener { name, address: advertised_address, authenticates };
        Ok(BoundListener { listener, address, advertised, socket })
    }
}
