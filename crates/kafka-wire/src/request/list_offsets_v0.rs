//! Version 0 of ListOffsets, which Kafka 4 and `kafka-protocol` have dropped. Burrow 1.2 sends it
//! whatever is advertised.

use bytes::BytesMut;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};

use super::reader::{ParseError, Reader};

pub(super) fn read(mut reader: Reader<BytesMut>) -> Result<ListOffsetsRequest, ParseError> {
    let request = ListOffsetsRequest::default().with_replica_id(reader.i32()?.into());
    let topics = reader.structs(|reader| {
        let name = TopicName(reader.nullable_string()?.ok_or(ParseError::Null)?);
        let partitions = reader.structs(|reader| {
            let index = reader.i32()?;
            let timestamp = reader.i64()?;
            let _max_offsets = reader.i32()?;
            Ok(ListOffsetsPartition::default()
                .with_partition_index(index)
                .with_timestamp(timestamp))
        })?;
        Ok(ListOffsetsTopic::default().with_name(name).with_partitions(partitions))
    })?;
    Ok(request.with_topics(topics))
}
