//! `millrace cluster recover`, which sends administrator overrides to the coordinator.

use std::io::{self, Write};
use std::time::Duration;

use clap::ArgGroup;
use millrace_ids::VolumeId;
use millrace_rpc::proto::{DataLoss, DescribeResponse, RecoverRequest};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::status;
use crate::admin::AdminClient;
use crate::failure::Failure;
use crate::terminal;

/// This is longer than an election waits for a live broker that does not respond.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(150);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(group = ArgGroup::new("override").required(true).multiple(true))]
pub(super) struct Arguments {
    /// Declare a volume permanently lost. The cluster never accepts it again. May be repeated
    #[arg(long, value_name = "ID", group = "override", allow_hyphen_values = true)]
    lost_volume: Vec<VolumeId>,
    /// Allow an unclean leader election of the most complete replica that responds, even an empty
    /// one. May be repeated
    #[arg(long, value_name = "TOPIC:PARTITION:EPOCH", group = "override", value_parser = data_loss)]
    accept_data_loss: Vec<DataLoss>,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

pub(super) async fn run(
    arguments: Arguments,
    admin: &AdminClient,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let (request, consequences) = plan(&arguments, &admin.describe().await?)?;
    consequences.iter().for_each(|line| _ = writeln!(io::stderr(), "{line}"));
    if !arguments.yes && !terminal::confirm(stop).await? {
        return Err(Failure::NothingGivenUp("the override was not confirmed".to_owned()));
    }
    let recover = async {
        admin.recover(&request).await?;
        await_elections(admin, &request).await
    };
    let outcome = stop.run_until_cancelled(timeout(ELECTION_TIMEOUT, recover)).await;
    // Withdraw the overrides, so that an unclean election cannot happen later while nobody is
    // watching.
    admin.recover(&RecoverRequest::default()).await?;
    match outcome {
        Some(Ok(result)) => result,
        Some(Err(_)) | None => {
            let message = "the wait has not ended yet: see `millrace cluster status`";
            Err(Failure::Other(message.to_owned()))
        }
    }
}

/// Returns the request, and a sentence about each volume or partition that it gives up.
fn plan(
    arguments: &Arguments,
    description: &DescribeResponse,
) -> Result<(RecoverRequest, Vec<String>), Failure> {
    let unknown = |what| Failure::NothingGivenUp(format!("{what}; see `millrace cluster status`"));
    let mut request = RecoverRequest::default();
    let mut consequences = Vec::new();
    for &volume in &arguments.lost_volume {
        let registered =
            status::brokers(description).map(|(broker, volume, _)| (broker.id, volume));
        let (broker, _) = (status::awaited_volumes(description).chain(registered))
            .find(|&(_, known)| known == volume)
            .ok_or_else(|| unknown(format!("no broker has the volume {volume}")))?;
        request.lost_volumes.push(volume.into());
        consequences.push(format!("Broker {broker} can never use the volume {volume} again."));
    }
    for requested in &arguments.accept_data_loss {
        let DataLoss { topic, partition, leader_epoch, .. } = requested;
        let label = format!("{partition} of {topic:?}");
        let awaited = (description.awaited_losses.iter())
            .find(|loss| DataLoss { topic_id: None, ..DataLoss::clone(loss) } == *requested)
            .ok_or_else(|| {
                unknown(format!("partition {label} waits for no loss in epoch {leader_epoch}"))
            })?;
        request.accepted_losses.push(awaited.clone());
        consequences.push(format!("Partition {label} may lose committed records, even all."));
    }
    if !request.accepted_losses.is_empty() && status::has_backup(description) {
        consequences.push(status::BACKUP_LIMITS_LOSS.to_owned());
    }
    Ok((request, consequences))
}

/// Waits until each partition has a leader. If the coordinator restarts meanwhile, the request is
/// sent again.
async fn await_elections(admin: &AdminClient, request: &RecoverRequest) -> Result<(), Failure> {
    loop {
        sleep(POLL_INTERVAL).await;
        let description = match admin.describe().await {
            // A coordinator does not respond while it stores the state that it has adopted from the
            // brokers.
            Err(Failure::NoActiveCoordinator(_)) => continue,
            description => description?,
        };
        let needs_resend = (description.awaited_losses.iter())
            .any(|loss| request.accepted_losses.contains(loss))
            || (description.awaited_volumes.iter().filter_map(|awaited| awaited.volume))
                .any(|volume| request.lost_volumes.contains(&volume));
        if needs_resend {
            admin.recover(request).await?;
        } else if description.pending_losses == 0 {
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
