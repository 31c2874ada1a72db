//! Zstandard: one frame, or several in a row.

use std::io;

use bytes::{BufMut, BytesMut};
use zstd::zstd_safe::{self, DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

use super::inflater::{CUT_SHORT, Fault, Progress, STEP_BYTES, Window};

/// 128 MiB, which a Java producer asks for at level 22. The decoder touches only as much of its
/// history as it has inflated, so the cap on the output bounds its resident memory too.
const MAX_HISTORY_LOG: u32 = 27;
/// Enough for the default level's history. A thread keeps no larger decoder between batches.
const MAX_KEPT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Context(Option<DCtx<'static>>);

impl Context {
    pub(super) fn trim(&mut self) {
        self.0.take_if(|decoder| decoder.sizeof() > MAX_KEPT_BYTES);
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
    ) -> Result<Progress, Fault> {
        let decoder = context.0.get_or_insert_with(DCtx::create);
        if !self.started {
            decoder.reset(ResetDirective::SessionOnly).map_err(fault)?;
            decoder.set_parameter(DParameter::WindowLogMax(MAX_HISTORY_LOG)).map_err(fault)?;
            self.started = true;
        }
        let mut source = InBuffer::around(input);
        // With room for a whole block of 128 KiB, a small frame bypasses the decoder's own buffer.
        let mut room = OutBuffer::around(window.room(2 * STEP_BYTES));
        let frame_ended = decoder.decompress_stream(&mut room, &mut source).map_err(fault)? == 0;
        let (read_bytes, written_bytes) = (source.pos(), room.pos());
        *input = &input[read_bytes..];
        window.commit(written_bytes)?;
        if frame_ended && input.is_empty() {
            Ok(Progress::Finished)
        } else if read_bytes + written_bytes == 0 {
            Err(CUT_SHORT)
        } else {
            Ok(Progress::More)
        }
    }
}

fn fault(code: zstd_safe::ErrorCode) -> Fault {
    Fault::Malformed(zstd_safe::get_error_name(code))
}

pub(super) fn compress(input: &[u8], out: &mut BytesMut) -> io::Result<()> {
    out.put_slice(&zstd::bulk::compress(input, zstd::DEFAULT_COMPRESSION_LEVEL)?);
    Ok(())
}
