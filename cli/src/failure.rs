//! The errors with which a command can fail.

use std::io;
use std::path::PathBuf;

use millrace_ids::BrokerId;
use millrace_metadata::settings::SettingError;
use millrace_rpc::PeerRole;

/// Each error prints as one line.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// An invalid combination of flags or input, which exits with status 2. Clap has already
    /// rejected the flags that are invalid on their own.
    #[error("{0}")]
    Usage(String),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("--set: {0}")]
    Setting(#[from] SettingError),
    #[error("--tls-dir: {0}")]
    Security(#[from] millrace_rpc::SecurityError),
    #[error("--tls-dir: tls.crt is for another role: it lacks the DNS name {}", .0.dns_name())]
    WrongRole(PeerRole),
    #[error(transparent)]
    Manifest(#[from] millrace_crds::manifest::Diagnostic),
    #[error(
        "the data in {path:?} belongs to {stored} brokers, not {requested}: \
         pass --brokers {stored}, or another --data-dir"
    )]
    FewerBrokers { path: PathBuf, stored: u32, requested: u32 },
    #[error("the coordinator rejected a request: {0}")]
    Rejected(String),
    #[error("no active coordinator responds: {0}")]
    NoActiveCoordinator(String),
    #[error("nothing was given up: {0}")]
    NothingGivenUp(String),
    #[error("{0}")]
    Other(String),
    /// The reader of standard output has closed it, as `head` does. The command exits with success.
    #[error("standard output is closed")]
    ClosedPipe,
    #[error(transparent)]
    Client(#[from] millrace_kafka_client::Error),
    #[error(transparent)]
    Properties(#[from] millrace_kafka_client::ConfigError),
    #[error(transparent)]
    Journal(#[from] millrace_journal::Error),
    #[error(transparent)]
    Store(#[from] millrace_coordinator::StoreError),
    #[error(transparent)]
    Bind(#[from] millrace_rpc::BindError),
    #[error(transparent)]
    Broker(#[from] millrace_broker::Error),
    #[error("broker {0}: {1}")]
    DevBroker(BrokerId, millrace_broker::Error),
    #[error(transparent)]
    Coordinator(#[from] millrace_coordinator::Error),
    #[error(transparent)]
    Operator(#[from] millrace_operator::Error),
}

impl Failure {
    pub(crate) fn output(cause: io::Error) -> Failure {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
            _ => Failure::System { action: "write to standard output", cause },
        }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Failure {
        move |cause| Failure::System { action, cause }
    }
}
