//! Snappy: one raw block from librdkafka, or blocks in xerial's framing from Java.

use std::io;

use bytes::{BufMut, BytesMut};

use super::inflater::{Fault, Progress, Window, take_array, take_slice};

const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSION: u32 = 1;
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// Snappy's densest element turns 3 bytes into 64.
const MAX_RATIO: usize = 22;

const DAMAGED: Fault = Fault::Malformed("a block is damaged");

#[derive(Default)]
pub(super) struct Stream {
    in_xerial: bool,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, Fault> {
        if self.in_xerial {
            let size_bytes = u32::from_be_bytes(take_array(input)?) as usize;
            inflate_block(take_slice(input, size_bytes)?, window)?;
        } else if input.starts_with(XERIAL_MAGIC) {
            // Two version fields follow. Clients disagree on their byte order, and none needs them.
            take_slice(input, XERIAL_MAGIC.len() + 8)?;
            self.in_xerial = true;
        } else {
            inflate_block(std::mem::take(input), window)?;
        }
        Ok(if input.is_empty() { Progress::Finished } else { Progress::More })
    }
}

/// A block inflates whole, so the size that it states is checked before room is made for it.
fn inflate_block(block: &[u8], window: &mut Window) -> Result<(), Fault> {
    let size_bytes = snap::raw::decompress_len(block).map_err(|_| DAMAGED)?;
    if size_bytes > block.len().saturating_mul(MAX_RATIO) {
        return Err(DAMAGED);
    }
    if size_bytes > window.allowed_bytes() {
        return Err(Fault::TooLarge);
    }
    snap::raw::Decoder::new().decompress(block, window.room(size_bytes)).map_err(|_| DAMAGED)?;
    window.commit(size_bytes).map(drop)
}

pub(super) fn compress(input: &[u8], out: &mut BytesMut) -> io::Result<()> {
    out.put_slice(XERIAL_MAGIC);
    out.put_u32(XERIAL_VERSION);
    out.put_u32(XERIAL_VERSION); // The oldest version that can read this.
    let mut encoder = snap::raw::Encoder::new();
    let mut block = vec![0; snap::raw::max_compress_len(input.len().min(XERIAL_BLOCK_BYTES))];
    for piece in input.chunks(XERIAL_BLOCK_BYTES) {
        let size_bytes = encoder.compress(piece, &mut block)?;
        out.put_u32(size_bytes as u32);
        out.put_slice(&block[..size_bytes]);
    }
    Ok(())
}
