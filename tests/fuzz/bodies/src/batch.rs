//! Fuzzes record batches: validation, reading the records, every codec, and rewriting.

use bytes::BytesMut;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::*;
use millrace_kafka_wire::compression::compress;

use crate::script::Script;

const MAX_OUTPUT_BYTES: usize = 1 << 20;

type OwnedRecord = (Offset, Timestamp, Vec<Option<Vec<u8>>>);

/// Returns whether the batch passes a producer's check.
pub fn run(input: &[u8]) -> bool {
    let mut script = Script(input);
    let choice = script.byte();
    let [codec, new_codec] = [choice % 5, choice / 5 % 5].map(|id| Codec::ALL[usize::from(id)]);
    let batch = edited_batch(codec, &mut script);

    let stored = read(&batch);
    if let Ok(header) = BatchHeader::parse(&batch) {
        if let Ok(records) = &stored {
            TransactionMarker::read(&header, &batch);
            let is_kept = |offset: Offset| offset.0 % 3 != i64::from(choice / 25 % 4);
            let rewritten = rewrite(&batch, new_codec, |record| is_kept(record.offset))
                .expect("a readable batch can be rewritten");
            assert_eq!(verify_crc(&rewritten), Ok(()));
            let kept = records.iter().filter(|(offset, ..)| is_kept(*offset)).cloned().collect();
            assert_eq!(read(&rewritten), Ok(kept));
        }
        assert!(batches(&batch).count() <= batch.len() / HEADER_BYTES);
    }

    let limits = BatchLimits { max_decompressed_bytes: MAX_OUTPUT_BYTES, ..BatchLimits::NONE };
    let Ok(checked) = CheckedBatch::check(batch, &limits) else { return false };
    assert!(stored.is_ok(), "the check passed what cannot be read: {stored:?}");
    let assigned = checked.assign_offsets(Offset(0), LeaderEpoch(1));
    assert_eq!(verify_crc(&assigned), Ok(()));
    let records = read(&assigned).expect("a checked batch is readable");
    assert!(records.iter().map(|(offset, ..)| offset.0).eq(0..records.len() as i64));
    let newest = records
        .iter()
        .rev()
        .map(|&(offset, timestamp, _)| (offset, timestamp))
        .max_by_key(|&(_, timestamp)| timestamp);
    let newest = newest.expect("a batch has a record");
    assert_eq!(first_record_at_or_after(&assigned, newest.1, Offset(0)), Ok(Some(newest)));
    true
}

/// Returns a batch that was edited before or after compression. Most get a correct length and
/// checksum.
fn edited_batch(codec: Codec, script: &mut Script<'_>) -> BytesMut {
    let choice = script.byte();
    // Past 64 KiB a compressed record is checked by other code.
    let value = vec![b'v'; if choice >> 3 == 31 { 70_000 } else { 40 }];
    let mut builder = BatchBuilder::new();
    builder.record(Timestamp(5), Some(b"key"), None);
    builder.record_with_headers(Timestamp(3), None, Some(&value), &[("h", Some(b"1")), ("", None)]);
    let plain = builder.producer(7, 1, 0).record(Timestamp(900), Some(b""), Some(b"last")).build();
    let mut header = plain[..HEADER_BYTES].to_vec();
    let mut body = plain[HEADER_BYTES..].to_vec();
    header[22] = codec as u8;

    if choice & 1 == 0 {
        script.edit(&mut [&mut body, &mut header]);
    }
    let mut compressed = BytesMut::new();
    compress(codec, &body, &mut compressed);
    let mut body = compressed.to_vec();
    script.edit(&mut [&mut body, &mut header]);

    let mut batch = BytesMut::from(&[header, body].concat()[..]);
    if choice & 6 != 6 && batch.len() >= HEADER_BYTES {
        let length = batch.len() as u32 - 12;
        let crc = crc_fast::crc32_iscsi(&batch[21..]);
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
    }
    batch
}

fn read(batch: &[u8]) -> Result<Vec<OwnedRecord>, BatchError> {
    let mut records = Records::new(batch, MAX_OUTPUT_BYTES)?;
    let mut decoded = Vec::new();
    while let Some(record) = records.next_record()? {
        let headers = record.headers.flat_map(|(name, value)| [Some(name), value]);
        let fields = [record.key, record.value].into_iter().chain(headers);
        decoded.push((
            record.offset,
            record.timestamp,
            fields.map(|field| field.map(Vec::from)).collect(),
        ));
    }
    Ok(decoded)
}

#[test]
fn seeded() {
    crate::script::run_seeded(3000, 12, run);
}
