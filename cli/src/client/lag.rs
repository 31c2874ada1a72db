//! The report of a consumer group's lag on each partition, for `millrace group`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_ids::Offset;
use millrace_kafka_client::groups::{Group, Member, PartitionLag};
use millrace_kafka_client::{Client, Error, TopicPartition};
use millrace_lag::LagVerdict;
use serde_json::{Value, json};

use crate::terminal::{self, cell, escape, table};

/// Tracks how long each committed offset has been unchanged, for brokers that do not report that.
#[derive(Default)]
pub(super) struct OffsetHistory(BTreeMap<TopicPartition, ObservedOffset>);

struct ObservedOffset {
    offset: Offset,
    first_seen: Instant,
    /// Whether an earlier observation had another offset, so that `first_seen` is when it changed.
    has_changed: bool,
}

impl OffsetHistory {
    /// Records an offset, and returns how long it has been unchanged. That time is unknown until the
    /// offset has been seen to change, or has been unchanged for the whole lag threshold.
    fn observe(&mut self, partition: &TopicPartition, offset: Offset) -> Option<Duration> {
        let current =
            |has_changed| ObservedOffset { offset, first_seen: Instant::now(), has_changed };
        let observed = self.0.entry(partition.clone()).or_insert_with(|| current(false));
        if observed.offset != offset {
            *observed = current(true);
        }
        let unchanged_for = observed.first_seen.elapsed();
        let is_known = observed.has_changed || unchanged_for >= millrace_lag::LAG_THRESHOLD;
        is_known.then_some(unchanged_for)
    }
}

pub(super) struct Report {
    id: String,
    group: Group,
    rows: BTreeMap<TopicPartition, Row>,
}

#[derive(Default)]
struct Row {
    committed_offset: Option<i64>,
    high_watermark: Option<i64>,
    lag_records: Option<i64>,
    /// The age of the oldest record that the group has not consumed.
    age: Option<Duration>,
    /// The distance from the log start offset to the committed offset.
    lead: Option<i64>,
    verdict: Option<LagVerdict>,
    error: Option<String>,
    member: Option<Member>,
}

impl Report {
    pub(super) const SUMMARY_HEADER: [&str; 6] =
        ["GROUP", "STATE", "MEMBERS", "LAG", "BEHIND", "VERDICT"];

    pub(super) async fn fetch(
        client: &Client,
        id: &str,
        history: &mut OffsetHistory,
    ) -> Result<Report, Error> {
        let group = client.describe_group(id).await?;
        let mut rows = BTreeMap::new();
        for (partition, lag) in client.lag(id, &group).await? {
            let unchanged_for = history.observe(&partition, lag.committed_offset);
            rows.insert(partition, Row::new(lag, unchanged_for));
        }
        for member in &group.members {
            for partition in &member.partitions {
                rows.entry(partition.clone()).or_default().member =
                    Some(Member { partitions: Vec::new(), ..member.clone() });
            }
        }
        Ok(Report { id: id.to_owned(), group, rows })
    }

    /// The worst verdict among the partitions. A group is not `ok` while a partition with a committed
    /// offset has no verdict.
    fn verdict(&self) -> &'static str {
        let verdicts = || {
            self.rows.values().filter(|row| row.committed_offset.is_some()).map(|row| row.verdict)
        };
        match verdicts().flatten().max().unwrap_or(LagVerdict::Ok) {
            LagVerdict::Ok if verdicts().any(|verdict| verdict.is_none()) => "unknown",
            worst => worst.name(),
        }
    }

    fn total_lag_records(&self) -> i64 {
        self.rows.values().filter_map(|row| row.lag_records).sum()
    }

    fn max_age(&self) -> Option<Duration> {
        self.rows.values().filter_map(|row| row.age).max()
    }

    pub(super) fn summary_row(&self) -> [String; 6] {
        [
            self.id.clone(),
            self.group.state.clone(),
            self.group.members.len().to_string(),
            self.total_lag_records().to_string(),
            cell(self.max_age().map(terminal::duration)),
            self.verdict().into(),
        ]
    }

    pub(super) fn summary_json(&self) -> Value {
        let members = self.group.members.iter().map(
            |member| json!({ "id": member.id, "clientId": member.client_id, "host": member.host }),
        );
        json!({
            "group": self.id,
            "state": self.group.state,
            "members": Value::from_iter(members),
            "lag": self.total_lag_records(),
            "lagSeconds": self.max_age().map(|age| age.as_secs_f64()),
            "verdict": self.verdict(),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let partitions = self.rows.iter().map(|(partition, row)| {
            json!({
                "topic": &*partition.topic,
                "partition": partition.index,
                "committed": row.committed_offset,
                "end": row.high_watermark,
                "lag": row.lag_records,
                "lagSeconds": row.age.map(|age| age.as_secs_f64()),
                "lead": row.lead,
                "verdict": row.verdict.map(LagVerdict::name),
                "member": row.member.as_ref().map(|member| &member.id),
                "error": row.error,
            })
        });
        let mut document = self.summary_json();
        document["partitions"] = partitions.collect();
        document
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let [id, state, members, records, age, verdict] = self.summary_row();
        let mut lines = vec![
            format!("Group:    {}", escape(&id)),
            format!("State:    {}, members: {members}", escape(&state)),
            format!("Lag:      {records} records, {age} behind"),
            format!("Verdict:  {verdict}"),
        ];
        if let Some(error) = self.rows.values().find_map(|row| row.error.as_ref()) {
            lines.push(format!("Warning:  {}", escape(error)));
        }
        lines.push(String::new());
        let rows = self.rows.iter().map(|(partition, row)| {
            [
                partition.topic.to_string(),
                partition.index.to_string(),
                cell(row.committed_offset),
                cell(row.high_watermark),
                cell(row.lag_records),
                cell(row.age.map(terminal::duration)),
                cell(row.lead),
                cell(row.verdict.map(LagVerdict::name)),
                cell(
                    row.member
                        .as_ref()
                        .map(|member| format!("{}@{}", member.client_id, member.host)),
                ),
            ]
        });
        let header = [
            "TOPIC",
            "PARTITION",
            "COMMITTED",
            "END",
            "LAG",
            "BEHIND",
            "LEAD",
            "VERDICT",
            "CLIENT",
        ];
        lines.extend(table(header, rows));
        lines
    }
}

impl Row {
    fn new(
        PartitionLag { committed_offset, lag, is_age_known }: PartitionLag,
        unchanged_for: Option<Duration>,
    ) -> Row {
        let mut row = Row { committed_offset: Some(committed_offset.0), ..Row::default() };
        let mut lag = match lag {
            Ok(lag) => lag,
            Err(error) => return Row { error: Some(error.to_string()), ..row },
        };
        lag.unchanged_for = lag.unchanged_for.or(unchanged_for);
        row.high_watermark = Some(lag.high_watermark.0);
        row.lag_records = Some(lag.records());
        row.lead = Some(lag.lead());
        if is_age_known {
            row.age = Some(lag.age.unwrap_or_default());
            row.verdict = Some(lag.verdict());
        } else {
            let error =
                "the age of a record could not be read; that needs the Read ACL on its topic";
            row.error = Some(error.to_owned());
        }
        row
    }
}
