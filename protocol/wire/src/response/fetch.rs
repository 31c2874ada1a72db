//! The Fetch response, written by our own code so that its records are not copied.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;
use millrace_cluster::{Offset, TopicId};

use super::{Append, EncodeError, Output, frame_length};
use crate::request::RequestHead;
use crate::varint;

const FIRST_FLEXIBLE_VERSION: i16 = 12;
/// Tells the client that no fetch session was made, so that it sends full requests (KIP-227).
const NO_SESSION: i32 = 0;
const NO_PREFERRED_REPLICA: i32 = -1;

/// Appends the frame that answers the Fetch request `head`. After an error `out` is as it was.
pub fn encode_fetch(
    head: &RequestHead,
    response: &FetchResponse,
    out: &mut Output,
) -> Result<(), EncodeError> {
    let too_long = |topic: &FetchedTopic| topic.name.len() > i16::MAX as usize;
    if head.version < FIRST_FLEXIBLE_VERSION && response.topics.iter().any(too_long) {
        return Err(EncodeError::new(head, "a topic's name is too long"));
    }
    // The length goes first, but by the end its place may be in a frozen chunk: so measure first.
    let mut size = Size { bytes: 0 };
    Writer { sink: &mut size, version: head.version }.response(head, response);
    out.put(&frame_length(head, size.bytes)?.to_be_bytes());
    Writer { sink: out, version: head.version }.response(head, response);
    Ok(())
}

#[derive(Clone, Debug, Default)]
pub struct FetchResponse {
    /// Sent from version 7.
    pub error: Option<ResponseError>,
    pub topics: Vec<FetchedTopic>,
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
    /// `Some` only under `read_committed`.
    pub aborted: Option<Vec<AbortedTransaction>>,
    /// Sent end to end. None at all is sent as empty, never as null, which some clients cannot read.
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
            aborted: None,
            records: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: Offset,
}

trait Sink {
    fn put(&mut self, bytes: &[u8]);
    fn share(&mut self, bytes: &Bytes);
}

struct Size {
    bytes: usize,
}

impl Sink for Size {
    fn put(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len();
    }

    fn share(&mut self, bytes: &Bytes) {
        self.put(bytes);
    }
}

impl Sink for Output {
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
    fn response(&mut self, head: &RequestHead, response: &FetchResponse) {
        self.i32(head.correlation_id);
        self.end_struct();
        self.i32(0); // The throttle time.
        if self.version >= 7 {
            self.error(response.error);
            self.i32(NO_SESSION);
        }
        self.structs(Some(&response.topics), Self::topic);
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
    }

    fn partition(&mut self, partition: &FetchedPartition) {
        self.i32(partition.index);
        self.error(partition.error);
        self.i64(partition.high_watermark.0);
        self.i64(partition.last_stable_offset.0);
        if self.version >= 5 {
            self.i64(partition.log_start_offset.0);
        }
        self.structs(partition.aborted.as_deref(), |writer, aborted| {
            writer.i64(aborted.producer_id);
            writer.i64(aborted.first_offset.0);
        });
        if self.version >= 11 {
            self.i32(NO_PREFERRED_REPLICA);
        }
        self.length(Some(partition.records.iter().map(Bytes::len).sum()));
        for records in &partition.records {
            self.sink.share(records);
        }
    }

    fn structs<T>(&mut self, elements: Option<&[T]>, write: impl Fn(&mut Self, &T)) {
        self.length(elements.map(<[T]>::len));
        for element in elements.unwrap_or_default() {
            write(self, element);
            self.end_struct();
        }
    }

    /// A length that overflows belongs to a frame too large to get past the measuring.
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
