//! A group's standing on each partition, for `millrace group`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_ids::Offset;
use millrace_kafka_client::groups::{Group, Member, PartitionLag};
use millrace_kafka_client::{Client, Error, TopicPartition};
use millrace_lag::LagVerdict;
use serde_json::{Value, json};

use crate::terminal::{self, cell, safe, table};

/// Since when each offset has been seen where it is, for brokers that do not tell.
pub(super) type Sightings = BTreeMap<TopicPartition, (Offset, Instant, bool)>;

pub(super) struct Report {
    id: String,
    group: Group,
    rows: BTreeMap<TopicPartition, Row>,
}

#[derive(Default)]
struct Row {
    committed: Option<i64>,
    end: Option<i64>,
    records: Option<i64>,
    age: Option<Duration>,
    lead: Option<i64>,
    verdict: Option<LagVerdict>,
    error: Option<String>,
    member: Option<Member>,
}

impl Report {
    pub(super) async fn gather(
        client: &Client,
        id: &str,
        seen: &mut Sightings,
    ) -> Result<Report, Error> {
        let group = client.describe_group(id).await?;
        let standings = client.lag(id, &group).await?.into_iter();
        let rows = standings.map(|(partition, standing)| {
            let still_for = observe(seen, &partition, standing.committed_offset);
            (partition, Row::new(standing, still_for))
        });
        let mut rows = BTreeMap::from_iter(rows);
        for member in &group.members {
            for partition in &member.partitions {
                rows.entry(partition.clone()).or_default().member =
                    Some(Member { partitions: Vec::new(), ..member.clone() });
            }
        }
        Ok(Report { id: id.to_owned(), group, rows })
    }

    /// The worst. Partitions that cannot be judged keep a group from being called ok.
    fn verdict(&self) -> &'static str {
        let verdicts =
            || self.rows.values().filter(|it| it.committed.is_some()).map(|it| it.verdict);
        match verdicts().flatten().max().unwrap_or(LagVerdict::Ok) {
            LagVerdict::Ok if verdicts().any(|it| it.is_none()) => "unknown",
            worst => worst.name(),
        }
    }

    fn totals(&self) -> (i64, Option<Duration>) {
        (
            self.rows.values().filter_map(|it| it.records).sum(),
            self.rows.values().filter_map(|it| it.age).max(),
        )
    }

    pub(super) const HEAD: [&str; 6] = ["GROUP", "STATE", "MEMBERS", "LAG", "BEHIND", "VERDICT"];

    pub(super) fn row(&self) -> [String; 6] {
        let ((records, age), Group { state, members }) = (self.totals(), &self.group);
        [
            self.id.clone(),
            state.clone(),
            members.len().to_string(),
            records.to_string(),
            cell(age.map(terminal::age)),
            self.verdict().into(),
        ]
    }

    pub(super) fn summary(&self) -> Value {
        let (records, age) = self.totals();
        let members = self
            .group
            .members
            .iter()
            .map(|it| json!({ "id": it.id, "clientId": it.client_id, "host": it.host }));
        json!({
            "group": self.id,
            "state": self.group.state,
            "members": Value::from_iter(members),
            "lag": records,
            "lagSeconds": age.map(|it| it.as_secs_f64()),
            "verdict": self.verdict(),
        })
    }

    pub(super) fn document(&self) -> Value {
        let partitions = self.rows.iter().map(|(partition, it)| {
            json!({
                "topic": &*partition.topic,
                "partition": partition.index,
                "committed": it.committed,
                "end": it.end,
                "lag": it.records,
                "lagSeconds": it.age.map(|it| it.as_secs_f64()),
                "lead": it.lead,
                "verdict": it.verdict.map(LagVerdict::name),
                "member": it.member.as_ref().map(|it| &it.id),
                "error": it.error,
            })
        });
        let mut document = self.summary();
        document["partitions"] = partitions.collect();
        document
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let [id, state, members, records, age, verdict] = self.row();
        let mut lines = vec![
            format!("Group:    {}", safe(&id)),
            format!("State:    {}, members: {members}", safe(&state)),
            format!("Lag:      {records} records, {age} behind"),
            format!("Verdict:  {verdict}"),
        ];
        lines.extend(
            self.rows
                .values()
                .find_map(|it| it.error.as_ref())
                .map(|it| format!("Warning:  {}", safe(it))),
        );
        lines.push(String::new());
        let rows = self.rows.iter().map(|(partition, it)| {
            [
                partition.topic.to_string(),
                partition.index.to_string(),
                cell(it.committed),
                cell(it.end),
                cell(it.records),
                cell(it.age.map(terminal::age)),
                cell(it.lead),
                cell(it.verdict.map(LagVerdict::name)),
                cell(it.member.as_ref().map(|it| format!("{}@{}", it.client_id, it.host))),
            ]
        });
        let head = [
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
        [lines, table(head, rows)].concat()
    }
}

impl Row {
    fn new(
        PartitionLag { committed_offset: committed, lag, is_age_known }: PartitionLag,
        still_for: Option<Duration>,
    ) -> Row {
        let row = Row { committed: Some(committed.0), ..Row::default() };
        let mut lag = match lag {
            Ok(lag) => lag,
            Err(error) => return Row { error: Some(error.to_string()), ..row },
        };
        lag.unchanged_for = lag.unchanged_for.or(still_for);
        Row {
            end: Some(lag.high_watermark.0),
            records: Some(lag.records()),
            age: is_age_known.then(|| lag.age.unwrap_or_default()),
            lead: Some(lag.lead()),
            verdict: is_age_known.then(|| lag.verdict()),
            error: (!is_age_known).then(|| {
                "the age of a record could not be read, which takes Read on its topic".into()
            }),
            ..row
        }
    }
}

/// For how long the offset has stood still: known once it has been seen to move, or not to for long.
fn observe(seen: &mut Sightings, partition: &TopicPartition, offset: Offset) -> Option<Duration> {
    let sighting = seen.entry(partition.clone()).or_insert((offset, Instant::now(), false));
    if sighting.0 != offset {
        *sighting = (offset, Instant::now(), true);
    }
    Some(sighting.1.elapsed()).filter(|&it| sighting.2 || it >= millrace_lag::LAG_THRESHOLD)
}
