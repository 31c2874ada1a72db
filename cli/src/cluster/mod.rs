//! `millrace cluster`: asks a coordinator what the operator would, or else a broker.

mod losses;
mod mirror;
mod password;
mod recover;
mod status;
mod upgrade;

use std::time::Duration;

use millrace_rpc::{ActiveCoordinatorClient, PeerRole};
use tokio_util::sync::CancellationToken;

use crate::client;
use crate::failure::Failure;
use crate::link::Link;
use crate::terminal::Format;
use crate::tls::TlsFlags;
use crate::values::{self, HostPort};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace cluster status -b events-bootstrap:9092
  millrace cluster status --coordinator 127.0.0.1:9100
  millrace cluster finalize --coordinator 127.0.0.1:9100
  millrace cluster acknowledge-loss loss-5f3a9c1e-1 --coordinator 127.0.0.1:9100")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show the brokers and the partitions' health
    ///
    /// With --coordinator, also versions, disks, clocks and losses, what the cluster waits for, and
    /// what would end the wait.
    #[command(mut_arg("coordinator", |it| it.required(false).conflicts_with("properties")))]
    Status {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        flags: client::Flags,
    },
    /// Give up volumes or records that the cluster waits for, and then show the status
    Recover {
        #[command(flatten)]
        arguments: recover::Arguments,
        #[command(flatten)]
        target: Target,
        /// How to print the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Finalize an upgrade now, which rules out a rollback, and then show the status
    Finalize {
        #[command(flatten)]
        target: Target,
        /// How to print the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Remove losses of records from the status, and then show it
    AcknowledgeLoss {
        /// The id of a loss, from `millrace cluster status`
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        #[command(flatten)]
        target: Target,
        /// How to print the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Apply StreamMirror manifests to a cluster of plain processes, or remove a mirror
    Mirror {
        #[command(flatten)]
        arguments: mirror::Arguments,
        #[command(flatten)]
        target: Target,
    },
    /// Make a SCRAM user, or change its password, which is read from standard input
    SetPassword {
        #[arg(value_name = "USER", value_parser = values::user_name)]
        user: String,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Debug, clap::Args)]
struct Target {
    /// Where the coordinator listens. May be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_port, required = true)]
    coordinator: Vec<HostPort>,
    #[command(flatten)]
    tls: TlsFlags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let (link, format) = match arguments.command {
        Command::Status { target, flags } if target.coordinator.is_empty() => {
            return client::health::status(&flags).await;
        }
        Command::Status { target, flags } => (target.link()?, flags.output),
        Command::Recover { arguments, target, output } => {
            let link = target.link()?;
            recover::run(arguments, &link, &stop).await?;
            (link, output)
        }
        Command::Finalize { target, output } => {
            let link = target.link()?;
            upgrade::finalize(&link).await?;
            (link, output)
        }
        Command::AcknowledgeLoss { ids, target, output } => {
            let link = target.link()?;
            losses::acknowledge(ids, &link).await?;
            (link, output)
        }
        Command::Mirror { arguments, target } => {
            return mirror::run(arguments, &target.link()?).await;
        }
        Command::SetPassword { user, target } => return password::set(user, &target.link()?).await,
    };
    status::print(&link.describe().await?, format)
}

impl Target {
    fn link(&self) -> Result<Link, Failure> {
        let exposed =
            (!self.coordinator.iter().all(HostPort::is_loopback)).then_some("--coordinator");
        let seeds = self.coordinator.iter().map(HostPort::joined).collect();
        let coordinators = ActiveCoordinatorClient::over_tcp(
            seeds,
            self.tls.security(PeerRole::Operator, exposed)?,
        );
        Ok(Link { coordinators, timeout: TIMEOUT, patience: Duration::ZERO })
    }
}
