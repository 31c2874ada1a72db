//! `millrace cluster`, which sends the coordinator the requests that the operator would send.
//! `status` can also ask the brokers.

mod losses;
mod mirror;
mod object_storage;
mod password;
mod recover;
mod status;
mod upgrade;

use std::time::Duration;

use millrace_rpc::{ActiveCoordinatorClient, PeerRole};
use tokio_util::sync::CancellationToken;

use crate::admin::AdminClient;
use crate::client;
use crate::failure::Failure;
use crate::terminal::Format;
use crate::tls::TlsFlags;
use crate::values::{self, HostPort};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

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
    /// With --coordinator, also show versions, disks, clock skew, losses and backups, what the
    /// cluster is waiting for, and which administrator override would end the wait.
    #[command(mut_arg("coordinator", |flag| flag.required(false).conflicts_with("properties")))]
    Status {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        flags: client::Flags,
    },
    /// Declare volumes lost or accept the loss of records, and then show the status
    Recover {
        #[command(flatten)]
        arguments: recover::Arguments,
        #[command(flatten)]
        target: Target,
        /// The output format of the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Finalize an upgrade now, which rules out a rollback, and then show the status
    Finalize {
        #[command(flatten)]
        target: Target,
        /// The output format of the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Acknowledge losses of records, which removes them from the status, and then show the status
    AcknowledgeLoss {
        /// The id of a loss, from `millrace cluster status`
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
        #[command(flatten)]
        target: Target,
        /// The output format of the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Confirm a takeover of the bucket, or a loss of its data, and then show the status
    Confirm {
        /// The value that `millrace cluster status` shows with the problem
        #[arg(value_name = "VALUE")]
        value: String,
        #[command(flatten)]
        target: Target,
        /// The output format of the status
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Apply StreamMirror manifests to a cluster that runs without Kubernetes, or remove a mirror
    Mirror {
        #[command(flatten)]
        arguments: mirror::Arguments,
        #[command(flatten)]
        target: Target,
    },
    /// Create a SCRAM user or change its password. The password is read from standard input
    SetPassword {
        #[arg(value_name = "USER", value_parser = values::user_name)]
        user: String,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Debug, clap::Args)]
struct Target {
    /// The address of a coordinator. May be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = values::host_port, required = true)]
    coordinator: Vec<HostPort>,
    #[command(flatten)]
    tls: TlsFlags,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let (admin, format) = match arguments.command {
        Command::Status { target, flags } if target.coordinator.is_empty() => {
            return client::health::status(&flags).await;
        }
        Command::Status { target, flags } => (target.admin_client()?, flags.output),
        Command::Recover { arguments, target, output } => {
            let admin = target.admin_client()?;
            recover::run(arguments, &admin, &stop).await?;
            (admin, output)
        }
        Command::Finalize { target, output } => {
            let admin = target.admin_client()?;
            upgrade::finalize(&admin).await?;
            (admin, output)
        }
        Command::AcknowledgeLoss { ids, target, output } => {
            let admin = target.admin_client()?;
            losses::acknowledge(ids, &admin).await?;
            (admin, output)
        }
        Command::Confirm { value, target, output } => {
            let admin = target.admin_client()?;
            object_storage::confirm(&value, &admin).await?;
            (admin, output)
        }
        Command::Mirror { arguments, target } => {
            return mirror::run(arguments, &target.admin_client()?).await;
        }
        Command::SetPassword { user, target } => {
            return password::set(user, &target.admin_client()?).await;
        }
    };
    status::print(&admin.describe().await?, format)
}

impl Target {
    fn admin_client(&self) -> Result<AdminClient, Failure> {
        let exposed =
            (!self.coordinator.iter().all(HostPort::is_loopback)).then_some("--coordinator");
        let seeds = self.coordinator.iter().map(HostPort::joined).collect();
        let coordinators = ActiveCoordinatorClient::over_tcp(
            seeds,
            self.tls.security(PeerRole::Operator, exposed)?,
        );
        Ok(AdminClient {
            coordinators,
            request_timeout: REQUEST_TIMEOUT,
            retry_timeout: Duration::ZERO,
        })
    }
}
