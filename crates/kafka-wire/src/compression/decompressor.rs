//! Decompresses a piece at a time, into a buffer that each thread reuses.

use std::cell::Cell;
use std::fmt;

use super::large_permit::LargeBatchPermit;
use super::{
    Codec, DecompressError, THREAD_DECOMPRESSION_BYTES, gzip, lz4, snappy, working_bytes, zstd,
};

/// How much a streaming decoder decompresses at once. It is small enough to be parsed while it is
/// still in the CPU cache.
pub(super) const STEP_BYTES: usize = 64 << 10;
/// The memory that a reader of stored batches may use without a [`LargeBatchPermit`], and keep between batches.
/// It is less than for producers' batches, because many more threads read from disk than serve
/// clients.
const BACKGROUND_WORKING_BYTES: usize = 256 << 10;

pub(super) const TRUNCATED: DecodeError = DecodeError::Malformed("the stream is truncated");

thread_local! {
    static THREAD_SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// Reads the decompressed form of some compressed bytes.
///
/// It holds only the requested bytes and one further step or block. Its buffer grows with the bytes
/// that really are decompressed, and never with a size that the input merely states.
pub(crate) struct Decompressor<'a> {
    codec: Codec,
    input: &'a [u8],
    stream: Stream,
    finished: bool,
    max_bytes: usize,
    /// This is `Some` until `drop` returns it to the thread.
    scratch: Option<Box<Scratch>>,
    /// After this batch, the thread frees a window or a history that is larger than this.
    max_retained_bytes: usize,
    permit: Option<LargeBatchPermit>,
}

/// The state of the decoder for one input.
enum Stream {
    Plain,
    Gzip(gzip::Stream),
    Snappy(snappy::Stream),
    Lz4(lz4::Stream),
    Zstd(zstd::Stream),
}

/// The buffers and decoder contexts that are costly to create, and are therefore reused.
#[derive(Default)]
struct Scratch {
    window: Window,
    gzip: gzip::Context,
    zstd: zstd::Context,
}

/// Why a decoder stopped.
pub(super) enum DecodeError {
    TooLarge,
    Malformed(&'static str),
}

/// Whether a decoder has reached the end of its input.
#[derive(PartialEq)]
pub(super) enum Progress {
    More,
    Finished,
}

impl<'a> Decompressor<'a> {
    pub(crate) fn new(codec: Codec, input: &'a [u8], max_bytes: usize) -> Self {
        let stream = match codec {
            Codec::None => Stream::Plain,
            Codec::Gzip => Stream::Gzip(gzip::Stream::default()),
            Codec::Snappy => Stream::Snappy(snappy::Stream::default()),
            Codec::Lz4 => Stream::Lz4(lz4::Stream::default()),
            Codec::Zstd => Stream::Zstd(zstd::Stream::default()),
        };
        let mut scratch = THREAD_SCRATCH.take().unwrap_or_default();
        scratch.window.start = 0;
        scratch.window.end = 0;
        scratch.window.allowed_bytes = max_bytes;
        Decompressor {
            codec,
            input,
            stream,
            finished: false,
            max_bytes,
            scratch: Some(scratch),
            max_retained_bytes: THREAD_DECOMPRESSION_BYTES,
            permit: None,
        }
    }

    /// A reader without a memory budget calls this before it reads. It may block: see [`LargeBatchPermit`].
    pub(crate) fn acquire_permit_if_large(&mut self) {
        self.max_retained_bytes = BACKGROUND_WORKING_BYTES;
        if working_bytes(self.codec, self.input) > BACKGROUND_WORKING_BYTES {
            self.permit = Some(LargeBatchPermit::acquire());
        }
    }

    /// Returns at least `wanted_bytes` of the unread output, or all of it if less is left.
    #[inline]
    pub(crate) fn peek(&mut self, wanted_bytes: usize) -> Result<&[u8], DecompressError> {
        while self.window().unread().len() < wanted_bytes && !self.finished {
            self.step()?;
        }
        Ok(self.window().unread())
    }

