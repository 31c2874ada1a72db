//! Inflating a piece at a time, into a window that each thread reuses.

use std::cell::Cell;
use std::fmt;

use super::turn::Turn;
use super::{
    Codec, DecompressError, THREAD_DECOMPRESSION_BYTES, gzip, lz4, snappy, working_bytes, zstd,
};

/// How much a streaming decoder inflates at once: little enough to be parsed while still in cache.
pub(super) const STEP_BYTES: usize = 64 << 10;
/// What a reader of stored batches may take without a [`Turn`], and keep between batches. It is less
/// than for producers' batches, since many more threads read from disk than serve clients.
const BACKGROUND_WORKING_BYTES: usize = 256 << 10;

pub(super) const CUT_SHORT: Fault = Fault::Malformed("the stream is cut short");

thread_local! {
    static SPARE: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// The inflated form of some compressed bytes.
///
/// It holds the piece asked for and one step or block more, and grows only as bytes really inflate.
pub(crate) struct Inflater<'a> {
    codec: Codec,
    input: &'a [u8],
    stream: Stream,
    finished: bool,
    max_bytes: usize,
    /// Present until the drop.
    scratch: Option<Box<Scratch>>,
    /// The thread keeps no larger window between batches, and no larger history.
    kept_bytes: usize,
    turn: Option<Turn>,
}

/// How far one input has been read.
enum Stream {
    Plain,
    Gzip(gzip::Stream),
    Snappy(snappy::Stream),
    Lz4(lz4::Stream),
    Zstd(zstd::Stream),
}

/// What is costly to make, and so outlives one input.
#[derive(Default)]
struct Scratch {
    window: Window,
    gzip: gzip::Context,
    zstd: zstd::Context,
}

/// Why a decoder stopped.
pub(super) enum Fault {
    TooLarge,
    Malformed(&'static str),
}

/// Whether a decoder has reached the end of its input.
#[derive(PartialEq)]
pub(super) enum Progress {
    More,
    Finished,
}

impl<'a> Inflater<'a> {
    pub(crate) fn new(codec: Codec, input: &'a [u8], max_bytes: usize) -> Self {
        let stream = match codec {
            Codec::None => Stream::Plain,
            Codec::Gzip => Stream::Gzip(gzip::Stream::default()),
            Codec::Snappy => Stream::Snappy(snappy::Stream::default()),
            Codec::Lz4 => Stream::Lz4(lz4::Stream::default()),
            Codec::Zstd => Stream::Zstd(zstd::Stream::default()),
        };
        let mut scratch = SPARE.take().unwrap_or_default();
        let window = &mut scratch.window;
        (window.start, window.end, window.allowed_bytes) = (0, 0, max_bytes);
        let (scratch, kept_bytes) = (Some(scratch), THREAD_DECOMPRESSION_BYTES);
        Inflater {
            codec,
            input,
            stream,
            finished: false,
            max_bytes,
            scratch,
            kept_bytes,
            turn: None,
        }
    }

    /// For a reader that has no budget of its own, before it reads. It may block: see [`Turn`].
    pub(crate) fn await_turn(&mut self) {
        self.kept_bytes = BACKGROUND_WORKING_BYTES;
        if working_bytes(self.codec, self.input) > BACKGROUND_WORKING_BYTES {
            self.turn = Some(Turn::take());
        }
    }

    /// At least `wanted_bytes` of what is unread, or all of it if there is less.
    #[inline]
    pub(crate) fn peek(&mut self, wanted_bytes: usize) -> Result<&[u8], DecompressError> {
        while self.window().unread().len() < wanted_bytes && !self.finished {
            self.step()?;
        }
        Ok(self.window().unread())
    }

    /// Exactly the next `wanted_bytes`; `None` if fewer are left.
    #[inline]
    pub(crate) fn take(&mut self, wanted_bytes: usize) -> Result<Option<&[u8]>, DecompressError> {
        if self.peek(wanted_bytes)?.len() < wanted_bytes {
            return Ok(None);
        }
        let window = self.window();
        window.start += wanted_bytes;
        Ok(Some(&window.buffer[window.start - wanted_bytes..window.start]))
    }

