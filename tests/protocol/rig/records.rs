//! Builds batches to send, and reads the fetched ones.

use std::time::SystemTime;

use bytes::BytesMut;
use kafka_protocol::messages::fetch_response::PartitionData;
use millrace_ids::Timestamp;
use millrace_kafka_wire::batch::{BatchBuilder, Records, batches, verify_crc};

pub(crate) fn now() -> Timestamp {
    Timestamp(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64)
}

pub(crate) fn batch(values: &[&str]) -> BytesMut {
    sequenced((-1, -1, -1), values)
}

/// A batch from a producer id, epoch and base sequence.
pub(crate) fn sequenced((id, epoch, sequence): (i64, i16, i32), values: &[&str]) -> BytesMut {
    let now = now();
    let mut builder = BatchBuilder::new();
    for value in values {
        builder.record(now, None, Some(value.as_bytes()));
    }
    builder.producer(id, epoch, sequence).build()
}

/// A record for each timestamp.
pub(crate) fn timed(timestamps: &[i64]) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    for &timestamp in timestamps {
        builder.record(Timestamp(timestamp), None, Some(b"v"));
    }
    builder
}

/// Overwrites part of a batch and fixes its length and checksum, as a faulty producer would send
/// it.
pub(crate) fn rewrite(mut batch: BytesMut, position: usize, bytes: &[u8]) -> BytesMut {
    let length = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[position..position + bytes.len()].copy_from_slice(bytes);
    let crc = crc_fast::crc32_iscsi(&batch[21..]);
    batch[17..21].copy_from_slice(&crc.to_be_bytes());
    batch
}

/// Returns the values in the complete batches of a Fetch response. Kafka may truncate the last
/// batch.
pub(crate) fn values(data: &PartitionData) -> Vec<String> {
    let mut values = Vec::new();
    for batch in batches(data.records.as_ref().expect("records are never null")) {
        let (_, bytes) = batch.unwrap();
        verify_crc(bytes).unwrap();
        let mut records = Records::new(bytes, usize::MAX).unwrap();
        while let Some(record) = records.next_record().unwrap() {
            values.push(String::from_utf8(record.value.unwrap_or_default().to_vec()).unwrap());
        }
    }
    values
}