    /// Consumes exactly the next `wanted_bytes`. Returns `None` if fewer are left.
    #[inline]
    pub(crate) fn take(&mut self, wanted_bytes: usize) -> Result<Option<&[u8]>, DecompressError> {
        if self.peek(wanted_bytes)?.len() < wanted_bytes {
            return Ok(None);
        }
        let window = self.window();
        window.start += wanted_bytes;
        Ok(Some(&window.buffer[window.start - wanted_bytes..window.start]))
    }

    /// Discards `size_bytes` without holding them all. Returns `false` if fewer are left.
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
        &mut self.scratch.as_mut().expect("only `drop` takes the scratch memory").window
    }

    #[inline(never)]
    fn step(&mut self) -> Result<(), DecompressError> {
        let Scratch { window, gzip, zstd } =
            self.scratch.as_deref_mut().expect("only `drop` takes the scratch memory");
        let input = &mut self.input;
        let progress = match &mut self.stream {
            Stream::Plain => window.append(input).map(|()| Progress::Finished),
            Stream::Gzip(stream) => stream.step(gzip, input, window),
            Stream::Snappy(stream) => stream.step(input, window),
            Stream::Lz4(stream) => stream.step(input, window),
            Stream::Zstd(stream) => stream.step(zstd, input, window),
        };
        let progress = progress.map_err(|error| match error {
            DecodeError::TooLarge => DecompressError::TooLarge { max_bytes: self.max_bytes },
            DecodeError::Malformed(reason) => {
                DecompressError::Malformed { codec: self.codec, reason }
            }
        })?;
        self.finished = progress == Progress::Finished;
        Ok(())
    }
}

impl Drop for Decompressor<'_> {
    fn drop(&mut self) {
        let Some(mut scratch) = self.scratch.take() else { return };
        if scratch.window.buffer.capacity() > self.max_retained_bytes {
            scratch.window = Window::default();
        }
        // A decoder has buffers and tables besides its history.
        scratch.zstd.trim(2 * self.max_retained_bytes);
        THREAD_SCRATCH.set(Some(scratch));
    }
}

impl fmt::Debug for Decompressor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decompressor").field("codec", &self.codec).finish_non_exhaustive()
    }
}

/// A buffer of decompressed bytes, in which `start..end` is still unread.
#[derive(Default)]
pub(super) struct Window {
    /// All of it is initialized, so reusing it needs no zeroing.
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

    /// Returns how many more bytes may be decompressed before the limit is reached.
    pub(super) fn allowed_bytes(&self) -> usize {
        self.allowed_bytes
    }

    /// Returns space to decompress into. What is written there counts only after
    /// [`Window::commit`].
    pub(super) fn reserve(&mut self, size_bytes: usize) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.buffer.len() < self.end + size_bytes {
            self.buffer.resize(self.end + size_bytes, 0);
        }
        &mut self.buffer[self.end..self.end + size_bytes]
    }

    /// Adds the first `size_bytes` of the reserved space to the unread bytes, and returns them.
    pub(super) fn commit(&mut self, size_bytes: usize) -> Result<&[u8], DecodeError> {
        self.allowed_bytes =
            self.allowed_bytes.checked_sub(size_bytes).ok_or(DecodeError::TooLarge)?;
        self.end += size_bytes;
        Ok(&self.buffer[self.end - size_bytes..self.end])
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), DecodeError> {
        self.reserve(bytes.len()).copy_from_slice(bytes);
        self.commit(bytes.len()).map(drop)
    }
}

pub(super) fn take_slice<'a>(
    input: &mut &'a [u8],
    size_bytes: usize,
) -> Result<&'a [u8], DecodeError> {
    input.split_off(..size_bytes).ok_or(TRUNCATED)
}

pub(super) fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], DecodeError> {
    let (array, rest) = input.split_first_chunk().ok_or(TRUNCATED)?;
    *input = rest;
    Ok(*array)
}
