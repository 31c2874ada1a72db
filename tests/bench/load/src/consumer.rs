//! The consumer's connection to one leader, which checks that no batch is lost, repeated or
//! corrupt.

use std::collections::HashMap;
use std::convert::Infallible;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use millrace_kafka_wire::batch::{self, BatchHeader};

use crate::Result;
use crate::connection::{Connection, check};
use crate::run::Progress;
use crate::topic::Leader;

/// The consumer's position in one partition.
#[derive(Default)]
struct Position {
    offset: i64,
    /// The next expected sequence number of each producer id and epoch.
    sequences: HashMap<(i64, i16), i32>,
}

/// Consumes from offset 0, with the fetch limits of Java's consumer.
pub(crate) async fn consume(leader: &Leader, progress: &Progress) -> Result<Infallible> {
    let mut connection = Connection::open(&leader.endpoint).await?;
    let mut positions: HashMap<_, _> =
        leader.partitions.iter().map(|&index| (index, Position::default())).collect();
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
        let response = connection.call(12, &request).await?;
        check(response.error_code, "read")?;
        for partition in response.responses.iter().flat_map(|topic| &topic.partitions) {
            check(partition.error_code, "read")?;
            let position = positions
                .get_mut(&partition.partition_index)
                .ok_or("the response has a partition that was not requested")?;
            for batch in batch::batches(partition.records.as_deref().unwrap_or_default()) {
                let (header, bytes) = batch?;
                position.advance(&header, bytes)?;
                progress.record_consumed(header.record_count as u64, bytes);
            }
        }
    }
}

impl Position {
    fn advance(&mut self, header: &BatchHeader, batch: &[u8]) -> Result<()> {
        batch::verify_crc(batch)?;
        let sequence =
            self.sequences.entry((header.producer_id, header.producer_epoch)).or_default();
        let found = (header.base_offset.0, header.base_sequence);
        let expected = (self.offset, *sequence);
        if found != expected {
            return Err(format!(
                "read the offset and sequence {found:?} where {expected:?} was expected"
            )
            .into());
        }
        self.offset = header.end_offset().0;
        *sequence = header.last_sequence() + 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use millrace_ids::{LeaderEpoch, Offset, Timestamp};
    use millrace_kafka_wire::batch::BatchBuilder;

    use super::*;

    #[test]
    fn a_lost_repeated_or_corrupt_batch_fails_the_run() {
        let batch = |offset, sequence| {
            let mut builder = BatchBuilder::new();
            builder.producer(7, 0, sequence).record(Timestamp(0), None, Some(b"value"));
            builder.build_at(Offset(offset), LeaderEpoch(0)).to_vec()
        };
        let passes = |second: Vec<u8>| {
            let mut position = Position::default();
            [batch(0, 0), second]
                .iter()
                .all(|bytes| position.advance(&BatchHeader::parse(bytes).unwrap(), bytes).is_ok())
        };
        let mut corrupt = batch(1, 1);
        *corrupt.last_mut().unwrap() ^= 1;
        let second_batches = [batch(1, 1), batch(1, 0), batch(1, 2), batch(2, 1), corrupt];
        assert_eq!(second_batches.map(passes), [true, false, false, false, false]);
    }
}
