//! The four codecs, framed as Kafka's clients frame them.
//!
//! A batch is stored as it was sent, so what is accepted here must be readable by every consumer.
//! That is why the decoders are stricter than their libraries.

mod gzip;
mod inflater;
mod lz4;
mod snappy;
#[cfg(test)]
mod tests;
mod turn;
mod zstd;

use std::fmt;
use std::io::{self, Write};

use bytes::{BufMut, BytesMut};

pub(crate) use inflater::Inflater;

/// A thread keeps enough memory for batches whose [working memory](crate::batch::decompression_memory_bytes) is no more than this, which
/// includes what Kafka's clients send with their default settings.
pub const THREAD_DECOMPRESSION_BYTES: usize = 2 << 20;

/// How a batch's records are compressed. The discriminant is the id in its attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    /// In order of id.
    pub const ALL: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

    pub fn from_id(id: u8) -> Option<Codec> {
        Self::ALL.get(usize::from(id)).copied()
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Codec::None => "none",
            Codec::Gzip => "gzip",
            Codec::Snappy => "snappy",
            Codec::Lz4 => "lz4",
            Codec::Zstd => "zstd",
        })
    }
}

/// Why compressed records could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecompressError {
    #[error("the records inflate to more than the limit of {max_bytes} bytes")]
    TooLarge { max_bytes: usize },
    #[error("the records are not valid {codec}: {reason}")]
    Malformed { codec: Codec, reason: &'static str },
}

/// The most history, or the largest block, that decompressing `input` holds. It never holds much more
/// than it has decompressed, either.
pub(crate) fn working_bytes(codec: Codec, input: &[u8]) -> usize {
    match codec {
        Codec::None | Codec::Gzip => 0,
        Codec::Snappy => snappy::largest_block_bytes(input),
        Codec::Lz4 => lz4::largest_block_bytes(input),
        Codec::Zstd => zstd::history_bytes(input),
    }
}

/// As [`compress`], for `size_bytes` that `feed` writes a piece at a time.
pub(crate) fn compress_stream(
    codec: Codec,
    size_bytes: usize,
    mut out: impl Write,
    feed: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    match codec {
        Codec::None => feed(&mut out),
        Codec::Gzip => gzip::compress(out, feed),
        Codec::Snappy => snappy::compress(out, feed),
        Codec::Lz4 => lz4::compress(out, feed),
        Codec::Zstd => zstd::compress_stream(size_bytes, out, feed),
    }
}

/// Appends `input` to `out`, compressed in the form that every client reads.
pub fn compress(codec: Codec, input: &[u8], out: &mut BytesMut) {
    let written = match codec {
        Codec::None => return out.extend_from_slice(input),
        Codec::Zstd => zstd::compress(input, out),
        _ => compress_stream(codec, input.len(), out.writer(), |encoder| encoder.write_all(input)),
    };
    written.expect("compressing into memory cannot fail");
}
