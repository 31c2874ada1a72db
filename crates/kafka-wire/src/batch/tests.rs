use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::records as theirs;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::header::{flag, position, set_field, write_crc};
use super::summary::scan_record;
use super::*;
use crate::compression::{DecompressError, Decompressor};
use crate::varint;

type Data = Option<Vec<u8>>;
/// A timestamp, a key, a value and headers.
type OwnedRecord = (i64, Data, Data, Vec<(String, Data)>);

fn any_records() -> impl Strategy<Value = Vec<OwnedRecord>> {
    let data = || option::of(vec(any::<u8>(), 0..200));
    let headers = vec(data(), 0..3).prop_map(|values| {
        values.into_iter().enumerate().map(|(index, value)| (format!("h{index}"), value)).collect()
    });
    vec((0..1_i64 << 30, data(), data(), headers), 1..8)
}

fn build(codec: Codec, records: &[OwnedRecord]) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    for (timestamp, key, value, headers) in records {
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect();
        let (key, value) = (key.as_deref(), value.as_deref());
        builder.record_with_headers(Timestamp(*timestamp), key, value, &headers);
    }
    builder.codec(codec);
    builder
}

fn read(batch: &[u8]) -> Vec<OwnedRecord> {
    let mut records = Records::new(batch, usize::MAX).unwrap();
    let mut all = Vec::new();
    while let Some(Record { timestamp, key, value, headers, .. }) = records.next_record().unwrap() {
        let owned = |data: Option<&[u8]>| data.map(<[u8]>::to_vec);
        let headers =
            headers.map(|(name, value)| (String::from_utf8(name.to_vec()).unwrap(), owned(value)));
        all.push((timestamp.0, owned(key), owned(value), headers.collect()));
    }
    all
}

fn with_timestamps(codec: Codec, timestamps: &[i64]) -> BatchBuilder {
    let records: Vec<_> =
        timestamps.iter().map(|&timestamp| (timestamp, None, Some(vec![b'v']), vec![])).collect();
    build(codec, &records)
}

/// Two records of eight bytes each: length, attributes, time, offset, key, value (two), headers.
fn two_records() -> BytesMut {
    with_timestamps(Codec::None, &[10, 20]).build()
}

/// Returns `batch` with a field replaced and the checksum fixed, as a faulty producer would send
/// it.
fn with_field<const N: usize>(mut batch: BytesMut, start: usize, value: [u8; N]) -> BytesMut {
    set_field(&mut batch, start, value);
    write_crc(&mut batch);
    batch
}

fn with_count(batch: BytesMut, count: i32) -> BytesMut {
    let batch = with_field(batch, position::LAST_OFFSET_DELTA, (count - 1).to_be_bytes());
    with_field(batch, position::RECORD_COUNT, count.to_be_bytes())
}

#[track_caller]
fn rejection(batch: BytesMut, limits: BatchLimits) -> BatchError {
    CheckedBatch::check(batch, &limits).unwrap_err()
}

fn stored(batch: BytesMut, limits: BatchLimits) -> Bytes {
    let checked = CheckedBatch::check(batch, &limits).unwrap();
    let header = *checked.header();
    let assigned = checked.assign_offsets(Offset(100), LeaderEpoch(7));
    let expected = BatchHeader { base_offset: Offset(100), leader_epoch: LeaderEpoch(7), ..header };
    assert_eq!(BatchHeader::parse(&assigned), Ok(expected));
    verify_crc(&assigned).unwrap();
    assigned
}

