//! `millrace broker`

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use millrace_broker::{Broker, Options};
use millrace_cluster::BrokerId;
use millrace_rpc::Role;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::tls::TlsFlags;
use crate::values::{self, HostPort};

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The broker's number, from 0; or a StatefulSet pod's name, which ends in it
    #[arg(long, value_name = "N", value_parser = values::broker_id)]
    id: BrokerId,
    /// Where a coordinator listens; every address of the name is tried. May be repeated
    #[arg(long, required = true, value_name = "HOST:PORT", value_parser = values::host_port)]
    coordinator: Vec<HostPort>,
    /// Where to listen for Kafka clients
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    listen: SocketAddr,
    /// Where to listen for the coordinator and the other brokers, which dial exactly this address
    #[arg(long, value_name = "ADDR", value_parser = values::dialled_listen_address)]
    peer_listen: SocketAddr,
    /// Where to keep the records; created if missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where clients are told to connect [default: --listen]
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_port)]
    advertise: Option<HostPort>,
    /// The broker's rack or zone; a partition's replicas go to different ones
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    rack: Option<String>,
    /// Where to serve /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
    #[command(flatten)]
    tls: TlsFlags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    Ok(Broker::open(arguments.into_options()?)?.run(stop).await?)
}

impl Arguments {
    fn into_options(self) -> Result<Options, Failure> {
        if self.listen.ip().is_unspecified() && self.advertise.is_none() {
            return Err(Failure::Usage(format!(
                "clients cannot be told to connect to {}: pass --advertise HOST:PORT",
                self.listen
            )));
        }
        let exposed = if values::is_loopback(self.peer_listen.ip()) {
            (!self.coordinator.iter().all(HostPort::is_loopback)).then_some("--coordinator")
        } else {
            Some("--peer-listen")
        };
        Ok(Options {
            id: self.id,
            coordinators: self.coordinator.iter().map(HostPort::joined).collect(),
            listen: self.listen,
            peer_listen: self.peer_listen,
            advertise: self.advertise.map(|HostPort { host, port }| (host, port)),
            data_dir: self.data_dir,
            rack: self.rack,
            metrics_listen: self.metrics_listen,
            security: self.tls.security(Role::Broker, exposed)?,
        })
    }
}
