//! Telling a single flipped bit from a torn write.
//!
//! If exactly one bit of a batch has flipped, the CRC shows which. Heavier corruption can look like
//! one flipped bit, in up to one case in 500 for a batch of 1 MiB. Recovery therefore uses the
//! result only to learn what the batch's header said, and never serves its records.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, verify_crc};

use crate::crc_mask::{CRC_POSITION, needs_mask, toggle_mask, toggle_mask_at};

/// The CRC covers the bytes from this position on.
const CRC_COVERAGE_START: usize = CRC_POSITION + 4;
const CRC32C_POLYNOMIAL: u32 = 0x82F6_3B78;

/// Returns each valid batch that differs from `stored` in one bit. The previous batch ended at
/// `end`, and had `epoch` if that is known.
///
/// There can be two results. A flipped bit in the offset or the epoch changes a masked CRC in the
/// same way as a flipped bit in the batch's last twelve bytes.
pub(crate) fn undo_flipped_bit(
    stored: &[u8],
    end: Offset,
    epoch: Option<LeaderEpoch>,
) -> Vec<(BatchHeader, Vec<u8>)> {
    let Some(stored_header) = stored.first_chunk::<HEADER_BYTES>() else { return Vec::new() };
    let computed = crc_fast::crc32_iscsi(&stored[CRC_COVERAGE_START..]);
    let checksum_of = |header: &[u8]| {
        u32::from_be_bytes(*header[CRC_POSITION..].first_chunk().expect("a header has a checksum"))
    };
    let mut unmasked = *stored_header;
    toggle_mask_of_stored(&mut unmasked);
    let covered_bits = [checksum_of(stored_header), checksum_of(&unmasked)]
        .map(|stated| flipped_covered_bit(stated ^ computed, stored.len()));

    // A torn write leaves zeros up to its end, so a difference in trailing zeros does not count as
    // a flipped bit.
    let zeros_from = stored.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let bits = (0..8 * CRC_COVERAGE_START).chain(covered_bits.into_iter().flatten());
    let undo = |bit: usize| {
        let mut header_bytes = *stored_header;
        if let Some(byte) = header_bytes.get_mut(bit / 8) {
            *byte ^= 1 << (bit % 8);
        }
        let header = BatchHeader::parse(&header_bytes).ok()?;
        let follows = header.base_offset >= end && Some(header.leader_epoch) >= epoch;
        if header.size_bytes != stored.len() || !follows {
            return None;
        }
        let mut batch = stored.to_vec();
        batch[bit / 8] ^= 1 << (bit % 8);
        if verify_crc(&batch).is_ok() {
            let must_be_masked = needs_mask(&header, end, epoch.or(Some(header.leader_epoch)));
            return (!must_be_masked).then_some((header, batch));
        }
        toggle_mask(&mut batch, &header);
        verify_crc(&batch).is_ok().then_some((header, batch))
    };
    bits.filter(|bit| bit / 8 < zeros_from || bit / 8 == stored.len() - 1)
        .filter_map(undo)
        .collect()
}

/// Toggles the mask without parsing the header, because the flipped bit may be in the header.
fn toggle_mask_of_stored(header: &mut [u8; HEADER_BYTES]) {
    let base_offset =
        i64::from_be_bytes(*header.first_chunk().expect("a header starts with its offset"));
    let epoch = i32::from_be_bytes(*header[12..].first_chunk().expect("a header has an epoch"));
    toggle_mask_at(header, Offset(base_offset), LeaderEpoch(epoch));
}

/// Returns the bit whose flip changes the CRC by `error`. A CRC is linear, so that change depends
/// only on the bit's distance from the end.
fn flipped_covered_bit(error: u32, size_bytes: usize) -> Option<usize> {
    let mut error_of_bit = CRC32C_POLYNOMIAL;
    for bit in (8 * CRC_COVERAGE_START..8 * size_bytes).rev() {
        if error_of_bit == error {
            return Some(bit);
        }
        error_of_bit = (error_of_bit >> 1) ^ (CRC32C_POLYNOMIAL * (error_of_bit & 1));
    }
    None
}
