//! CRC masking, which protects a batch's base offset and leader epoch. Kafka's checksum covers
//! neither field.
//!
//! Most batches start where the previous batch ends and have the same epoch, so a reader can verify
//! both fields against that batch. The exceptions are a batch after an offset gap and the first
//! batch of an epoch. On disk, the CRC of such a batch is XORed with a CRC of the two fields.
//!
//! Without this protection, a flipped bit could make a short log look like the longest, and win an
//! election that compares logs.

use std::borrow::Cow;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, batches};

/// The position of the CRC in a batch header, in bytes.
pub(crate) const CRC_POSITION: usize = 17;

/// Whether the batch's offset or epoch does not follow from the previous batch, which ended at
/// `end` in `last_epoch`.
pub(crate) fn needs_mask(
    header: &BatchHeader,
    end: Offset,
    last_epoch: Option<LeaderEpoch>,
) -> bool {
    (header.base_offset, header.leader_epoch) != (end, last_epoch.unwrap_or_default())
}

/// Masks or unmasks the CRC of the batch at the start of `bytes`.
pub(crate) fn toggle_mask(bytes: &mut [u8], header: &BatchHeader) {
    toggle_mask_at(bytes, header.base_offset, header.leader_epoch);
}

pub(crate) fn toggle_mask_at(bytes: &mut [u8], base_offset: Offset, epoch: LeaderEpoch) {
    let fields = [&base_offset.0.to_be_bytes()[..], &epoch.0.to_be_bytes()].concat();
    let mask = crc_fast::crc32_iscsi(&fields).max(1).to_be_bytes();
    bytes[CRC_POSITION..].iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// Returns whole batches as they are stored on disk. The bytes are copied only if a batch needs a
/// mask.
pub(crate) fn mask_batches(
    bytes: &[u8],
    mut end: Offset,
    mut epoch: Option<LeaderEpoch>,
) -> Cow<'_, [u8]> {
    let mut stored = Cow::Borrowed(bytes);
    let mut position = 0;
    for batch in batches(bytes) {
        let (header, _) = batch.expect("the batches have been checked");
        if needs_mask(&header, end, epoch) {
            toggle_mask(&mut stored.to_mut()[position..], &header);
        }
        end = header.end_offset();
        epoch = Some(header.leader_epoch);
        position += header.size_bytes;
    }
    stored
}
