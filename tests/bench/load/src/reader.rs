//! The consumer's connection to one leader, and its checks.

use std::collections::HashMap;
use std::convert::Infallible;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use millrace_kafka_wire::batch::{self, BatchHeader};

use crate::Result;
use crate::connection::{Connection, check};
use crate::run::Progress;
use crate::topic::Leader;

/// What has been read of one partition.
#[derive(Default)]
struct Position {
    offset: i64,
    /// The next of each producer and epoch.
    sequences: HashMap<(i64, i16), i32>,
}

/// Reads from the start, with the limits of Java's consumer.
pub(crate) async fn read(leader: &Leader, progress: &Progress) -> Result<Infallible> {
    let mut connection = Connection::open(&leader.endpoint).await?;
    let mut positions: HashMap<_, _> =
        leader.partitions.iter().map(|&it| (it, Position::default())).collect();
    loop {
        let partitions = positions.iter().map(|(&index, position)| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(position.offset)
                .with_partition_max_bytes(1 << 20)
        });
        let topic = FetchTopic::default()
            .with_topic(leader.topic.clone())
            .with_partitions(partitions.collect());
        let request = FetchRequest::default()
            .with_max_wait_ms(500)
            .with_min_bytes(1)
            .with_max_bytes(50 << 20)
            .with_topics(vec![topic]);
        let answer = connection.call(12, &request).await?;
        check(answer.error_code, "read")?;
        for partition in answer.responses.iter().flat_map(|topic| &topic.partitions) {
            check(partition.error_code, "read")?;
            let position =
                positions.get_mut(&partition.partition_index).ok_or("a stray partition")?;
            for batch in batch::batches(partition.records.as_deref().unwrap_or_default()) {
                let (header, bytes) = batch?;
                position.pass(&header, bytes)?;
                progress.note_read(header.record_count as u64, bytes);
            }
        }
    }
}

impl Position {
    fn pass(&mut self, header: &BatchHeader, batch: &[u8]) -> Result<()> {
        batch::verify_crc(batch)?;
        let sequence =
            self.sequences.entry((header.producer_id, header.producer_epoch)).or_default();
        let (found, due) = ((header.base_offset.0, header.base_sequence), (self.offset, *sequence));
        if found != due {
            return Err(
                format!("read the offset and sequence {found:?} where {due:?} was due").into()
            );
        }
        (self.offset, *sequence) = (header.end_offset().0, header.last_sequence() + 1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ids::{LeaderEpoch, Offset, Timestamp};
    use millrace_kafka_wire::batch::BatchBuilder;

    use super::*;

    #[test]
    fn a_lost_repeated_or_damaged_batch_fails_the_run() {
        let batch = |offset, sequence| {
            let mut builder = BatchBuilder::new();
            builder.producer(7, 0, sequence).record(Timestamp(0), None, Some(b"value"));
            builder.build_at(Offset(offset), LeaderEpoch(0)).to_vec()
        };
        let passes = |second: Vec<u8>| {
            let mut position = Position::default();
            [batch(0, 0), second]
                .iter()
                .all(|it| position.pass(&BatchHeader::parse(it).unwrap(), it).is_ok())
        };
        let mut damaged = batch(1, 1);
        *damaged.last_mut().unwrap() ^= 1;
        let seconds = [batch(1, 1), batch(1, 0), batch(1, 2), batch(2, 1), damaged];
        assert_eq!(seconds.map(passes), [true, false, false, false, false]);
    }
}
