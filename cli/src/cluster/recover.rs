//! `millrace cluster recover`

use std::io::{self, Write};
use std::time::Duration;

use clap::ArgGroup;
use millrace_ids::VolumeId;
use millrace_rpc::proto::{DataLoss, DescribeResponse, RecoverRequest};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::status;
use crate::failure::Failure;
use crate::link::Link;
use crate::terminal;

/// Longer than an election waits for a broker that is live and does not answer.
const PATIENCE: Duration = Duration::from_secs(150);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(group = ArgGroup::new("word").required(true).multiple(true))]
pub(super) struct Arguments {
    /// A volume that will never return. It is refused for good. May be repeated
    #[arg(long, value_name = "ID", group = "word", allow_hyphen_values = true)]
    lost_volume: Vec<VolumeId>,
    /// A partition that is to elect the best log that answers, even an empty one. May be repeated
    #[arg(long, value_name = "TOPIC:PARTITION:EPOCH", group = "word", value_parser = data_loss)]
    accept_data_loss: Vec<DataLoss>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub(super) async fn run(
    arguments: Arguments,
    link: &Link,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let (request, consequences) = plan(&arguments, &link.describe().await?)?;
    consequences.iter().for_each(|line| _ = writeln!(io::stderr(), "{line}"));
    if !arguments.yes {
        confirm(stop).await?;
    }
    let recover = async {
        link.recover(&request).await?;
        await_effect(link, &request).await
    };
    let done = stop.run_until_cancelled(timeout(PATIENCE, recover)).await;
    // A loss that has not happened by now must not happen later, with nobody watching.
    link.recover(&RecoverRequest::default()).await?;
    done.and_then(Result::ok).unwrap_or_else(|| {
        let advice = "the wait has not ended yet: see `millrace cluster status`";
        Err(Failure::Unfinished(advice.to_owned()))
    })
}

/// The request, and a sentence on each thing that it gives up.
fn plan(
    arguments: &Arguments,
    described: &DescribeResponse,
) -> Result<(RecoverRequest, Vec<String>), Failure> {
    let unknown = |what| Failure::NothingGivenUp(format!("{what}; see `millrace cluster status`"));
    let (mut request, mut consequences) = (RecoverRequest::default(), Vec::new());
    for &volume in &arguments.lost_volume {
        let registered = status::brokers(described).map(|(broker, volume, _)| (broker.id, volume));
        let (broker, _) = (status::awaited_volumes(described).chain(registered))
            .find(|&(_, known)| known == volume)
            .ok_or_else(|| unknown(format!("no broker has the volume {volume}")))?;
        request.lost_volumes.push(volume.into());
        consequences.push(format!("Broker {broker} can never use the volume {volume} again."));
    }
    for named in &arguments.accept_data_loss {
        let DataLoss { topic, partition, leader_epoch, .. } = named;
        let label = format!("{partition} of {topic:?}");
        let awaited = (described.awaited_losses.iter())
            .find(|it| DataLoss { topic_id: None, ..DataLoss::clone(it) } == *named)
            .ok_or_else(|| {
                unknown(format!("partition {label} waits for no loss in epoch {leader_epoch}"))
            })?;
        request.accepted_losses.push(awaited.clone());
        consequences.push(format!("Partition {label} may lose committed records, even all."));
    }
    Ok((request, consequences))
}

async fn confirm(stop: &CancellationToken) -> Result<(), Failure> {
    let refused = || Failure::NothingGivenUp("it was not confirmed".to_owned());
    terminal::confirm(stop).await?.then_some(()).ok_or_else(refused)
}

/// Until each partition has its leader. A coordinator that restarts meanwhile is told again.
async fn await_effect(link: &Link, request: &RecoverRequest) -> Result<(), Failure> {
    loop {
        sleep(POLL_INTERVAL).await;
        let described = match link.describe().await {
            // A coordinator answers nothing while it stores what it has adopted.
            Err(Failure::Unanswered(_)) => continue,
            described => described?,
        };
        let is_forgotten = (described.awaited_losses.iter())
            .any(|loss| request.accepted_losses.contains(loss))
            || (described.awaited_volumes.iter().filter_map(|it| it.volume))
                .any(|volume| request.lost_volumes.contains(&volume));
        if is_forgotten {
            link.recover(request).await?;
        } else if described.pending_losses == 0 {
            return Ok(());
        }
    }
}

fn data_loss(text: &str) -> Result<DataLoss, String> {
    let parse = || {
        let [topic, partition, epoch] = text.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (partition, leader_epoch) = (partition.parse().ok()?, epoch.parse().ok()?);
        Some(DataLoss { topic: topic.to_owned(), topic_id: None, partition, leader_epoch })
    };
    parse()
        .ok_or_else(|| "expected a topic, a partition and a leader epoch, as in orders:3:7".into())
}