proptest! {
    #[test]
    fn a_good_batch_is_stored_as_sent(records in any_records(), codec in select(&Codec::ALL[..])) {
        let builder = build(codec, &records);
        let sent = builder.build();
        let address = sent.as_ptr();
        let batch = stored(sent, BatchLimits::NONE);
        prop_assert_eq!(batch.as_ptr(), address);
        prop_assert_eq!(&batch, &builder.build_at(Offset(100), LeaderEpoch(7)));
        prop_assert_eq!(read(&batch), records);
    }

    #[test]
    fn another_implementation_reads_ours_and_we_read_its(records in any_records()) {
        let mut ours = build(Codec::None, &records).producer(9, 2, 40).build().freeze();
        let decoded = theirs::RecordBatchDecoder::decode(&mut ours).unwrap().records;
        let first = &decoded[0];
        prop_assert_eq!((first.producer_id, first.producer_epoch, first.sequence), (9, 2, 40));

        let options =
            theirs::RecordEncodeOptions { version: 2, compression: theirs::Compression::None };
        let mut encoded = BytesMut::new();
        theirs::RecordBatchEncoder::encode(&mut encoded, &decoded, &options).unwrap();
        prop_assert_eq!(read(&stored(encoded, BatchLimits::NONE)), records);
    }

    #[test]
    fn scanning_a_record_agrees_with_parsing_it(
        records in any_records(),
        corruption in vec((any::<Index>(), 0..6_u8), 0..3),
    ) {
        let mut batch = build(Codec::None, &records[..1]).build();
        let mut record = &batch[HEADER_BYTES..];
        let size_bytes = varint::take_int(&mut record).unwrap() as usize;
        let start = batch.len() - size_bytes;
        for (index, byte) in corruption {
            *index.get_mut(&mut batch[start..]) = byte;
        }
        let parsed = Records::new(&batch, 0).unwrap().next_summary().ok().flatten();
        let followed = [&batch[start..], &[0; 20]].concat();
        let mut decompressor = Decompressor::new(Codec::None, &followed, usize::MAX);
        let scanned = scan_record(&BatchHeader::parse(&batch).unwrap(), &mut decompressor, size_bytes);
        prop_assert_eq!(scanned, Ok(parsed));
    }

    #[test]
    fn whatever_passes_the_check_can_be_read(
        records in any_records(),
        codec in select(&Codec::ALL[..]),
        corruption in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut batch = build(codec, &records).build();
        for (index, byte) in corruption {
            *index.get_mut(&mut batch) = byte;
        }
        write_crc(&mut batch);
        if let Ok(checked) = CheckedBatch::check(batch, &BatchLimits::NONE) {
            let header = *checked.header();
            let batch = checked.assign_offsets(Offset(0), LeaderEpoch(0));
            let mut records = Records::new(&batch, usize::MAX).unwrap();
            for offset in 0..=header.last_offset().0 {
                let record = records.next_record().unwrap().unwrap();
                prop_assert_eq!(record.offset, Offset(offset));
                prop_assert!(record.timestamp <= header.max_timestamp);
            }
        }
    }
}

#[test]
fn each_invalid_batch_gets_its_error_and_its_code() {
    use BatchError::*;
    let short = |needed_bytes, present_bytes| Truncated { needed_bytes, present_bytes };
    let count = |record_count, last_offset_delta| Count { record_count, last_offset_delta };
    let attributes =
        |bits: i16| with_field(two_records(), position::ATTRIBUTES, bits.to_be_bytes());
    let second =
        |byte: usize, value: u8| with_field(two_records(), HEADER_BYTES + 8 + byte, [value]);
    let invalid = [
        (BytesMut::new(), short(61, 0)),
        (two_records().split_to(76), short(77, 76)),
        (with_field(two_records(), position::MAGIC, [1]).split_to(35), Magic(1)),
        ([two_records(), two_records()].concat()[..].into(), NotOneBatch(77)),
        (
            with_field(two_records(), position::BASE_OFFSET, 5_i64.to_be_bytes()),
            BaseOffset(Offset(5)),
        ),
        (
            with_field(two_records(), position::BASE_OFFSET, i64::MAX.to_be_bytes()),
            BaseOffset(Offset(i64::MAX)),
        ),
        (BatchBuilder::new().build(), count(0, -1)),
        (with_field(two_records(), position::RECORD_COUNT, 3_i32.to_be_bytes()), count(3, 1)),
        (
            with_field(two_records(), position::RECORD_COUNT, i32::MIN.to_be_bytes()),
            count(i32::MIN, 1),
        ),
        (with_count(two_records(), i32::MAX), Record { record: 2 }),
        (with_count(two_records(), 1), BytesAfterRecords { record_count: 1 }),
        (with_count(with_timestamps(Codec::Lz4, &[1, 2]).build(), 3), Record { record: 2 }),
        (
            with_count(with_timestamps(Codec::Zstd, &[1, 2]).build(), 1),
            BytesAfterRecords { record_count: 1 },
        ),
        (attributes(flag::CONTROL), Control),
        (attributes(flag::TRANSACTIONAL), TransactionWithoutProducer),
        (with_timestamps(Codec::None, &[1]).producer(1, 0, -1).build(), Sequence(-1)),
        // Varints are zigzag-coded: 2 is 1, and 1 is -1.
        (second(0, 16), Record { record: 1 }),
        (second(0, 1), Record { record: 1 }),
        (second(3, 0), OffsetDelta { record: 1, offset_delta: 0 }),
        (second(4, 3), Record { record: 1 }),
        (second(5, 6), Record { record: 1 }),
        (second(7, 1), Record { record: 1 }),
        (second(7, 2), Record { record: 1 }),
    ];
    let others = [
        (
            with_field(two_records(), position::LENGTH, (-1_i32).to_be_bytes()),
            Length(-1),
            Code::CorruptMessage,
        ),
        (
            with_field(two_records(), position::LENGTH, 48_i32.to_be_bytes()),
            Length(48),
            Code::CorruptMessage,
        ),
        (with_field(two_records(), position::MAGIC, [3]), Magic(3), Code::CorruptMessage),
        (attributes(5), UnknownCodec(5), Code::UnsupportedCompressionType),
    ];
    let invalid = invalid.map(|(batch, error)| (batch, error, Code::InvalidRecord));
    for (batch, error, code) in invalid.into_iter().chain(others) {
        assert_eq!(rejection(batch, BatchLimits::NONE), error);
        assert_eq!(error.code(), code, "{error}");
    }
}

