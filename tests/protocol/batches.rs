//! Which batches Produce accepts, and what Fetch returns for them.

use bytes::BytesMut;
use kafka_protocol::ResponseError::*;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, BatchHeader, Codec, HEADER_BYTES, verify_crc};

use crate::rig::{Cluster, batch, now, rewrite, sequenced, timed, to_result, values};

pub(crate) const ATTRIBUTES_AT: usize = 21;
const MAGIC_AT: usize = 16;
const LAST_OFFSET_DELTA_AT: usize = 23;
const MAX_TIMESTAMP_AT: usize = 35;
const RECORD_COUNT_AT: usize = 57;

/// An uncompressed batch with its records replaced by their compressed form.
pub(crate) fn compressed_by(
    mut batch: BytesMut,
    codec: Codec,
    compress: impl FnOnce(&[u8]) -> Vec<u8>,
) -> BytesMut {
    let records = batch.split_off(HEADER_BYTES);
    batch.extend(compress(&records));
    rewrite(batch, ATTRIBUTES_AT, &[0, codec as u8])
}

#[test]
fn each_codec_is_stored_as_sent_with_keys_headers_and_timestamps() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let now = now();
    let large = "compressible ".repeat(20_000);
    let headers = [("same", Some(&b"1"[..])), ("same", None), ("", Some(&b""[..]))];
    let mut builder = BatchBuilder::new();
    builder
        .record_with_headers(now, Some(b"key"), Some(large.as_bytes()), &headers)
        .record(Timestamp(now.0 - 5000), Some(b"\xff\x00"), None)
        .record(Timestamp(now.0 + 5000), Some(b""), Some(b""))
        .record(Timestamp(-1), None, None);
    for codec in Codec::ALL {
        let base = partition.produce(builder.codec(codec).build()).unwrap();
        let expected = builder.build_at(Offset(base), LeaderEpoch(partition.leader_epoch));
        assert!(partition.fetch(base).records == Some(expected), "{codec}");
    }
}

#[test]
fn snappy_may_be_raw_as_librdkafka_sends_it() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let raw = |records: &[u8]| snap::raw::Encoder::new().compress_vec(records).unwrap();
    let sent = compressed_by(batch(&["a", "b"]), Codec::Snappy, raw);
    assert_eq!(partition.produce(sent.clone()), Ok(0));
    let data = partition.fetch(0);
    assert_eq!(values(&data), ["a", "b"]);
    assert_eq!(data.records.unwrap()[MAGIC_AT..], sent[MAGIC_AT..]);
}

#[test]
fn zstd_needs_produce_version_7() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let request = partition.produce_request(timed(&[now().0]).codec(Codec::Zstd).build());
    assert_eq!(partition.produce_in(6, &request), Err(UnsupportedCompressionType));
    assert_eq!(partition.produce_in(7, &request), Ok(0));
}

#[test]
fn a_bad_batch_costs_only_its_own_request() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let pair = || batch(&["a", "b"]);
    let with_record_count = |count: i32| {
        let batch = rewrite(pair(), LAST_OFFSET_DELTA_AT, &(count - 1).to_be_bytes());
        rewrite(batch, RECORD_COUNT_AT, &count.to_be_bytes())
    };
    let mut flipped = pair();
    flipped[HEADER_BYTES + 6] ^= 1;
    let cases = [
        ("a flipped bit", flipped, CorruptMessage),
        ("a negative length", rewrite(pair(), 8, &[0xff; 4]), CorruptMessage),
        ("a future format", rewrite(pair(), MAGIC_AT, &[3]), CorruptMessage),
        ("an old format", rewrite(pair(), MAGIC_AT, &[1]), InvalidRecord),
        ("no bytes", BytesMut::new(), InvalidRecord),
        ("half a batch", pair().split_to(70), InvalidRecord),
        ("two batches", [pair(), pair()].concat()[..].into(), InvalidRecord),
        ("no records", batch(&[]), InvalidRecord),
        ("a base offset", rewrite(pair(), 0, &5_i64.to_be_bytes()), InvalidRecord),
        (
            "a wrong last offset",
            rewrite(pair(), LAST_OFFSET_DELTA_AT, &[0, 0, 0, 9]),
            InvalidRecord,
        ),
        ("more records than stated", with_record_count(1), InvalidRecord),
        ("fewer records than stated", with_record_count(3), InvalidRecord),
        ("a record past the end", rewrite(pair(), HEADER_BYTES, &[100]), InvalidRecord),
        ("a value past its record", rewrite(pair(), HEADER_BYTES + 5, &[8]), InvalidRecord),
        ("a control batch", rewrite(pair(), ATTRIBUTES_AT, &[0, 0x20]), InvalidRecord),
        ("a producer without a sequence", sequenced((7, 0, -1), &["a"]), InvalidRecord),
    ];
    for (offset, (case, bytes, error)) in (0..).zip(cases) {
        assert_eq!(partition.produce(bytes), Err(error), "{case}");
        assert_eq!(partition.produce(batch(&[case])), Ok(offset), "after {case}");
    }
}

