//! Why a command ended badly.

use std::io;
use std::path::PathBuf;

use millrace_ids::BrokerId;
use millrace_metadata::settings::SettingError;
use millrace_rpc::PeerRole;

/// Each prints as one whole line.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Flags that are wrong together. Clap has dealt with those that are wrong alone.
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
        "the data in {path:?} is of {had} brokers, not {asked}: \
         pass --brokers {had}, or another --data-dir"
    )]
    FewerBrokers { path: PathBuf, had: u32, asked: u32 },
    #[error("the coordinator refused a request: {0}")]
    Refused(String),
    #[error("no active coordinator answers: {0}")]
    Unanswered(String),
    #[error("nothing was given up: {0}")]
    NothingGivenUp(String),
    #[error("{0}")]
    Unfinished(String),
    /// Whoever read standard output has had enough, which is no failure.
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
    OneBroker(BrokerId, millrace_broker::Error),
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