#[test]
fn the_checksum_covers_the_last_byte() {
    let mut batch = two_records();
    *batch.last_mut().unwrap() ^= 1;
    assert!(matches!(verify_crc(&batch), Err(BatchError::Crc { .. })));
    assert_eq!(rejection(batch, BatchLimits::NONE).code(), Code::CorruptMessage);
}

#[test]
fn size_limits_are_inclusive() {
    stored(two_records(), BatchLimits { max_batch_bytes: 77, ..BatchLimits::NONE });
    let error = rejection(two_records(), BatchLimits { max_batch_bytes: 76, ..BatchLimits::NONE });
    assert_eq!(error, BatchError::TooLarge { size_bytes: 77, max_bytes: 76 });
    for &codec in &Codec::ALL[1..] {
        let batch = with_timestamps(codec, &[10, 20]).build();
        stored(batch.clone(), BatchLimits { max_decompressed_bytes: 16, ..BatchLimits::NONE });
        let error =
            rejection(batch, BatchLimits { max_decompressed_bytes: 15, ..BatchLimits::NONE });
        assert_eq!(error, DecompressError::TooLarge { max_bytes: 15 }.into());
        assert_eq!(error.code(), Code::MessageTooLarge);
    }
}

#[test]
fn records_may_straddle_and_exceed_the_decompression_window() {
    let sizes = [70_000, 1, 300_000].into_iter().chain([997; 300]);
    let records: Vec<_> = sizes
        .enumerate()
        .map(|(index, size)| (0, None, Some(vec![index as u8; size]), vec![]))
        .collect();
    for codec in Codec::ALL {
        assert!(
            read(&stored(build(codec, &records).build(), BatchLimits::NONE)) == records,
            "{codec}"
        );
    }
}

fn named(error: &BatchError) -> &[(i32, RecordFault)] {
    let BatchError::InvalidRecords(invalid) = error else { panic!("{error} names no records") };
    invalid.records()
}

#[test]
fn a_large_compressed_record_is_checked_without_being_held() {
    for &codec in &Codec::ALL[1..] {
        let batch = build(codec, &[(0, None, Some(vec![0; 1 << 20]), vec![])]).build();
        let error =
            rejection(batch.clone(), BatchLimits { require_keys: true, ..BatchLimits::NONE });
        assert_eq!(named(&error), [(0, RecordFault::MissingKey)]);
        // This thread's next decompressor inherits the window that the check used.
        let held_bytes = Decompressor::new(codec, &[], 0).held_bytes();
        assert!((1..256 << 10).contains(&held_bytes), "{codec} held {held_bytes} bytes");
    }
}

