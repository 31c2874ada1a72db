//! The bytes that a connection has yet to send.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;

use bytes::{Buf, Bytes, BytesMut};

use super::Append;

/// Below this, copying costs less than two more slices in a vectored write.
const MIN_SHARED_BYTES: usize = 2 << 10;
/// A larger tail buffer is released as it is sent, so that one large response does not leave a
/// large buffer behind.
const MAX_KEPT_TAIL_BYTES: usize = 64 << 10;

/// Frames in the order in which they were written. Drain it through [`Buf`], preferably with
/// vectored writes.
///
/// It grows without a limit of its own. Its owner bounds it, by not writing while `remaining` is
/// high.
#[derive(Debug, Default)]
pub struct OutputBuffer {
    /// The frozen chunks, none of which is empty.
    chunks: VecDeque<Bytes>,
    chunks_bytes: usize,
    /// The bytes that follow the chunks.
    tail: BytesMut,
}

impl OutputBuffer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_remaining()
    }

    /// Appends `bytes`, by reference if they are large and by copying otherwise.
    pub fn push(&mut self, bytes: &Bytes) {
        if bytes.len() < MIN_SHARED_BYTES {
            self.tail.extend_from_slice(bytes);
        } else {
            self.queue_tail();
            self.queue(bytes.clone());
        }
    }

    /// Copies each shared chunk of up to `max_bytes`, which may be keeping a far larger buffer alive.
    pub fn copy_small_chunks(&mut self, max_bytes: usize) {
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.len() <= max_bytes) {
            *chunk = Bytes::copy_from_slice(chunk);
        }
    }

    fn queue_tail(&mut self) {
        let is_large = self.tail.capacity() > MAX_KEPT_TAIL_BYTES;
        let written = if is_large { mem::take(&mut self.tail) } else { self.tail.split() };
        self.queue(written.freeze());
    }

    fn queue(&mut self, chunk: Bytes) {
        if !chunk.is_empty() {
            self.chunks_bytes += chunk.len();
            self.chunks.push_back(chunk);
        }
    }
}

impl Append for OutputBuffer {
    fn tail(&mut self) -> &mut BytesMut {
        &mut self.tail
    }
}

impl Buf for OutputBuffer {
    fn remaining(&self) -> usize {
        self.chunks_bytes + self.tail.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.tail, |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let tail = (!self.tail.is_empty()).then_some(&self.tail[..]);
        let chunks = self.chunks.iter().map(|chunk| &chunk[..]).chain(tail);
        let mut filled = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut sent_bytes: usize) {
        if self.tail.capacity() > MAX_KEPT_TAIL_BYTES {
            self.queue_tail();
        }
        while let Some(chunk) = self.chunks.front_mut() {
            let step_bytes = sent_bytes.min(chunk.len());
            chunk.advance(step_bytes);
            self.chunks_bytes -= step_bytes;
            sent_bytes -= step_bytes;
            if !chunk.is_empty() {
                return;
            }
            self.chunks.pop_front();
        }
        self.tail.advance(sent_bytes);
    }
}
