//! Builds a batch from records, as a producer does.

use bytes::{BufMut, Bytes, BytesMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use super::header::{HEADER_BYTES, MAGIC, NO_TIMESTAMP, flag, position, set_field, write_crc};
use crate::compression::{Codec, compress};
use crate::varint;

/// Collects records into one batch. By default the batch is uncompressed and has no producer id.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    codec: Codec,
    flags: i16,
    producer_id: i64,
    producer_epoch: i16,
    base_sequence: i32,
    base_timestamp: Timestamp,
    max_timestamp: Timestamp,
    record_count: i32,
    records: Vec<u8>,
    /// A buffer for the current record, whose length must be written before it.
    record: Vec<u8>,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchBuilder {
    pub fn new() -> Self {
        BatchBuilder {
            codec: Codec::None,
            flags: 0,
            producer_id: -1,
            producer_epoch: -1,
            base_sequence: -1,
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            record_count: 0,
            records: Vec::new(),
            record: Vec::new(),
        }
    }

    pub fn codec(&mut self, codec: Codec) -> &mut Self {
        self.codec = codec;
        self
    }

    pub fn producer(&mut self, id: i64, epoch: i16, base_sequence: i32) -> &mut Self {
        self.producer_id = id;
        self.producer_epoch = epoch;
        self.base_sequence = base_sequence;
        self
    }

    pub fn transactional(&mut self) -> &mut Self {
        self.flags |= flag::TRANSACTIONAL;
        self
    }

    pub(super) fn control(&mut self) -> &mut Self {
        self.flags |= flag::CONTROL;
        self.transactional()
    }

    pub fn record(
        &mut self,
        timestamp: Timestamp,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> &mut Self {
        self.record_with_headers(timestamp, key, value, &[])
    }

    pub fn record_with_headers(
        &mut self,
        timestamp: Timestamp,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&str, Option<&[u8]>)],
    ) -> &mut Self {
        if self.record_count == 0 {
            self.base_timestamp = timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);

        let record = &mut self.record;
        record.put_u8(0);
        varint::put_signed(record, timestamp.0.wrapping_sub(self.base_timestamp.0));
        varint::put_signed(record, self.record_count.into());
        put_nullable(record, key);
        put_nullable(record, value);
        varint::put_signed(record, headers.len() as i64);
        for (name, value) in headers {
            put_nullable(record, Some(name.as_bytes()));
            put_nullable(record, *value);
        }
        varint::put_signed(&mut self.records, record.len() as i64);
        self.records.append(record);
        self.record_count += 1;
        self
    }

    /// Returns the batch as a producer sends it.
    ///
    /// # Panics
    /// If the batch exceeds the format's limit of 2 GiB.
    pub fn build(&self) -> BytesMut {
        self.encode(Offset(0), LeaderEpoch(-1))
    }

    /// Returns the batch as a log stores it.
    pub fn build_at(&self, base: Offset, epoch: LeaderEpoch) -> Bytes {
        self.encode(base, epoch).freeze()
    }

    fn encode(&self, base: Offset, epoch: LeaderEpoch) -> BytesMut {
        let mut batch = BytesMut::with_capacity(HEADER_BYTES + self.records.len());
        batch.put_i64(base.0);
        batch.put_i32(0); // The length, known once the records are compressed.
        batch.put_i32(epoch.0);
        batch.put_u8(MAGIC);
        batch.put_u32(0); // The checksum, likewise.
        batch.put_i16(self.codec as i16 | self.flags);
        batch.put_i32(self.record_count - 1);
        batch.put_i64(self.base_timestamp.0);
        batch.put_i64(self.max_timestamp.0);
        batch.put_i64(self.producer_id);
        batch.put_i16(self.producer_epoch);
        batch.put_i32(self.base_sequence);
        batch.put_i32(self.record_count);
        compress(self.codec, &self.records, &mut batch);
        let length =
            i32::try_from(batch.len() - position::LEADER_EPOCH).expect("a batch is under 2 GiB");
        set_field(&mut batch, position::LENGTH, length.to_be_bytes());
        write_crc(&mut batch);
        batch
    }
}

pub(super) fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    varint::put_signed(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.put_slice(bytes.unwrap_or_default());
}