#[test]
fn keys_and_zstd_follow_the_limits() {
    let keys = BatchLimits { require_keys: true, ..BatchLimits::NONE };
    let mut builder = BatchBuilder::new();
    stored(builder.record(Timestamp(0), Some(b""), None).build(), keys);
    let error = rejection(builder.record(Timestamp(0), None, None).build(), keys);
    assert_eq!(error.code(), Code::InvalidRecord);
    assert_eq!(named(&error), [(1, RecordFault::MissingKey)]);

    let error =
        rejection(builder.codec(Codec::Zstd).build(), BatchLimits { allow_zstd: false, ..keys });
    assert_eq!(error.code(), Code::UnsupportedCompressionType);
}

#[test]
fn timestamps_are_bounded_unless_absent_or_replaced() {
    let limits = BatchLimits {
        now: Timestamp(1000),
        timestamp_before_max_ms: 100,
        timestamp_after_max_ms: 10,
        ..BatchLimits::NONE
    };
    stored(with_timestamps(Codec::None, &[900, 1010, -1]).build(), limits);
    for outside in [899, 1011, i64::MIN, i64::MAX] {
        let batch = with_timestamps(Codec::None, &[1000, outside]).build();
        let error = rejection(batch.clone(), limits);
        assert_eq!(error.code(), Code::InvalidTimestamp);
        assert_eq!(named(&error), [(1, RecordFault::Timestamp)]);
        let batch = stored(batch, BatchLimits { log_append_time: true, ..limits });
        assert_eq!(read(&batch).iter().map(|record| record.0).collect::<Vec<_>>(), [1000, 1000]);
    }
}

#[test]
fn every_invalid_record_is_named_up_to_a_limit() {
    use RecordFault::{MissingKey, Timestamp as TooLate};
    let limits =
        BatchLimits { require_keys: true, timestamp_after_max_ms: 10, ..BatchLimits::NONE };
    let mut builder = BatchBuilder::new();
    let key = Some(&b"k"[..]);
    for (time, key) in [(0, None), (0, key), (11, key), (12, None), (13, key), (0, key)] {
        builder.record(Timestamp(time), key, None);
    }
    let error = rejection(builder.build(), limits);
    assert_eq!(named(&error), [(0, MissingKey), (2, TooLate), (3, MissingKey), (4, TooLate)]);
    assert_eq!(error.code(), Code::InvalidTimestamp);
    assert!(error.to_string().starts_with("record 2 has the timestamp 11, outside "), "{error}");

    for _ in 0..MAX_NAMED_RECORDS {
        builder.record(Timestamp(0), None, None);
    }
    assert_eq!(named(&rejection(builder.build(), limits)).len(), MAX_NAMED_RECORDS);
}

#[test]
fn fields_that_the_broker_determines_are_recomputed() {
    let honest = stored(two_records(), BatchLimits::NONE);
    let flagged =
        with_field(two_records(), position::ATTRIBUTES, flag::LOG_APPEND_TIME.to_be_bytes());
    for batch in [
        with_field(two_records(), position::MAX_TIMESTAMP, (-1_i64).to_be_bytes()),
        with_field(two_records(), position::ATTRIBUTES, flag::DELETE_HORIZON.to_be_bytes()),
        with_field(flagged.clone(), position::MAX_TIMESTAMP, 999_i64.to_be_bytes()),
    ] {
        assert_eq!(stored(batch, BatchLimits::NONE), honest);
    }
    let error = rejection(flagged, BatchLimits { log_append_time: true, ..BatchLimits::NONE });
    assert_eq!(error, BatchError::TimestampType);
}

#[test]
fn a_search_by_time_finds_the_first_match_and_not_the_nearest() {
    for codec in Codec::ALL {
        let batch = with_timestamps(codec, &[10, 30, 20]).build_at(Offset(5), LeaderEpoch(0));
        let find = |target| {
            let found = first_record_at_or_after(&batch, Timestamp(target), Offset(0)).unwrap();
            found.map(|(offset, timestamp)| (offset.0, timestamp.0))
        };
        assert_eq!([10, 20, 30, 31].map(find), [Some((5, 10)), Some((6, 30)), Some((6, 30)), None]);
    }
}

