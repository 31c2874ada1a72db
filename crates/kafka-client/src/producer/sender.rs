//! The producer's task: takes records into queues, and their batches to the leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::partitioner::Partitioner;
use super::queue::Queue;
use super::{Acks, DeliveryReport, Options, Record};
use crate::client::{Outage, RETRY_PAUSE, TIMEOUT_MS, patiently, sit_out};
use crate::error::check;
use crate::metadata::topic_name;
use crate::{Client, Error, Metadata, TopicPartition};

/// Unless its first batch is larger.
const MAX_REQUEST_BYTES: usize = 8 << 20;
/// After which added partitions are noticed.
const METADATA_LIFE: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(1);

pub(super) struct Sender {
    client: Client,
    topic: Arc<str>,
    options: Options,
    producer: Option<(i64, i16)>,
    metadata: Metadata,
    /// `None` while it is being fetched.
    refresh_at: Option<Instant>,
    partitioner: Partitioner,
    lanes: Vec<Lane>,
    queued_bytes: usize,
    /// Leaders with a request on its way.
    busy: BTreeSet<String>,
    calls: JoinSet<Done>,
    outage: Outage,
    report: DeliveryReport,
}

#[derive(Default)]
struct Lane {
    queue: Queue,
    /// Since when it has been failing. It waits for new metadata each time.
    trouble: Option<Instant>,
    awaits_metadata: bool,
}

enum Done {
    Metadata(Result<Metadata, Error>),
    Produced(String, Vec<(usize, Result<(), Error>)>),
}

impl Sender {
    pub(super) async fn new(
        client: Client,
        topic: &str,
        options: Options,
    ) -> Result<Sender, Error> {
        let metadata = patiently(|| async {
            let metadata = client.metadata(Some(&[topic.to_owned()]), true).await?;
            metadata
                .topic(topic)?
                .partitions
                .first()
                .ok_or(Error::refused(topic, Code::LeaderNotAvailable))?;
            Ok(metadata)
        })
        .await?;
        let identify = || async {
            let answer = client
                .ask_any(&InitProducerIdRequest::default().with_transactional_id(None))
                .await?;
            check(answer.error_code, None, || format!("writing to {topic:?}"))?;
            Ok((answer.producer_id.0, answer.producer_epoch))
        };
        let producer =
            if options.acks == Acks::All { Some(patiently(identify).await?) } else { None };
        let mut sender = Sender {
            client,
            topic: topic.into(),
            options,
            producer,
            metadata: Metadata::default(),
            refresh_at: None,
            partitioner: Partitioner::new(),
            lanes: Vec::new(),
            queued_bytes: 0,
            busy: BTreeSet::new(),
            calls: JoinSet::new(),
            outage: Outage::default(),
            report: DeliveryReport { acknowledged: 0, unacknowledged: 0, failure: None },
        };
        sender.handle(Done::Metadata(Ok(metadata)));
        Ok(sender)
    }

    pub(super) async fn run(mut self, mut arrivals: mpsc::Receiver<Vec<Record>>) -> DeliveryReport {
        // A record that has no place ends the input, and those before it are still delivered.
        let (mut is_open, mut misfit) = (true, None);
        while self.report.failure.is_none() && (is_open || self.queued_bytes > 0) {
            let has_room = self.queued_bytes < self.options.max_queued_bytes;
            let wake_at = self.dispatch(!is_open || !has_room);
            tokio::select! {
                biased;
                Some(done) = self.calls.join_next() => self.handle(done.expect("a panic ends the process")),
                records = arrivals.recv(), if is_open && has_room => {
                    misfit = records.iter().flatten().find_map(|it| self.admit(it).err());
                    is_open = records.is_some() && misfit.is_none();
                }
                () = sleep_until(wake_at) => {}
            }
        }
        // So that the count is of all that was acknowledged.
        while !self.busy.is_empty()
            && let Some(done) = self.calls.join_next().await
        {
            self.handle(done.expect("a panic ends the process"));
        }
        DeliveryReport { failure: self.report.failure.or(misfit), ..self.report }
    }

    fn admit(&mut self, record: &Record) -> Result<(), Error> {
        let count = self.lanes.len();
        let index = match record.partition {
            None => self.partitioner.choose(record.key.as_deref(), count),
            Some(index) => {
                usize::try_from(index).ok().filter(|&it| it < count).ok_or_else(|| {
                    Error::Invalid(format!(
                        "a record is for partition {index}, and {:?} has {count}",
                        self.topic
                    ))
                })?
            }
        };
        self.queued_bytes += record.size_bytes();
        self.lanes[index].queue.push(record, self.options.max_batch_bytes, Instant::now());
        Ok(())
    }

