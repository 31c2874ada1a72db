//! The Fetch response, written by our own code so that its records are not copied.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;
use millrace_ids::{BrokerId, LeaderEpoch, Offset, TopicId};

use super::{Append, EncodeError, OutputBuffer, frame_length};
use crate::request::RequestContext;
use crate::varint;

const FIRST_FLEXIBLE_VERSION: i16 = 12;
const FIRST_VERSION_WITH_LEADERS: i16 = 16;
const NODE_ENDPOINTS_TAG: u8 = 0;
const CURRENT_LEADER_TAG: u8 = 1;

/// Appends the frame of a Fetch response. After an error, `out` is unchanged.
pub fn encode_fetch(
    context: &RequestContext,
    response: &FetchResponse,
    out: &mut OutputBuffer,
) -> Result<(), EncodeError> {
    let too_long = |topic: &FetchedTopic| topic.name.len() > i16::MAX as usize;
    if context.version < FIRST_FLEXIBLE_VERSION && response.topics.iter().any(too_long) {
        return Err(EncodeError::new(context, "a topic's name is too long"));
    }
    // The length comes first, but its bytes may be in a frozen chunk by the time the rest is
    // written. The response is therefore measured first.
    let mut size = SizeCounter { bytes: 0 };
    Writer { sink: &mut size, version: context.version }.response(context, response);
    out.put(&frame_length(context, size.bytes)?.to_be_bytes());
    Writer { sink: out, version: context.version }.response(context, response);
    Ok(())
}

#[derive(Clone, Debug, Default)]
pub struct FetchResponse {
    pub throttle_time_ms: i32,
    /// Sent from version 7.
    pub error: Option<ResponseError>,
    /// 0 tells the client that there is no session, so that it sends full requests (KIP-227).
    pub session_id: i32,
    pub topics: Vec<FetchedTopic>,
    /// The endpoints of the leaders that the partitions name. Sent from version 16.
    pub node_endpoints: Vec<Endpoint>,
}

/// Where clients reach a broker.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub broker: BrokerId,
    pub host: String,
    pub port: u16,
    pub rack: Option<String>,
}

#[derive(Clone, Debug)]
pub struct FetchedTopic {
    /// Sent up to version 12.
    pub name: TopicName,
    /// Sent from version 13.
    pub id: TopicId,
    pub partitions: Vec<FetchedPartition>,
}

#[derive(Clone, Debug)]
pub struct FetchedPartition {
    pub index: i32,
    pub error: Option<ResponseError>,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    pub log_start_offset: Offset,
    /// This is `Some` only for `read_committed`.
    pub aborted_transactions: Option<Vec<AbortedTransaction>>,
    /// The replica to read from instead (KIP-392). Sent from version 11.
    pub preferred_read_replica: Option<BrokerId>,
    /// The current leader, for a client that has fetched from the wrong broker (KIP-951). Sent from
    /// version 16.
    pub current_leader: Option<(BrokerId, LeaderEpoch)>,
    /// These are sent concatenated. An empty list is sent as empty bytes, never as null, which some
    /// clients cannot read.
    pub records: Vec<Bytes>,
}

impl FetchedPartition {
    /// A partition that could not be read.
    pub fn failed(index: i32, error: ResponseError) -> Self {
        FetchedPartition {
            index,
            error: Some(error),
            high_watermark: Offset(-1),
            last_stable_offset: Offset(-1),
            log_start_offset: Offset(-1),
            aborted_transactions: None,
            preferred_read_replica: None,
            current_leader: None,
            records: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: Offset,
}

/// The destination of an encoded response. `share` may keep a reference to its bytes instead of
/// copying them.
trait Sink {
    fn put(&mut self, bytes: &[u8]);
    fn share(&mut self, bytes: &Bytes);
}

struct SizeCounter {
    bytes: usize,
}

impl Sink for SizeCounter {
    fn put(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len();
    }

    fn share(&mut self, bytes: &Bytes) {
        self.put(bytes);
    }
}

impl Sink for Vec<u8> {
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn share(&mut self, bytes: &Bytes) {
        self.put(bytes);
    }
}

impl Sink for OutputBuffer {
    fn put(&mut self, bytes: &[u8]) {
        self.tail().extend_from_slice(bytes);
    }

    fn share(&mut self, bytes: &Bytes) {
        self.push(bytes);
    }
}

struct Writer<'a, S> {
    sink: &'a mut S,
    version: i16,
}

impl<S: Sink> Writer<'_, S> {
    fn response(&mut self, context: &RequestContext, response: &FetchResponse) {
        self.i32(context.correlation_id);
        self.end_struct();
        self.i32(response.throttle_time_ms);
        if self.version >= 7 {
            self.error(response.error);
            self.i32(response.session_id);
        }
        self.structs(Some(&response.topics), Self::topic);
        if response.node_endpoints.is_empty() || self.version < FIRST_VERSION_WITH_LEADERS {
            return self.end_struct();
        }
        let mut field = Vec::new();
        Writer { sink: &mut field, version: self.version }
            .structs(Some(&response.node_endpoints), Writer::endpoint);
        self.end_struct_with(NODE_ENDPOINTS_TAG, &field);
    }