#[test]
fn iteration_stops_at_a_partial_batch_and_reports_a_bad_one_once() {
    let mut bytes = [two_records(), two_records(), two_records()].concat();
    let mut whole = batches(&bytes[..bytes.len() - 1]);
    assert_eq!(
        whole.by_ref().map(|batch| batch.unwrap().1).collect::<Vec<_>>(),
        [two_records(), two_records()]
    );
    assert_eq!(whole.rest().len(), 76);

    bytes[77 + position::MAGIC] = 9;
    let errors: Vec<_> = batches(&bytes).map(Result::err).collect();
    assert_eq!(errors, [None, Some(BatchError::Magic(9))]);
}

#[test]
fn sequences_wrap_to_zero() {
    let last = |base| {
        let batch = with_timestamps(Codec::None, &[0, 0, 0]).producer(1, 0, base).build();
        BatchHeader::parse(&batch).unwrap().last_sequence()
    };
    assert_eq!([-1, 0, i32::MAX - 2, i32::MAX - 1, i32::MAX].map(last), [-1, 2, i32::MAX, 0, 1]);
}

#[test]
fn a_large_batch_is_rewritten_from_the_heads_of_its_records() {
    let large = |byte| Some(vec![byte; 700_000]);
    let headers = || vec![("h".to_owned(), Some(vec![9]))];
    let all: [OwnedRecord; 5] = [
        (5, Some(vec![1]), large(1), headers()),
        (9, Some(vec![2]), large(2), headers()),
        (6, large(3), None, headers()),
        (7, Some(vec![4]), Some(vec![4]), headers()),
        (8, None, large(5), headers()),
    ];
    let contents = |batch: &[u8]| {
        let mut records = Records::stored(batch).unwrap();
        let mut found = Vec::new();
        while let Some(record) = records.next_record().unwrap() {
            found.push((record.offset.0, record.encoded.to_vec()));
        }
        found
    };
    for (from, to) in Codec::ALL.into_iter().zip(Codec::ALL.into_iter().cycle().skip(1)) {
        let batch = build(from, &all).build();
        let keep = |head: &Record<'_>| {
            let (_, key, value, _) = &all[head.offset.0 as usize];
            assert_eq!((head.key, head.value.is_some()), (key.as_deref(), value.is_some()));
            head.offset.0 != 1
        };
        let rewritten = rewrite(&batch, to, keep).unwrap();
        let header = BatchHeader::parse(&rewritten).unwrap();
        assert_eq!((header.codec, header.record_count, header.max_timestamp.0), (to, 4, 8));
        let mut expected = contents(&batch);
        expected.remove(1);
        assert!(contents(&rewritten) == expected, "from {from} to {to}");
    }
}

#[test]
fn recompression_stops_at_the_limit() {
    let batch = build(Codec::Zstd, &[(0, None, Some(vec![0; 3 << 20]), Vec::new())]).build();
    let checked = CheckedBatch::check(batch, &BatchLimits::NONE).unwrap();
    let rejected = checked.recompress(Codec::None, 1 << 20).unwrap_err();
    assert_eq!(rejected, BatchError::TooLargeRecompressed { max_bytes: 1 << 20 });
    assert_eq!(rejected.code(), Code::MessageTooLarge);
}

#[test]
fn the_working_memory_is_known_before_anything_is_decompressed() {
    use crate::compression::working_bytes;
    // Frames without a stated size and with one empty block, whose histories are 1 KiB and 128 MiB.
    let frame = |window| [0x28, 0xb5, 0x2f, 0xfd, 0, window, 1, 0, 0];
    assert_eq!(working_bytes(Codec::Zstd, &frame(0)), 1 << 10);
    assert_eq!(working_bytes(Codec::Zstd, &[frame(0), frame(17 << 3)].concat()), 128 << 20);
    let zeros = vec![0; 100_000];
    assert_eq!(working_bytes(Codec::Zstd, &zstd::bulk::compress(&zeros, 3).unwrap()), 100_000);
    let raw = snap::raw::Encoder::new().compress_vec(&zeros).unwrap();
    assert_eq!(working_bytes(Codec::Snappy, &raw), 100_000);
    for (codec, block_bytes) in [(Codec::Snappy, 32 << 10), (Codec::Lz4, 64 << 10)] {
        let mut framed = BytesMut::new();
        crate::compression::compress(codec, &zeros, &mut framed);
        assert_eq!(working_bytes(codec, &framed), block_bytes);
    }
}