#[test]
fn the_size_limit_is_the_topics_and_applies_after_compression() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition_with(&[("max.message.bytes", "1000")]);
    let fits = batch(&[&"x".repeat(930)]);
    assert_eq!(fits.len(), 1000);
    assert_eq!(partition.produce(fits), Ok(0));
    assert_eq!(partition.produce(batch(&[&"x".repeat(931)])), Err(MessageTooLarge));
    let mut dense = BatchBuilder::new();
    dense.codec(Codec::Gzip).record(now(), None, Some(&[0; 100_000]));
    assert_eq!(partition.produce(dense.build()), Ok(1));
}

#[test]
fn the_default_size_limit_is_a_mebibyte_and_twelve_bytes() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let value = "x".repeat((1 << 20) + 12 - 72);
    assert_eq!(partition.produce(batch(&[&format!("{value}x")])), Err(MessageTooLarge));
    assert_eq!(partition.produce(batch(&[&value])), Ok(0));
    assert!(partition.contents() == [value]);
}

#[test]
fn the_maximum_timestamp_is_recomputed() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition();
    let now = now().0;
    for (codec, stated) in [(Codec::None, -1), (Codec::Lz4, now + 999)] {
        let mut builder = timed(&[now, now + 2, now + 1]);
        let wrong = rewrite(builder.codec(codec).build(), MAX_TIMESTAMP_AT, &stated.to_be_bytes());
        let base = partition.produce(wrong).unwrap();
        let correct = builder.build_at(Offset(base), LeaderEpoch(partition.leader_epoch));
        assert_eq!(partition.fetch(base).records, Some(correct));
    }
}

#[test]
fn log_append_time_replaces_the_producers() {
    let cluster = Cluster::any();
    let mut partition = cluster.partition_with(&[("message.timestamp.type", "LogAppendTime")]);
    let before = now();
    let request = partition.produce_request(timed(&[1, i64::MAX / 2]).codec(Codec::Gzip).build());
    let appended = Timestamp(partition.produce_response(9, &request).log_append_time_ms);
    assert!((before..=now()).contains(&appended), "{appended:?}");

    let stored = partition.fetch(0).records.unwrap();
    verify_crc(&stored).unwrap();
    let header = BatchHeader::parse(&stored).unwrap();
    assert_eq!((header.is_log_append_time(), header.max_timestamp), (true, appended));
    assert_eq!(partition.offset_at(2), Ok((0, appended.0)));

    let with_log_append_time = rewrite(batch(&["a"]), ATTRIBUTES_AT, &[0, 0x08]);
    assert_eq!(partition.produce(with_log_append_time), Err(InvalidTimestamp));
}

#[test]
fn a_timestamp_out_of_bounds_is_rejected_and_its_record_named() {
    const HOUR_MS: i64 = 3_600_000;
    let cluster = Cluster::any();
    let mut partition = cluster.partition_with(&[("message.timestamp.before.max.ms", "3600000")]);
    let now = now().0;
    for outside in [now - 2 * HOUR_MS, now + 2 * HOUR_MS] {
        let request = partition.produce_request(timed(&[now, outside, now]).build());
        let response = partition.produce_response(8, &request);
        assert_eq!(to_result(response.error_code), Err(InvalidTimestamp));
        let indexes: Vec<_> =
            response.record_errors.iter().map(|error| error.batch_index).collect();
        assert_eq!((indexes, response.error_message.is_some()), (vec![1], true));
    }
    assert_eq!(partition.produce(timed(&[now - HOUR_MS / 2, now + HOUR_MS / 2]).build()), Ok(0));
}

#[test]
fn a_response_names_a_limited_number_of_invalid_records() {
    // Kafka has no such limit.
    let cluster = Cluster::start();
    let mut partition = cluster.partition_with(&[("cleanup.policy", "compact")]);
    let mut keyless = BatchBuilder::new();
    for _ in 0..6000 {
        keyless.record(now(), None, None);
    }
    let mut request = partition.produce_request(keyless.codec(Codec::Gzip).build());
    let batches = &mut request.topic_data[0].partition_data;
    *batches = vec![batches[0].clone(); 3];
    let response = partition.connection.call_in(9, &request);
    let responses = &response.responses[0].partition_responses;
    let counts = Vec::from_iter(responses.iter().map(|response| response.record_errors.len()));
    assert_eq!(counts, [6000, 4000, 1]);
}
