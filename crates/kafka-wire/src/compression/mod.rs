//! The four compression codecs, framed as Kafka's clients frame them.
//!
//! A batch is stored as it was sent, so every consumer must be able to read what is accepted here.
//! That is why these decoders are stricter than their libraries.

mod decompressor;
mod gzip;
mod large_permit;
mod lz4;
mod snappy;
#[cfg(test)]
mod tests;
mod zstd;

use std::fmt;
use std::io::{self, Write};

use bytes::{BufMut, BytesMut};

pub(crate) use decompressor::Decompressor;

/// Each thread keeps enough memory to decompress batches that
/// [need](crate::batch::decompression_memory_bytes) at most this much. That covers what Kafka's
/// clients send with their default settings.
pub const THREAD_DECOMPRESSION_BYTES: usize = 2 << 20;

/// The compression of a batch's records. The discriminant is the id in the batch's attributes.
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
    /// All codecs, in the order of their ids.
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
    #[error("the records decompress to more than the limit of {max_bytes} bytes")]
    TooLarge { max_bytes: usize },
    #[error("the records are not valid {codec}: {reason}")]
    Malformed { codec: Codec, reason: &'static str },
}

/// Returns the memory that decompressing `input` needs: zstd's history, or the largest block. A
/// decoder also never holds much more than it has decompressed.
pub(crate) fn working_bytes(codec: Codec, input: &[u8]) -> usize {
    match codec {
        Codec::None | Codec::Gzip => 0,
        Codec::Snappy => snappy::largest_block_bytes(input),
        Codec::Lz4 => lz4::largest_block_bytes(input),
        Codec::Zstd => zstd::history_bytes(input),
    }
}

/// Like [`compress`], for `size_bytes` of input that `write_input` writes a piece at a time.
pub(crate) fn compress_stream(
    codec: Codec,
    size_bytes: usize,
    mut out: impl Write,
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    match codec {
        Codec::None => write_input(&mut out),
        Codec::Gzip => gzip::compress(out, write_input),
        Codec::Snappy => snappy::compress(out, write_input),
        Codec::Lz4 => lz4::compress(out, write_input),
        Codec::Zstd => zstd::compress_stream(size_bytes, out, write_input),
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