    /// Passes over `size_bytes` without holding them; `false` if fewer are left.
    pub(crate) fn skip(&mut self, mut size_bytes: usize) -> Result<bool, DecompressError> {
        while size_bytes > 0 {
            let step_bytes = self.peek(1)?.len().min(size_bytes);
            if step_bytes == 0 {
                return Ok(false);
            }
            self.window().start += step_bytes;
            size_bytes -= step_bytes;
        }
        Ok(true)
    }

    #[cfg(test)]
    pub(crate) fn held_bytes(&mut self) -> usize {
        self.window().buffer.len()
    }

    #[inline]
    fn window(&mut self) -> &mut Window {
        &mut self.scratch.as_mut().expect("present until the drop").window
    }

    #[inline(never)]
    fn step(&mut self) -> Result<(), DecompressError> {
        let Scratch { window, gzip, zstd } =
            self.scratch.as_deref_mut().expect("present until the drop");
        let input = &mut self.input;
        let progress = match &mut self.stream {
            Stream::Plain => window.append(input).map(|()| Progress::Finished),
            Stream::Gzip(stream) => stream.step(gzip, input, window),
            Stream::Snappy(stream) => stream.step(input, window),
            Stream::Lz4(stream) => stream.step(input, window),
            Stream::Zstd(stream) => stream.step(zstd, input, window),
        };
        let progress = progress.map_err(|fault| match fault {
            Fault::TooLarge => DecompressError::TooLarge { max_bytes: self.max_bytes },
            Fault::Malformed(reason) => DecompressError::Malformed { codec: self.codec, reason },
        })?;
        self.finished = progress == Progress::Finished;
        Ok(())
    }
}

impl Drop for Inflater<'_> {
    fn drop(&mut self) {
        let Some(mut scratch) = self.scratch.take() else { return };
        if scratch.window.buffer.capacity() > self.kept_bytes {
            scratch.window = Window::default();
        }
        // A decoder has buffers and tables besides its history.
        scratch.zstd.trim(2 * self.kept_bytes);
        SPARE.set(Some(scratch));
    }
}

impl fmt::Debug for Inflater<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inflater").field("codec", &self.codec).finish_non_exhaustive()
    }
}

/// Inflated bytes that are not read yet, and room for more.
#[derive(Default)]
pub(super) struct Window {
    /// Initialised throughout, so that reusing it clears nothing.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    allowed_bytes: usize,
}

impl Window {
    #[inline]
    fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// How much more may be inflated.
    pub(super) fn allowed_bytes(&self) -> usize {
        self.allowed_bytes
    }

    /// Room to inflate into. What is written there counts once it is committed.
    pub(super) fn room(&mut self, size_bytes: usize) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.buffer.len() < self.end + size_bytes {
            self.buffer.resize(self.end + size_bytes, 0);
        }
        &mut self.buffer[self.end..self.end + size_bytes]
    }

    /// Keeps the first `size_bytes` of the room, and returns them.
    pub(super) fn commit(&mut self, size_bytes: usize) -> Result<&[u8], Fault> {
        self.allowed_bytes = self.allowed_bytes.checked_sub(size_bytes).ok_or(Fault::TooLarge)?;
        self.end += size_bytes;
        Ok(&self.buffer[self.end - size_bytes..self.end])
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.commit(bytes.len()).map(drop)
    }
}

pub(super) fn take_slice<'a>(input: &mut &'a [u8], size_bytes: usize) -> Result<&'a [u8], Fault> {
    input.split_off(..size_bytes).ok_or(CUT_SHORT)
}

pub(super) fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Fault> {
    let (array, rest) = input.split_first_chunk().ok_or(CUT_SHORT)?;
    *input = rest;
    Ok(*array)
}
