//! Zstandard: one frame, or several in a row.

use std::io::{self, Write};

use bytes::{BufMut, BytesMut};
use zstd::zstd_safe::{self, DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

use super::decompressor::{DecodeError, Progress, STEP_BYTES, TRUNCATED, Window};

/// A history of 128 MiB, which a Java producer requests at level 22. The decoder touches only as
/// much history as it has decompressed, so the limit on the output also bounds its resident memory.
const MAX_HISTORY_LOG: u32 = 27;
const SINGLE_SEGMENT: u8 = 1 << 5;

#[derive(Default)]
pub(super) struct Context(Option<DCtx<'static>>);

impl Context {
    pub(super) fn trim(&mut self, max_bytes: usize) {
        self.0.take_if(|decoder| decoder.sizeof() > max_bytes);
    }
}

#[derive(Default)]
pub(super) struct Stream {
    started: bool,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        context: &mut Context,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, DecodeError> {
        let decoder = context.0.get_or_insert_with(DCtx::create);
        if !self.started {
            decoder.reset(ResetDirective::SessionOnly).map_err(malformed)?;
            decoder.set_parameter(DParameter::WindowLogMax(MAX_HISTORY_LOG)).map_err(malformed)?;
            self.started = true;
        }
        let mut source = InBuffer::around(input);
        // With space for a whole block of 128 KiB, a small frame bypasses the decoder's own buffer.
        let mut output = OutBuffer::around(window.reserve(2 * STEP_BYTES));
        let frame_ended =
            decoder.decompress_stream(&mut output, &mut source).map_err(malformed)? == 0;
        let read_bytes = source.pos();
        let written_bytes = output.pos();
        *input = &input[read_bytes..];
        window.commit(written_bytes)?;
        if frame_ended && input.is_empty() {
            Ok(Progress::Finished)
        } else if read_bytes + written_bytes == 0 {
            Err(TRUNCATED)
        } else {
            Ok(Progress::More)
        }
    }
}

fn malformed(code: zstd_safe::ErrorCode) -> DecodeError {
    DecodeError::Malformed(zstd_safe::get_error_name(code))
}

/// Returns the largest history that any frame needs (RFC 8878, section 3.1.1.1).
pub(super) fn history_bytes(mut input: &[u8]) -> usize {
    let mut largest_bytes = 0;
    while let [_, _, _, _, flags, window, ..] = *input {
        let content_bytes = zstd_safe::get_frame_content_size(input).unwrap_or(Some(0));
        let mut size_bytes = content_bytes.unwrap_or(u64::MAX);
        if flags & SINGLE_SEGMENT == 0 {
            let base_bytes = 1_u64 << (10 + (window >> 3));
            size_bytes = size_bytes.min(base_bytes + base_bytes / 8 * u64::from(window & 7));
        }
        largest_bytes = largest_bytes.max(size_bytes.min(1 << MAX_HISTORY_LOG) as usize);
        let Ok(frame_bytes) = zstd_safe::find_frame_compressed_size(input) else { break };
        input = &input[frame_bytes..];
    }
    largest_bytes
}

/// Writes a frame that states its size. Without the size, some clients read at most 1 MiB.
pub(super) fn compress_stream(
    size_bytes: usize,
    out: impl Write,
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.set_pledged_src_size(Some(size_bytes as u64))?;
    write_input(&mut encoder)?;
    encoder.finish().map(drop)
}

pub(super) fn compress(input: &[u8], out: &mut BytesMut) -> io::Result<()> {
    out.put_slice(&zstd::bulk::compress(input, zstd::DEFAULT_COMPRESSION_LEVEL)?);
    Ok(())
}
