//! `millrace cluster confirm`, and the part of the status that shows object storage.

use std::time::Duration;

use indicatif::BinaryBytes;
use jiff::Timestamp;
use millrace_metadata::object_storage::ObjectStorageStatus;
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use crate::admin::AdminClient;
use crate::failure::Failure;
use crate::terminal::{duration, escape};

/// The text names this many of the topics that are not backed up. JSON names all that are reported.
const MAX_NAMED_TOPICS: usize = 10;

pub(super) async fn confirm(value: &str, admin: &AdminClient) -> Result<(), Failure> {
    if admin.describe().await?.object_storage.is_none() {
        let message = "nothing was confirmed: the cluster has no object storage";
        return Err(Failure::Other(message.to_owned()));
    }
    admin.confirm(value.trim().to_owned()).await
}

pub(super) fn lines(description: &DescribeResponse) -> Vec<String> {
    let Some(status) = &description.object_storage else { return Vec::new() };
    let mut lines = vec![format!("Bucket:      {}, {}", escape(&status.url), usage(status))];
    if status.generation > 0 && !status.is_read_only {
        lines.push(match status.backup_age_ms.map(Duration::from_millis) {
            Some(age) => format!("Backup:      the last complete one is {} old", duration(age)),
            None => "Backup:      none is complete yet".to_owned(),
        });
    }
    if status.topics_not_backed_up_count > 0 {
        lines.push(format!("Backup:      lacks {}", topics_not_backed_up(status)));
    }
    if let Some(time) = status.restored_backup_time_ms.and_then(time) {
        lines.push(format!("Restore:     from the backup of {time}"));
    }
    if let count @ 1.. = status.restoring_partitions {
        lines.push(format!("Restore:     {count} partitions are still loading"));
    }
    for problem in &status.problems {
        let reason = problem.reason().camel_case_name();
        lines.push(format!("Problem:     {reason}: {}", escape(&problem.message)));
        if !problem.confirmation.is_empty() {
            let value = escape(&problem.confirmation);
            let coordinator = &description.coordinator_address;
            lines.push(format!(
                "             To confirm: millrace cluster confirm {value} --coordinator {coordinator}"
            ));
        }
    }
    lines
}

pub(super) fn to_json(description: &DescribeResponse) -> Value {
    let Some(status) = &description.object_storage else { return Value::Null };
    let problems = status.problems.iter().map(|problem| {
        json!({
            "reason": problem.reason().camel_case_name(),
            "message": problem.message,
            "confirmation": Some(&problem.confirmation).filter(|value| !value.is_empty()),
        })
    });
    json!({
        "url": status.url,
        "generation": status.generation,
        "readOnly": status.is_read_only,
        "lastBackupTime": status.last_backup_time_ms.and_then(time),
        "backupAgeMs": status.backup_age_ms,
        "topicsNotBackedUp": status.topics_not_backed_up,
        "topicsNotBackedUpCount": status.topics_not_backed_up_count,
        "historyBytes": status.history_bytes,
        "backupBytes": status.backup_bytes,
        "restoredBackupTime": status.restored_backup_time_ms.and_then(time),
        "restoringPartitions": status.restoring_partitions,
        "problems": Value::from_iter(problems),
    })
}

fn usage(status: &ObjectStorageStatus) -> String {
    if status.generation == 0 {
        return "not in use yet".to_owned();
    }
    if status.is_read_only {
        return "read-only".to_owned();
    }
    let (history, backup) = (BinaryBytes(status.history_bytes), BinaryBytes(status.backup_bytes));
    format!("{history} of history, {backup} of backup objects")
}

fn topics_not_backed_up(status: &ObjectStorageStatus) -> String {
    let named = status.topics_not_backed_up.iter().take(MAX_NAMED_TOPICS);
    let names = Vec::from_iter(named.map(|name| escape(name)));
    match (status.topics_not_backed_up_count as usize).saturating_sub(names.len()) {
        0 => names.join(", "),
        unnamed => format!("{} and {unnamed} more", names.join(", ")),
    }
}

fn time(time_ms: i64) -> Option<String> {
    Timestamp::from_millisecond(time_ms).ok().map(|time| format!("{time:.3}"))
}
