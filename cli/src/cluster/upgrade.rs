//! `millrace cluster finalize`, and the part of the status that shows versions.

use std::collections::BTreeSet;

use millrace_operator::Versions;
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use crate::admin::AdminClient;
use crate::failure::Failure;
use crate::terminal::{duration, escape};

pub(super) async fn finalize(admin: &AdminClient) -> Result<(), Failure> {
    if admin.describe().await?.versions.is_none() {
        return Err(Failure::Other(
            "the upgrade cannot be finalized: the active coordinator runs release 0.1, which \
             supports only format level 1"
                .to_owned(),
        ));
    }
    admin.finalize().await
}

pub(super) fn lines(description: &DescribeResponse) -> Vec<String> {
    let versions = Versions::of(description);
    let coordinators = join_releases(&versions.coordinators);
    let brokers = join_releases(&versions.brokers);
    let mut lines = vec![format!("Versions:    coordinators {coordinators}; brokers {brokers}")];
    let Some(level) = versions.format_level else { return lines };
    if !versions.is_rollback_possible {
        lines.push(format!("Format:      level {level}; no rollback to a lower level is possible"));
        return lines;
    }
    lines.push(format!("Format:      level {level}; a rollback is possible"));
    lines.push(match (&versions.finalize_blocker, versions.finalize_in) {
        (Some(blocker), _) => format!("Finalize:    waits, because {}", escape(blocker)),
        (None, Some(delay)) => format!("Finalize:    in {}", duration(delay)),
        (None, None) => "Finalize:    waits for `millrace cluster finalize`".to_owned(),
    });
    for key in &versions.waiting_settings {
        lines.push(format!("Setting:     {} waits until the upgrade is finalized", escape(key)));
    }
    lines
}

pub(super) fn to_json(description: &DescribeResponse) -> Value {
    let versions = Versions::of(description);
    json!({
        "coordinators": versions.coordinators,
        "brokers": versions.brokers,
        "formatLevel": versions.format_level.map(|level| level.0),
        "maxFormatLevel": versions.max_format_level.0,
        "rollbackPossible": versions.is_rollback_possible,
        "finalizeInMs": versions.finalize_in.map(|delay| delay.as_millis() as u64),
        "finalizeBlocker": versions.finalize_blocker,
        "waitingSettings": versions.waiting_settings,
    })
}

fn join_releases(releases: &BTreeSet<String>) -> String {
    if releases.is_empty() {
        return "not known".to_owned();
    }
    Vec::from_iter(releases.iter().map(|release| escape(release))).join(" and ")
}
