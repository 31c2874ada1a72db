//! The producer's task, which collects records into batches and sends them to the partition
//! leaders.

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
use super::queue::BatchQueue;
use super::{Acks, DeliveryReport, Options, Record};
use crate::client::{BROKER_TIMEOUT_MS, RETRY_BACKOFF};
use crate::error::check_code;
use crate::metadata::topic_name;
use crate::outage::OutageLogger;
use crate::{Client, Error, Metadata, TopicPartition};

/// A request takes no further batch once it has reached this size.
const MAX_REQUEST_BYTES: usize = 8 << 20;
/// How often the producer looks for added partitions.
const METADATA_MAX_AGE: Duration = Duration::from_secs(30);
const MAX_IDLE_SLEEP: Duration = Duration::from_secs(1);

pub(super) struct Sender {
    client: Client,
    topic: Arc<str>,
    options: Options,
    /// The producer id and epoch, if the producer is idempotent.
    producer: Option<(i64, i16)>,
    metadata: Metadata,
    /// When to refresh the metadata, or `None` while a refresh is in flight.
    refresh_at: Option<Instant>,
    partitioner: Partitioner,
    partitions: Vec<PartitionState>,
    queued_bytes: usize,
    /// The addresses of the leaders that have a request in flight.
    busy_leaders: BTreeSet<String>,
    calls: JoinSet<Completion>,
    outage: OutageLogger,
    report: DeliveryReport,
}

#[derive(Default)]
struct PartitionState {
    queue: BatchQueue,
    /// When the partition's current series of retriable errors began.
    failing_since: Option<Instant>,
    /// After each error, the partition waits for fresh metadata before it is retried.
    awaits_metadata: bool,
}

enum Completion {
    Metadata(Result<Metadata, Error>),
    /// The address of a leader, and the result for each partition index that was sent to it.
    Produced(String, Vec<(usize, Result<(), Error>)>),
}

impl Sender {
    pub(super) async fn new(
        client: Client,
        topic: &str,
        options: Options,
    ) -> Result<Sender, Error> {
        let metadata = client.retry(|| initial_metadata(&client, topic)).await?;
        let mut producer = None;
        if options.acks == Acks::All {
            producer = Some(client.retry(|| init_producer_id(&client, topic)).await?);
        }
        let mut sender = Sender {
            client,
            topic: topic.into(),
            options,
            producer,
            metadata: Metadata::default(),
            refresh_at: None,
            partitioner: Partitioner::new(),
            partitions: Vec::new(),
            queued_bytes: 0,
            busy_leaders: BTreeSet::new(),
            calls: JoinSet::new(),
            outage: OutageLogger::default(),
            report: DeliveryReport { acknowledged: 0, unacknowledged: 0, failure: None },
        };
        sender.handle(Completion::Metadata(Ok(metadata)));
        Ok(sender)
    }

    pub(super) async fn run(mut self, mut input: mpsc::Receiver<Vec<Record>>) -> DeliveryReport {
        let mut is_open = true;
        // A record for an unknown partition ends the input. The records before it are still delivered.
        let mut input_error = None;
        while self.report.failure.is_none() && (is_open || self.queued_bytes > 0) {
            let has_room = self.queued_bytes < self.options.max_queued_bytes;
            let wake_at = self.dispatch(!is_open || !has_room);
            tokio::select! {
                biased;
                Some(completion) = self.calls.join_next() => self.handle(completion.expect("a panic ends the process")),
                records = input.recv(), if is_open && has_room => {
                    input_error = records.iter().flatten().find_map(|record| self.enqueue(record).err());
                    is_open = records.is_some() && input_error.is_none();
                }
                () = sleep_until(wake_at) => {}
            }
        }
        // The requests in flight are awaited, so that the report counts every acknowledged record.
        while !self.busy_leaders.is_empty()
            && let Some(completion) = self.calls.join_next().await
        {
            self.handle(completion.expect("a panic ends the process"));
        }
        DeliveryReport { failure: self.report.failure.or(input_error), ..self.report }
    }

    fn enqueue(&mut self, record: &Record) -> Result<(), Error> {
        let count = self.partitions.len();
        let index = match record.partition {
            None => self.partitioner.choose(record.key.as_deref(), count),
            Some(index) if usize::try_from(index).is_ok_and(|index| index < count) => {
                index as usize
            }
            Some(index) => {
                let topic = &self.topic;
                return Err(Error::Invalid(format!(
                    "a record is for partition {index}, and {topic:?} has {count}"
                )));
            }
        };
        self.queued_bytes += record.size_bytes();
        self.partitions[index].queue.push(record, self.options.max_batch_bytes, Instant::now());
        Ok(())
    }

    /// Starts every request that is due, and returns when the next one may be due. With
    /// `skip_linger`, batches do not wait for more records.
    fn dispatch(&mut self, skip_linger: bool) -> Instant {
        let now = Instant::now();
        let mut wake_at = now + MAX_IDLE_SLEEP;
        let mut ready_by_leader = BTreeMap::<String, Vec<usize>>::new();
        for index in 0..self.partitions.len() {
            let PartitionState { queue, awaits_metadata, .. } = &self.partitions[index];
            if queue.is_in_flight || *awaits_metadata {
                continue;
            }
            let Some(batch) = queue.first() else { continue };
            let ready_at = batch.created_at + self.options.linger;
            if ready_at > now && !skip_linger && !queue.is_first_closed() {
                wake_at = wake_at.min(ready_at);
                continue;
            }
            match self.metadata.leader(&self.partition(index)) {
                Ok(leader) if self.busy_leaders.contains(leader) => {}
                Ok(leader) => ready_by_leader.entry(leader.to_owned()).or_default().push(index),
                Err(error) => self.handle_partition_result(index, Err(error)),
            }
        }
        for (leader, indexes) in ready_by_leader {
            self.produce(leader, indexes);
        }
        let needs_metadata = self.partitions.iter().any(|state| state.awaits_metadata);
        if self.refresh_at.take_if(|refresh_at| needs_metadata || *refresh_at <= now).is_some() {
            let client = self.client.clone();
            let names = [self.topic.to_string()];
            self.calls.spawn(async move {
                sleep(RETRY_BACKOFF).await;
                Completion::Metadata(client.metadata(Some(&names), false).await)
            });
        }
        if self.report.failure.is_some() { now } else { wake_at }
    }

