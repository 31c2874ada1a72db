//! Guarding a batch's offset and leader epoch, which Kafka's checksum leaves out.
//!
//! Most batches follow from the one before, which tells if either has rotted. The others are
//! *turns*: they come after a gap, or begin an epoch. On disk, a turn's checksum is masked with one
//! of those two fields. Unguarded, a flipped bit could win an election by log for a short replica.

use std::borrow::Cow;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, batches};

pub(crate) const CHECKSUM_AT: usize = 17;

pub(crate) fn is_turn(header: &BatchHeader, end: Offset, last_epoch: Option<LeaderEpoch>) -> bool {
    (header.base_offset, header.leader_epoch) != (end, last_epoch.unwrap_or_default())
}

/// Masks the checksum of the batch that `bytes` start with, or unmasks it.
pub(crate) fn toggle_mask(bytes: &mut [u8], header: &BatchHeader) {
    toggle_mask_at(bytes, header.base_offset, header.leader_epoch);
}

pub(crate) fn toggle_mask_at(bytes: &mut [u8], base: Offset, epoch: LeaderEpoch) {
    let place = [&base.0.to_be_bytes()[..], &epoch.0.to_be_bytes()].concat();
    let mask = crc_fast::crc32_iscsi(&place).max(1).to_be_bytes();
    bytes[CHECKSUM_AT..].iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// Whole batches as they are stored. They are copied only if there is a turn among them.
pub(crate) fn masked(
    bytes: &[u8],
    mut end: Offset,
    mut epoch: Option<LeaderEpoch>,
) -> Cow<'_, [u8]> {
    let (mut stored, mut at) = (Cow::Borrowed(bytes), 0);
    for (header, _) in batches(bytes).map(|it| it.expect("the batches have been checked")) {
        if is_turn(&header, end, epoch) {
            toggle_mask(&mut stored.to_mut()[at..], &header);
        }
        (end, epoch, at) = (header.end_offset(), Some(header.leader_epoch), at + header.size_bytes);
    }
    stored
}
