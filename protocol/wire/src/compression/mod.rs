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
mod zstd;

use std::fmt;

use bytes::BytesMut;

pub(crate) use inflater::Inflater;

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
pub enum InflateError {
    #[error("the records inflate to more than the limit of {max_bytes} bytes")]
    TooLarge { max_bytes: usize },
    #[error("the records are not valid {codec}: {reason}")]
    Malformed { codec: Codec, reason: &'static str },
}

/// Appends `input` to `out`, compressed in the form that every client reads.
pub fn compress(codec: Codec, input: &[u8], out: &mut BytesMut) {
    let written = match codec {
        Codec::None => return out.extend_from_slice(input),
        Codec::Gzip => gzip::compress(input, out),
        Codec::Snappy => snappy::compress(input, out),
        Codec::Lz4 => lz4::compress(input, out),
        Codec::Zstd => zstd::compress(input, out),
    };
    written.expect("compressing into memory cannot fail");
}