    fn produce(&mut self, leader: String, mut indexes: Vec<usize>) {
        indexes.sort_by_key(|&index| {
            self.partitions[index].queue.first().map(|batch| batch.created_at)
        });
        let mut size_bytes = 0;
        let mut partitions = Vec::new();
        for index in indexes {
            let batch = self.partitions[index].queue.start_send(self.options.codec, self.producer);
            size_bytes += batch.len();
            partitions.push(
                PartitionProduceData::default().with_index(index as i32).with_records(Some(batch)),
            );
            if size_bytes >= MAX_REQUEST_BYTES {
                break;
            }
        }
        let sent =
            Vec::from_iter(partitions.iter().map(|data| self.partition(data.index as usize)));
        let topic = TopicProduceData::default()
            .with_name(topic_name(&self.topic))
            .with_partition_data(partitions);
        let request = ProduceRequest::default()
            .with_acks(self.options.acks as i16)
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        self.busy_leaders.insert(leader.clone());
        let client = self.client.clone();
        self.calls.spawn(async move {
            let results = send_produce(&client, &leader, &request, &sent).await;
            let indexes = sent.iter().map(|partition| partition.index as usize);
            Completion::Produced(leader, indexes.zip(results).collect())
        });
    }

    fn handle(&mut self, completion: Completion) {
        match completion {
            Completion::Produced(leader, results) => {
                self.busy_leaders.remove(&leader);
                for (index, result) in results {
                    self.handle_partition_result(index, result);
                }
            }
            Completion::Metadata(metadata) => {
                self.refresh_at = Some(Instant::now() + METADATA_MAX_AGE);
                // If the refresh failed, the known leaders are tried again.
                if let Ok(metadata) = metadata {
                    self.metadata = metadata;
                }
                let count =
                    self.metadata.topic(&self.topic).map_or(0, |topic| topic.partitions.len());
                self.partitions
                    .resize_with(count.max(self.partitions.len()), PartitionState::default);
                self.partitions.iter_mut().for_each(|state| state.awaits_metadata = false);
            }
        }
    }

    fn handle_partition_result(&mut self, index: usize, result: Result<(), Error>) {
        let state = &mut self.partitions[index];
        state.queue.is_in_flight = false;
        match result {
            Ok(()) => {
                let batch = state.queue.acknowledge();
                self.queued_bytes -= batch.size_bytes;
                self.report.acknowledged += u64::from(batch.count);
                if state.failing_since.take().is_some()
                    && self.partitions.iter().all(|other| other.failing_since.is_none())
                {
                    self.outage.record_success();
                }
            }
            Err(error)
                if error.code() == Some(Code::MessageTooLarge) && state.queue.split_first() =>
            {
                let half_size_bytes = state.queue.first().map_or(0, |batch| batch.size_bytes);
                self.options.max_batch_bytes = self.options.max_batch_bytes.min(half_size_bytes);
            }
            Err(error) => {
                let failing_since = state.failing_since.unwrap_or_else(Instant::now);
                if error.is_retriable() && failing_since.elapsed() < self.options.timeout {
                    self.outage.record_failure(&error);
                    state.failing_since = Some(failing_since);
                    state.awaits_metadata = true;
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

/// Returns the metadata once `topic` has partitions. The broker may auto-create the topic.
async fn initial_metadata(client: &Client, topic: &str) -> Result<Metadata, Error> {
    let metadata = client.metadata(Some(&[topic.to_owned()]), true).await?;
    if metadata.topic(topic)?.partitions.is_empty() {
        return Err(Error::rejected(topic, Code::LeaderNotAvailable));
    }
    Ok(metadata)
}

/// Returns a new producer id and its epoch.
async fn init_producer_id(client: &Client, topic: &str) -> Result<(i64, i16), Error> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let response = client.call_any_broker(&request).await?;
    check_code(response.error_code, None, || format!("writing to {topic:?}"))?;
    Ok((response.producer_id.0, response.producer_epoch))
}

/// Sends `request`, and returns a result for each partition in `sent`.
async fn send_produce(
    client: &Client,
    leader: &str,
    request: &ProduceRequest,
    sent: &[TopicPartition],
) -> Vec<Result<(), Error>> {
    if request.acks == Acks::None as i16 {
        return vec![client.send_without_response(leader, request).await; sent.len()];
    }
    let response = match client.call(leader, request).await {
        Ok(response) => response,
        Err(error) => return vec![Err(error); sent.len()],
    };
    client.wait_for_throttle(response.throttle_time_ms).await;
    let entries = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    let entries = BTreeMap::from_iter(entries.map(|entry| (entry.index, entry)));
    let result_of = |partition: &TopicPartition| match entries.get(&partition.index) {
        None => Err(Error::rejected(partition, Code::RequestTimedOut)),
        Some(entry) if entry.error_code == Code::DuplicateSequenceNumber.code() => Ok(()),
        Some(entry) => {
            check_code(entry.error_code, entry.error_message.as_ref(), || partition.to_string())
        }
    };
    sent.iter().map(result_of).collect()
}
