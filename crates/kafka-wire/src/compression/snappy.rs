//! Snappy: one raw block from librdkafka, or blocks in xerial's framing from Java.

use std::io::{self, Write};

use super::decompressor::{DecodeError, Progress, Window, take_array, take_slice};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSION: u32 = 1;
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// Snappy's densest element turns 3 bytes into 64.
const MAX_RATIO: usize = 22;

const CORRUPT_BLOCK: DecodeError = DecodeError::Malformed("a block is corrupt");

#[derive(Default)]
pub(super) struct Stream {
    in_xerial: bool,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, DecodeError> {
        if self.in_xerial {
            let size_bytes = u32::from_be_bytes(take_array(input)?) as usize;
            decompress_block(take_slice(input, size_bytes)?, window)?;
        } else if input.starts_with(XERIAL_MAGIC) {
            // Two version fields follow. Clients disagree on their byte order, and none needs them.
            take_slice(input, XERIAL_MAGIC.len() + 8)?;
            self.in_xerial = true;
        } else {
            decompress_block(std::mem::take(input), window)?;
        }
        Ok(if input.is_empty() { Progress::Finished } else { Progress::More })
    }
}

/// A block is decompressed in one piece, so its stated size is checked before space is reserved.
fn decompress_block(block: &[u8], window: &mut Window) -> Result<(), DecodeError> {
    let size_bytes = snap::raw::decompress_len(block).map_err(|_| CORRUPT_BLOCK)?;
    if size_bytes > block.len().saturating_mul(MAX_RATIO) {
        return Err(CORRUPT_BLOCK);
    }
    if size_bytes > window.allowed_bytes() {
        return Err(DecodeError::TooLarge);
    }
    snap::raw::Decoder::new()
        .decompress(block, window.reserve(size_bytes))
        .map_err(|_| CORRUPT_BLOCK)?;
    window.commit(size_bytes).map(drop)
}

pub(super) fn largest_block_bytes(input: &[u8]) -> usize {
    let size_of = |block: &[u8]| {
        let stated_bytes = snap::raw::decompress_len(block).unwrap_or(0);
        // A larger stated size is rejected before any space is reserved for it.
        if stated_bytes > block.len().saturating_mul(MAX_RATIO) { 0 } else { stated_bytes }
    };
    let Some(framed) = input.strip_prefix(XERIAL_MAGIC) else { return size_of(input) };
    let mut rest = framed.get(8..).unwrap_or_default();
    let mut largest_bytes = 0;
    while let Ok(length) = take_array(&mut rest)
        && let Ok(block) = take_slice(&mut rest, u32::from_be_bytes(length) as usize)
    {
        largest_bytes = largest_bytes.max(size_of(block));
    }
    largest_bytes
}

pub(super) fn compress(
    mut out: impl Write,
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    out.write_all(XERIAL_MAGIC)?;
    out.write_all(&XERIAL_VERSION.to_be_bytes())?;
    out.write_all(&XERIAL_VERSION.to_be_bytes())?; // The oldest version that can read this.
    let blocks = BlockWriter { out, encoder: snap::raw::Encoder::new(), block: Vec::new() };
    let mut encoder = io::BufWriter::with_capacity(XERIAL_BLOCK_BYTES, blocks);
    write_input(&mut encoder)?;
    encoder.flush()
}

/// Compresses each write as one block.
struct BlockWriter<W> {
    out: W,
    encoder: snap::raw::Encoder,
    block: Vec<u8>,
}

impl<W: Write> Write for BlockWriter<W> {
    fn write(&mut self, input: &[u8]) -> io::Result<usize> {
        let piece = &input[..input.len().min(XERIAL_BLOCK_BYTES)];
        self.block.resize(snap::raw::max_compress_len(piece.len()), 0);
        let size_bytes = self.encoder.compress(piece, &mut self.block)?;
        self.out.write_all(&(size_bytes as u32).to_be_bytes())?;
        self.out.write_all(&self.block[..size_bytes])?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
