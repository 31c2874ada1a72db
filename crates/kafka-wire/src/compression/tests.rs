use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

const CODECS: [Codec; 4] = [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

fn compressed(codec: Codec, input: &[u8]) -> Vec<u8> {
    let mut out = BytesMut::new();
    compress(codec, input, &mut out);
    out.to_vec()
}

fn decompress(codec: Codec, input: &[u8], max_bytes: usize) -> Result<Vec<u8>, DecompressError> {
    Decompressor::new(codec, input, max_bytes).peek(usize::MAX).map(<[u8]>::to_vec)
}

fn is_malformed(codec: Codec, input: &[u8]) -> bool {
    matches!(decompress(codec, input, usize::MAX), Err(DecompressError::Malformed { .. }))
}

/// Returns text that is compressible, and longer than any codec's block.
fn text() -> Vec<u8> {
    (0..40_000).flat_map(|n| format!("{n},").into_bytes()).collect()
}

fn lz4(frame: FrameInfo, input: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
    encoder.write_all(input).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_that_clients_send_is_decompressed() {
    let text = text();
    let mut little_endian_xerial = compressed(Codec::Snappy, &text);
    little_endian_xerial[8..16].copy_from_slice(&[1, 0, 0, 0, 1, 0, 0, 0]);
    let named = flate2::GzBuilder::new().filename("a").comment("b").extra([1, 2]);
    let mut named = named.write(Vec::new(), flate2::Compression::fast());
    named.write_all(&text).unwrap();
    let checked = FrameInfo::new().block_checksums(true).content_checksum(true);
    let (front, back) = text.split_at(1000);
    let others = [
        (Codec::Snappy, snap::raw::Encoder::new().compress_vec(&text).unwrap()),
        (Codec::Snappy, little_endian_xerial),
        (Codec::Gzip, named.finish().unwrap()),
        (Codec::Lz4, lz4(checked.content_size(Some(text.len() as u64)), &text)),
        (Codec::Lz4, lz4(FrameInfo::new().block_size(BlockSize::Max4MB), &text)),
        (Codec::Zstd, ::zstd::encode_all(&text[..], 3).unwrap()),
        (Codec::Zstd, [compressed(Codec::Zstd, front), compressed(Codec::Zstd, back)].concat()),
    ];
    let ours = Codec::ALL.map(|codec| (codec, compressed(codec, &text)));
    for (case, (codec, input)) in others.into_iter().chain(ours).enumerate() {
        assert!(decompress(codec, &input, text.len()).unwrap() == text, "case {case}");
    }
}

#[test]
fn we_write_the_framing_that_java_reads() {
    assert!(compressed(Codec::Snappy, b"x").starts_with(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"));
    assert!(compressed(Codec::Lz4, b"x").starts_with(b"\x04\x22\x4d\x18\x60\x40\x82"));
}

#[test]
fn what_some_consumer_could_not_read_is_rejected() {
    let linked = FrameInfo::new().block_mode(BlockMode::Linked).block_size(BlockSize::Max64KB);
    assert!(is_malformed(Codec::Lz4, &lz4(linked, &text())));
    assert!(is_malformed(Codec::Lz4, &compressed(Codec::Lz4, b"x").repeat(2)));
    assert!(is_malformed(Codec::Gzip, &compressed(Codec::Gzip, b"x").repeat(2)));
    let mut snap_frame = snap::write::FrameEncoder::new(Vec::new());
    snap_frame.write_all(b"x").unwrap();
    assert!(is_malformed(Codec::Snappy, &snap_frame.into_inner().unwrap()));
}

#[test]
fn checksums_inside_a_stream_are_verified() {
    let flipped = |mut bytes: Vec<u8>, from_end: usize| {
        *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
        bytes
    };
    assert!(is_malformed(Codec::Gzip, &flipped(compressed(Codec::Gzip, b"x"), 0)));
    assert!(is_malformed(Codec::Gzip, &flipped(compressed(Codec::Gzip, b"x"), 4)));
    assert!(is_malformed(Codec::Lz4, &flipped(compressed(Codec::Lz4, b"x"), 9)));
    let frame = FrameInfo::new;
    assert!(is_malformed(Codec::Lz4, &flipped(lz4(frame().content_checksum(true), b"x"), 0)));
    assert!(is_malformed(Codec::Lz4, &flipped(lz4(frame().block_checksums(true), b"x"), 4)));
}

#[test]
fn a_truncated_stream_is_rejected_and_does_not_affect_the_next() {
    let text = &text()[..300];
    for codec in CODECS {
        let whole = compressed(codec, text);
        for length in 0..whole.len() {
            // Xerial has no end mark: its bare header is a stream, of nothing.
            let is_empty_stream = (codec, length) == (Codec::Snappy, 16);
            assert_eq!(
                is_malformed(codec, &whole[..length]),
                !is_empty_stream,
                "{codec} at {length}"
            );
            assert_eq!(decompress(codec, &whole, text.len()).unwrap(), text);
        }
        assert!(is_malformed(codec, &[&whole[..], b"junk after"].concat()), "{codec}");
    }
}

#[test]
fn the_densest_input_is_decompressed_up_to_the_limit_and_no_further() {
    let zeros = vec![0; 1 << 20];
    for codec in CODECS {
        let dense = compressed(codec, &zeros);
        assert!(decompress(codec, &dense, zeros.len()).unwrap() == zeros, "{codec}");
        assert_eq!(
            decompress(codec, &dense, 9999),
            Err(DecompressError::TooLarge { max_bytes: 9999 })
        );
    }
}

#[test]
fn a_stated_size_is_not_trusted() {
    let snappy_of_4_gib = b"\xff\xff\xff\xff\x0f\0x";
    assert!(is_malformed(Codec::Snappy, snappy_of_4_gib));
    let zstd_with_history = |log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 9, 0, 0, b'x'];
    assert_eq!(decompress(Codec::Zstd, &zstd_with_history(27), 1).unwrap(), b"x");
    assert!(is_malformed(Codec::Zstd, &zstd_with_history(28)));
}

proptest! {
    #[test]
    fn corrupt_input_stays_within_the_limit(
        codec in select(&CODECS[..]),
        input in vec(0..4_u8, 0..2000),
        corruption in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut bytes = compressed(codec, &input);
        prop_assert_eq!(decompress(codec, &bytes, 2000).unwrap(), input);
        for (position, byte) in corruption {
            *position.get_mut(&mut bytes) = byte;
        }
        prop_assert!(decompress(codec, &bytes, 1000).unwrap_or_default().len() <= 1000);
    }
}
