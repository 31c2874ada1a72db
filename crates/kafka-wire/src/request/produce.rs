//! The Produce request, read by our own code so that its batches stay mutable and uncopied.

use bytes::BytesMut;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::StrBytes;
use millrace_ids::TopicId;

use super::reader::{ParseError, Reader, Width};

const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;

/// A Produce request. Its strings and batches all share the frame's buffer, and keep it alive.
#[derive(Clone, Debug, PartialEq)]
pub struct ProduceRequest {
    pub transactional_id: Option<StrBytes>,
    /// The value as it was sent. Only 0, 1 and -1 are valid.
    pub acks: i16,
    pub timeout_ms: i32,
    pub topics: Vec<ProduceTopic>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProduceTopic {
    pub topic: TopicRef,
    pub partitions: Vec<ProducePartition>,
}

/// How a request names a topic, which depends on its version.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(TopicName),
    Id(TopicId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProducePartition {
    pub index: i32,
    /// The records have not been validated yet: see [`crate::batch::CheckedBatch`].
    pub records: Option<BytesMut>,
}

impl ProduceRequest {
    pub(super) fn read(mut reader: Reader<BytesMut>, version: i16) -> Result<Self, ParseError> {
        let request = ProduceRequest {
            transactional_id: reader.nullable_string()?,
            acks: reader.i16()?,
            timeout_ms: reader.i32()?,
            topics: reader.structs(|reader| read_topic(reader, version))?,
        };
        reader.skip_tagged_fields()?;
        Ok(request)
    }
}

fn read_topic(reader: &mut Reader<BytesMut>, version: i16) -> Result<ProduceTopic, ParseError> {
    let topic = if version >= FIRST_VERSION_WITH_TOPIC_IDS {
        TopicRef::Id(TopicId(reader.u128()?))
    } else {
        TopicRef::Name(TopicName(reader.nullable_string()?.ok_or(ParseError::Null)?))
    };
    let partitions = reader.structs(|reader| {
        Ok(ProducePartition { index: reader.i32()?, records: reader.nullable_mut(Width::I32)? })
    })?;
    Ok(ProduceTopic { topic, partitions })
}