    /// Starts every call that is due, and returns when the next may be.
    fn dispatch(&mut self, is_pressed: bool) -> Instant {
        let now = Instant::now();
        let (mut wake_at, mut due) = (now + IDLE, BTreeMap::<String, Vec<usize>>::new());
        for index in 0..self.lanes.len() {
            let Lane { queue, awaits_metadata, .. } = &self.lanes[index];
            let Some(batch) = queue.first().filter(|_| !queue.is_in_flight && !awaits_metadata)
            else {
                continue;
            };
            let ready_at = batch.since + self.options.linger;
            if ready_at > now && !is_pressed && !queue.is_first_closed() {
                wake_at = wake_at.min(ready_at);
                continue;
            }
            match self.metadata.leader(&self.partition(index)) {
                Ok(leader) if self.busy.contains(leader) => {}
                Ok(leader) => due.entry(leader.to_owned()).or_default().push(index),
                Err(error) => self.settle(index, Err(error)),
            }
        }
        due.into_iter().for_each(|(leader, indexes)| self.produce(leader, indexes));
        let is_needed = self.lanes.iter().any(|it| it.awaits_metadata);
        if self.refresh_at.take_if(|at| is_needed || *at <= now).is_some() {
            let (client, names) = (self.client.clone(), [self.topic.to_string()]);
            self.calls.spawn(async move {
                sleep(RETRY_PAUSE).await;
                Done::Metadata(client.metadata(Some(&names), false).await)
            });
        }
        if self.report.failure.is_some() { now } else { wake_at }
    }

    fn produce(&mut self, leader: String, mut indexes: Vec<usize>) {
        indexes.sort_by_key(|&index| self.lanes[index].queue.first().map(|it| it.since));
        let (mut size_bytes, mut partitions) = (0, Vec::new());
        for index in indexes {
            let batch = self.lanes[index].queue.begin(self.options.codec, self.producer);
            size_bytes += batch.len();
            partitions.push(
                PartitionProduceData::default().with_index(index as i32).with_records(Some(batch)),
            );
            if size_bytes >= MAX_REQUEST_BYTES {
                break;
            }
        }
        let sent = Vec::from_iter(partitions.iter().map(|it| self.partition(it.index as usize)));
        let topic = TopicProduceData::default()
            .with_name(topic_name(&self.topic))
            .with_partition_data(partitions);
        let request = ProduceRequest::default()
            .with_acks(self.options.acks as i16)
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        self.busy.insert(leader.clone());
        let client = self.client.clone();
        self.calls.spawn(async move {
            let outcomes = deliver(&client, &leader, &request, &sent).await;
            Done::Produced(leader, sent.iter().map(|it| it.index as usize).zip(outcomes).collect())
        });
    }

    fn handle(&mut self, done: Done) {
        match done {
            Done::Produced(leader, outcomes) => {
                self.busy.remove(&leader);
                outcomes.into_iter().for_each(|(index, outcome)| self.settle(index, outcome));
            }
            Done::Metadata(metadata) => {
                self.refresh_at = Some(Instant::now() + METADATA_LIFE);
                // Without it, the leaders that are known are tried again.
                self.metadata = metadata.unwrap_or_else(|_| std::mem::take(&mut self.metadata));
                let count = self.metadata.topic(&self.topic).map_or(0, |it| it.partitions.len());
                self.lanes.resize_with(count.max(self.lanes.len()), Lane::default);
                self.lanes.iter_mut().for_each(|lane| lane.awaits_metadata = false);
            }
        }
    }

    fn settle(&mut self, index: usize, outcome: Result<(), Error>) {
        let lane = &mut self.lanes[index];
        lane.queue.is_in_flight = false;
        match outcome {
            Ok(()) => {
                let batch = lane.queue.acknowledge();
                self.queued_bytes -= batch.size_bytes;
                self.report.acknowledged += u64::from(batch.count);
                if lane.trouble.take().is_some() && self.lanes.iter().all(|it| it.trouble.is_none())
                {
                    self.outage.end();
                }
            }
            Err(error) if error.code() == Some(Code::MessageTooLarge) && lane.queue.halve() => {
                let halved = lane.queue.first().map_or(0, |it| it.size_bytes);
                self.options.max_batch_bytes = self.options.max_batch_bytes.min(halved);
            }
            Err(error) => {
                let since = lane.trouble.unwrap_or_else(Instant::now);
                if error.is_retriable() && since.elapsed() < self.options.timeout {
                    self.outage.note(&error);
                    (lane.trouble, lane.awaits_metadata) = (Some(since), true);
                } else {
                    self.report.failure.get_or_insert(error);
                }
            }
        }
    }

    fn partition(&self, index: usize) -> TopicPartition {
        TopicPartition { topic: self.topic.clone(), index: index as i32 }
    }
}

/// An outcome for each of `sent`.
async fn deliver(
    client: &Client,
    leader: &str,
    request: &ProduceRequest,
    sent: &[TopicPartition],
) -> Vec<Result<(), Error>> {
    if request.acks == Acks::None as i16 {
        return vec![client.send(leader, request).await; sent.len()];
    }
    let answer = match client.call(leader, request).await {
        Ok(answer) => answer,
        Err(error) => return vec![Err(error); sent.len()],
    };
    sit_out(answer.throttle_time_ms).await;
    let told =
        answer.responses.iter().flat_map(|it| &it.partition_responses).map(|it| (it.index, it));
    let told = BTreeMap::from_iter(told);
    let outcome = |partition: &TopicPartition| match told.get(&partition.index) {
        None => Err(Error::refused(partition, Code::RequestTimedOut)),
        Some(it) if it.error_code == Code::DuplicateSequenceNumber.code() => Ok(()),
        Some(it) => check(it.error_code, it.error_message.as_ref(), || partition.to_string()),
    };
    sent.iter().map(outcome).collect()
}
