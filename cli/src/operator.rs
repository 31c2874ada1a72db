//! `millrace operator`

use std::net::SocketAddr;

use clap::builder::NonEmptyStringValueParser;
use millrace_operator::Options;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::values;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The image of a StreamCluster that names none
    #[arg(long, default_value = "millrace:dev")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    image: String,
    /// The pull policy of every cluster's pods [default: Kubernetes' own]
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: Option<String>,
    /// Where to serve /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
}

pub(crate) async fn run(arguments: Arguments, stop: CancellationToken) -> Result<(), Failure> {
    let Arguments { image, image_pull_policy, metrics_listen } = arguments;
    Ok(millrace_operator::run(Options { image, image_pull_policy, metrics_listen }, stop).await?)
}
