//! Reports what is wrong with a cluster's disks, its data and its writes.

use millrace_crds::LossStatus;
use millrace_metadata::DiskCondition;
use millrace_rpc::proto::{DescribeResponse, describe_response};

use super::losses;
use super::volumes::RESIZING;
use crate::condition::{Condition, State};

/// Combines the faults with the condition of the pods and volumes. No fault blocks a rolling
/// restart.
pub(super) fn explain(
    otherwise: Condition,
    described: &DescribeResponse,
    losses: &[LossStatus],
) -> Condition {
    let is_broken = |broker: &&describe_response::Broker| {
        matches!(broker.disk(), DiskCondition::Full | DiskCondition::Failing)
    };
    let broken =
        Vec::from_iter(described.brokers.iter().filter(is_broken).filter_map(disk_warning));
    let rejected = rejected_writes(described);
    // A broker on such a disk does not become ready, so the disk is also the cause of most waits.
    let may_be_cause = otherwise.state != State::Stalled && otherwise.reason != RESIZING;
    if !broken.is_empty() && may_be_cause {
        let causes = Vec::from_iter(broken.into_iter().chain(rejected)).join("; ");
        let message = format!("A disk needs attention: {causes}. {}", otherwise.message);
        return Condition::stalled("DiskUnhealthy", message);
    }
    if let Some(cause) = expired_certificate(described) {
        return certificate_stall(&cause).combine_with(otherwise);
    }
    if otherwise.state != State::Ready {
        return otherwise;
    }
    let rejecting =
        rejected.map(|cause| Condition::waiting("WritesRejected", format!("For now, {cause}.")));
    losses::condition(losses).or(rejecting).unwrap_or(otherwise)
}

/// Names the first listener on which a broker presents an expired certificate.
pub(super) fn expired_certificate(described: &DescribeResponse) -> Option<String> {
    let listener = described.brokers.iter().flat_map(|broker| &broker.expired_listeners).min()?;
    Some(format!("the certificate of the listener {listener:?} has expired"))
}

pub(crate) fn certificate_stall(cause: &str) -> Condition {
    let message = format!("Clients cannot connect, because {cause}. Renew it in its Secret.");
    Condition::stalled("CertificateExpired", message)
}

/// The warnings contain no figures, which would change with each check and rewrite the status each
/// time.
pub(super) fn warnings(described: &DescribeResponse) -> impl Iterator<Item = String> {
    let disks = described.brokers.iter().filter_map(disk_warning);
    let corruption = described.brokers.iter().filter_map(corruption_warning);
    rejected_writes(described)
        .into_iter()
        .chain(expired_certificate(described))
        .chain(disks)
        .chain(corruption)
}

fn rejected_writes(described: &DescribeResponse) -> Option<String> {
    let text =
        "some partitions reject writes with acks=all until more of their replicas are in sync";
    (described.under_min_isr_partitions > 0).then(|| text.to_owned())
}

fn disk_warning(described: &describe_response::Broker) -> Option<String> {
    let id = described.broker.as_ref()?.id;
    let (state, remedy) = match described.disk() {
        DiskCondition::Healthy => return None,
        DiskCondition::Full => (
            "is full",
            "raise spec.storage.size, or else lower the retention of the largest topics",
        ),
        DiskCondition::Failing => (
            "returns I/O errors",
            "check the volume and its node, and replace the volume only once all of its partitions \
             have leaders on other brokers",
        ),
        DiskCondition::Slow => {
            ("hangs, or is far slower than the others", "check the volume's limits and its node")
        }
    };
    Some(format!("the disk of broker {id} {state}: {remedy}"))
}

fn corruption_warning(described: &describe_response::Broker) -> Option<String> {
    let id = described.broker.as_ref().filter(|_| described.corrupt_ranges > 0)?.id;
    Some(format!(
        "broker {id} has corrupt records, which it repairs from other replicas: bring back any \
         broker that is down, and keep every volume until then"
    ))
}
