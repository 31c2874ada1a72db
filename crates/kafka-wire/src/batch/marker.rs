//! The control batch that ends a transaction in one partition.

use millrace_ids::Timestamp;

use super::{BatchBuilder, BatchHeader, CheckedBatch, Records};

const VERSION: [u8; 2] = [0, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransactionMarker {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub is_commit: bool,
    /// The leader epoch of the `__transaction_state` partition that holds the transaction.
    pub coordinator_epoch: i32,
}

impl TransactionMarker {
    /// Returns `None` if the batch is not a commit or an abort marker.
    pub fn read(header: &BatchHeader, batch: &[u8]) -> Option<TransactionMarker> {
        if !header.is_control() {
            return None;
        }
        let mut records = Records::stored(batch).ok()?;
        let record = records.next_record().ok()??;
        let &[_, _, 0, kind @ (0 | 1)] = record.key?.first_chunk()? else { return None };
        let coordinator_epoch = record.value?.get(VERSION.len()..)?.first_chunk()?;
        Some(TransactionMarker {
            producer_id: header.producer_id,
            producer_epoch: header.producer_epoch,
            is_commit: kind == 1,
            coordinator_epoch: i32::from_be_bytes(*coordinator_epoch),
        })
    }

    pub fn to_batch(self, now: Timestamp) -> CheckedBatch {
        let key = [VERSION, [0, self.is_commit.into()]].concat();
        let value = [&VERSION[..], &self.coordinator_epoch.to_be_bytes()].concat();
        let mut builder = BatchBuilder::new();
        builder.producer(self.producer_id, self.producer_epoch, -1).control();
        CheckedBatch::from_builder(builder.record(now, Some(&key), Some(&value)))
    }
}
