//! `millrace operator`

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use millrace_operator::Options;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::process::LogFormat;
use crate::values;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The image for StreamClusters that do not set one
    #[arg(long, default_value = "millrace:dev")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    image: String,
    /// The pull policy of every cluster's pods [default: Kubernetes' own]
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: Option<String>,
    /// Watch only this namespace. May be repeated [default: all]
    #[arg(long, value_name = "NS", value_parser = NonEmptyStringValueParser::new())]
    namespace: Vec<String>,
    /// The namespace that may scrape the metrics of every cluster
    #[arg(long, value_name = "NS", value_parser = NonEmptyStringValueParser::new())]
    prometheus_namespace: Option<String>,
    /// How long to keep a deleted resource's data, so that a renamed resource can adopt the data
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = grace_period)]
    deletion_grace_period: Duration,
    /// Only check that the resources can be listed and that an operator is active
    #[arg(long)]
    self_test: bool,
    /// Where to serve /metrics, /readyz and /livez over HTTP
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    metrics_listen: Option<SocketAddr>,
}

/// The period is at least a second, because the API server needs a moment to report that a
/// CustomResourceDefinition is being deleted.
fn grace_period(text: &str) -> Result<Duration, String> {
    match values::duration(text)? {
        period if period < Duration::from_secs(1) => Err("expected at least 1s".to_owned()),
        period => Ok(period),
    }
}

pub(crate) async fn run(
    arguments: Arguments,
    log_format: LogFormat,
    stop: CancellationToken,
) -> Result<(), Failure> {
    let options = Options {
        image: arguments.image,
        image_pull_policy: arguments.image_pull_policy,
        namespaces: arguments.namespace,
        json_logs: log_format == LogFormat::Json,
        prometheus_namespace: arguments.prometheus_namespace,
        deletion_grace_period: arguments.deletion_grace_period,
        metrics_listen: arguments.metrics_listen,
    };
    if !arguments.self_test {
        return Ok(millrace_operator::run(options, stop).await?);
    }
    let holder = millrace_operator::self_test(options).await?;
    tracing::info!(holder, "an operator is active");
    Ok(())
}
