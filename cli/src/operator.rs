//! `millrace operator`

use std::net::SocketAddr;

use clap::builder::NonEmptyStringValueParser;
use millrace_operator::Options;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::process::LogFormat;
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
    /// Serve only this namespace. May be repeated [default: all]
    #[arg(long, value_name = "NS", value_parser = NonEmptyStringValueParser::new())]
    namespace: Vec<String>,
    /// Only check that the resources can be listed and that an operator is at work
    #[arg(long)]
    self_test: bool,
    /// Where to serve /metrics, /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
}

pub(crate) async fn run(
    arguments: Arguments,
    log_format: LogFormat,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let Arguments { image, image_pull_policy, namespace, self_test, metrics_listen } = arguments;
    let json_logs = log_format == LogFormat::Json;
    let options =
        Options { image, image_pull_policy, namespaces: namespace, json_logs, metrics_listen };
    if !self_test {
        return Ok(millrace_operator::run(options, stop).await?);
    }
    let holder = millrace_operator::self_test(options).await?;
    tracing::info!(holder, "an operator is at work");
    Ok(())
}
