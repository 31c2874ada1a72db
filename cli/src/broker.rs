//! `millrace broker`

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use millrace_broker::{Advertise, Broker, ListenerOptions, Options};
use millrace_ids::BrokerId;
use millrace_rpc::PeerRole;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::listener;
use crate::tls::TlsFlags;
use crate::values::{self, HostPort};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The broker id, from 0, or the name of a StatefulSet's pod, which ends in the id
    #[arg(long, value_name = "N", value_parser = values::broker_id)]
    id: BrokerId,
    /// A coordinator's address. The broker tries every IP that the name resolves to. May be repeated
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = values::host_port)]
    coordinator: Vec<HostPort>,
    /// The address of the listener "plain", which serves Kafka clients without TLS or authentication
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    #[arg(required_unless_present = "listener")]
    listen: Option<SocketAddr>,
    /// Another listener for Kafka clients. May be repeated
    ///
    /// name=NAME,listen=ADDR and then any of:
    ///   advertise=HOST:PORT  where clients are told to connect [default: listen]
    ///   tls=DIR              the directory with tls.crt and tls.key
    ///   auth=KIND            none, scram or mutual-tls [default: none]
    ///   client-ca=FILE       the CA whose certificates mutual-tls accepts
    /// The operator also uses advertise=declared and certificates=declared.
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = listener::parse, verbatim_doc_comment)]
    listener: Vec<ListenerOptions>,
    /// Where to listen for the coordinator and the other brokers, which connect to exactly this address
    #[arg(long, value_name = "ADDR", value_parser = values::advertised_listen_address)]
    peer_listen: SocketAddr,
    /// The directory for the records. It is created if it is missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where clients are told to connect [default: --listen]
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_port, requires = "listen")]
    advertise: Option<HostPort>,
    /// The broker's rack or zone. A partition's replicas are placed in different racks
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    rack: Option<String>,
    /// The limit that the memory budgets follow, in MiB [default: the container's limit, or the machine's memory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(64..))]
    memory_limit_mib: Option<u32>,
    /// Where to serve /metrics, /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
    /// The directory with each mirror's credentials, mirror-NAME.properties [default: --tls-dir]
    #[arg(long, value_name = "DIR")]
    mirror_dir: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsFlags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    Ok(Broker::open(arguments.into_options()?)?.run(stop).await?)
}

impl Arguments {
    fn into_options(self) -> Result<Options, Failure> {
        if let Some(listen) = self.listen
            && listen.ip().is_unspecified()
            && self.advertise.is_none()
        {
            return Err(Failure::Usage(format!(
                "clients cannot be told to connect to {listen}: pass --advertise HOST:PORT"
            )));
        }
        let advertise = self.advertise.map_or(Advertise::BoundAddress, listener::explicit_address);
        let plain = self.listen.map(|listen| ListenerOptions::plain(listen, advertise));
        let listeners: Vec<_> = plain.into_iter().chain(self.listener).collect();
        let mut names = BTreeSet::new();
        for ListenerOptions { name, .. } in &listeners {
            if !names.insert(name) {
                return Err(Failure::Usage(format!("two listeners have the name {name:?}")));
            }
        }
        let exposed = if !values::is_loopback(self.peer_listen.ip()) {
            Some("--peer-listen")
        } else if !self.coordinator.iter().all(HostPort::is_loopback) {
            Some("--coordinator")
        } else {
            None
        };
        Ok(Options {
            id: self.id,
            coordinators: self.coordinator.iter().map(HostPort::joined).collect(),
            listeners,
            peer_listen: self.peer_listen,
            data_dir: self.data_dir,
            rack: self.rack,
            memory_limit_bytes: self.memory_limit_mib.map(|limit_mib| u64::from(limit_mib) << 20),
            metrics_listen: self.metrics_listen,
            security: self.tls.security(PeerRole::Broker, exposed)?,
            bucket_credentials: self.tls.tls_dir.clone(),
            mirror_credentials: self.mirror_dir.or(self.tls.tls_dir),
        })
    }
}
