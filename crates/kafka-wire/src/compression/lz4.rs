//! LZ4: one frame of independent blocks.
//!
//! The frame is parsed here because lz4_flex's reader allocates for each frame, copies every block,
//! and accepts what Java's consumer cannot read: linked blocks, legacy frames and a missing end
//! mark.

use std::hash::Hasher;
use std::io::{self, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

use super::decompressor::{DecodeError, Progress, Window, take_array, take_slice};

const MAGIC: u32 = 0x184d_2204;
const VERSION_1: u8 = 1 << 6;
const INDEPENDENT_BLOCKS: u8 = 1 << 5;
const HAS_BLOCK_CHECKSUMS: u8 = 1 << 4;
const HAS_CONTENT_SIZE: u8 = 1 << 3;
const HAS_CONTENT_CHECKSUM: u8 = 1 << 2;
const BLOCK_IS_UNCOMPRESSED: u32 = 1 << 31;
/// The highest compression ratio. Each further byte of a match's length adds at most 255 to it.
const MAX_RATIO: usize = 255;

#[derive(Default)]
pub(super) struct Stream(Option<Frame>);

struct Frame {
    max_block_bytes: usize,
    has_block_checksums: bool,
    stated_bytes: Option<u64>,
    decompressed_bytes: u64,
    content_checksum: Option<XxHash32>,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, DecodeError> {
        let Some(frame) = &mut self.0 else {
            self.0 = Some(Frame::open(input)?);
            return Ok(Progress::More);
        };
        match u32::from_le_bytes(take_array(input)?) {
            0 => frame.close(input).map(|()| Progress::Finished),
            prefix => frame.decompress_block(prefix, input, window).map(|()| Progress::More),
        }
    }
}

impl Frame {
    fn open(input: &mut &[u8]) -> Result<Frame, DecodeError> {
        if u32::from_le_bytes(take_array(input)?) != MAGIC {
            return Err(DecodeError::Malformed("the header is not an LZ4 frame header"));
        }
        let descriptor = *input;
        let [flags, block_size] = take_array(input)?;
        let optional = HAS_BLOCK_CHECKSUMS | HAS_CONTENT_SIZE | HAS_CONTENT_CHECKSUM;
        if flags & !optional != VERSION_1 | INDEPENDENT_BLOCKS {
            return Err(DecodeError::Malformed(
                "blocks must be independent, and use no dictionary",
            ));
        }
        let max_block_bytes = match block_size {
            0x40 => 64 << 10,
            0x50 => 256 << 10,
            0x60 => 1 << 20,
            0x70 => 4 << 20,
            _ => return Err(DecodeError::Malformed("the block size is unknown")),
        };
        let stated_bytes = match flags & HAS_CONTENT_SIZE {
            0 => None,
            _ => Some(u64::from_le_bytes(take_array(input)?)),
        };
        let checksum = XxHash32::oneshot(0, &descriptor[..descriptor.len() - input.len()]);
        if take_array(input)? != [(checksum >> 8) as u8] {
            return Err(DecodeError::Malformed("the header's checksum does not match"));
        }
        Ok(Frame {
            max_block_bytes,
            has_block_checksums: flags & HAS_BLOCK_CHECKSUMS != 0,
            stated_bytes,
            decompressed_bytes: 0,
            content_checksum: (flags & HAS_CONTENT_CHECKSUM != 0).then(|| XxHash32::with_seed(0)),
        })
    }

    fn decompress_block(
        &mut self,
        prefix: u32,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<(), DecodeError> {
        let block = take_slice(input, (prefix & !BLOCK_IS_UNCOMPRESSED) as usize)?;
        if block.len() > self.max_block_bytes {
            return Err(DecodeError::Malformed("a block is larger than the frame allows"));
        }
        if self.has_block_checksums {
            expect_checksum(input, XxHash32::oneshot(0, block))?;
        }
        let size_bytes = if prefix & BLOCK_IS_UNCOMPRESSED != 0 {
            window.reserve(block.len()).copy_from_slice(block);
            block.len()
        } else {
            let output = window.reserve(self.max_block_bytes.min(block.len() * MAX_RATIO));
            lz4_flex::block::decompress_into(block, output)
                .map_err(|_| DecodeError::Malformed("a block is corrupt"))?
        };
        let decompressed = window.commit(size_bytes)?;
        self.decompressed_bytes += size_bytes as u64;
        if let Some(checksum) = &mut self.content_checksum {
            checksum.write(decompressed);
        }
        Ok(())
    }

    fn close(&self, input: &mut &[u8]) -> Result<(), DecodeError> {
        if let Some(checksum) = &self.content_checksum {
            expect_checksum(input, checksum.finish_32())?;
        }
        if self.stated_bytes.is_some_and(|stated| stated != self.decompressed_bytes) {
            return Err(DecodeError::Malformed("the content is not of the stated size"));
        }
        if !input.is_empty() {
            return Err(DecodeError::Malformed("bytes follow the first frame"));
        }
        Ok(())
    }
}

fn expect_checksum(input: &mut &[u8], computed: u32) -> Result<(), DecodeError> {
    if u32::from_le_bytes(take_array(input)?) != computed {
        return Err(DecodeError::Malformed("a checksum does not match"));
    }
    Ok(())
}

pub(super) fn largest_block_bytes(mut input: &[u8]) -> usize {
    let max_output_bytes = input.len().saturating_mul(MAX_RATIO);
    Frame::open(&mut input).map_or(0, |frame| frame.max_block_bytes.min(max_output_bytes))
}

pub(super) fn compress(
    out: impl Write,
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let frame = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    write_input(&mut encoder)?;
    encoder.finish()?;
    Ok(())
}