    fn endpoint(&mut self, Endpoint { broker, host, port, rack }: &Endpoint) {
        self.i32(broker.0);
        self.length(Some(host.len()));
        self.sink.put(host.as_bytes());
        self.i32((*port).into());
        self.length(rack.as_ref().map(String::len));
        self.sink.put(rack.as_deref().unwrap_or_default().as_bytes());
        self.end_struct();
    }

    fn topic(&mut self, topic: &FetchedTopic) {
        if self.version >= 13 {
            self.sink.put(&topic.id.0.to_be_bytes());
        } else {
            if self.version >= FIRST_FLEXIBLE_VERSION {
                self.length(Some(topic.name.len()));
            } else {
                self.sink.put(&(topic.name.len() as i16).to_be_bytes());
            }
            self.sink.put(topic.name.as_bytes());
        }
        self.structs(Some(&topic.partitions), Self::partition);
        self.end_struct();
    }

    fn partition(&mut self, partition: &FetchedPartition) {
        self.i32(partition.index);
        self.error(partition.error);
        self.i64(partition.high_watermark.0);
        self.i64(partition.last_stable_offset.0);
        if self.version >= 5 {
            self.i64(partition.log_start_offset.0);
        }
        self.structs(partition.aborted_transactions.as_deref(), |writer, aborted| {
            writer.i64(aborted.producer_id);
            writer.i64(aborted.first_offset.0);
            writer.end_struct();
        });
        if self.version >= 11 {
            self.i32(partition.preferred_read_replica.map_or(-1, |broker| broker.0));
        }
        self.length(Some(partition.records.iter().map(Bytes::len).sum()));
        for records in &partition.records {
            self.sink.share(records);
        }
        match partition.current_leader.filter(|_| self.version >= FIRST_VERSION_WITH_LEADERS) {
            Some((broker, epoch)) => {
                let field = [&broker.0.to_be_bytes()[..], &epoch.0.to_be_bytes(), &[0]].concat();
                self.end_struct_with(CURRENT_LEADER_TAG, &field);
            }
            None => self.end_struct(),
        }
    }

    fn structs<T>(&mut self, elements: Option<&[T]>, write: impl Fn(&mut Self, &T)) {
        self.length(elements.map(<[T]>::len));
        for element in elements.unwrap_or_default() {
            write(self, element);
        }
    }

    /// A length can overflow here only in a frame that the measuring pass rejects as too large.
    fn length(&mut self, length: Option<usize>) {
        if self.version < FIRST_FLEXIBLE_VERSION {
            return self.i32(length.map_or(-1, |length| length as i32));
        }
        let mut buffer = [0; varint::MAX_INT_BYTES];
        let mut unused = &mut buffer[..];
        varint::put_unsigned(&mut unused, length.map_or(0, |length| (length + 1) as u32).into());
        let size_bytes = varint::MAX_INT_BYTES - unused.len();
        self.sink.put(&buffer[..size_bytes]);
    }

    fn end_struct(&mut self) {
        if self.version >= FIRST_FLEXIBLE_VERSION {
            self.sink.put(&[0]); // No tagged fields.
        }
    }

    fn end_struct_with(&mut self, tag: u8, field: &[u8]) {
        let mut prefix = vec![1, tag];
        varint::put_unsigned(&mut prefix, field.len() as u64);
        self.sink.put(&prefix);
        self.sink.put(field);
    }

    fn error(&mut self, error: Option<ResponseError>) {
        self.sink.put(&error.map_or(0, |error| error.code()).to_be_bytes());
    }

    fn i32(&mut self, value: i32) {
        self.sink.put(&value.to_be_bytes());
    }

    fn i64(&mut self, value: i64) {
        self.sink.put(&value.to_be_bytes());
    }
}
