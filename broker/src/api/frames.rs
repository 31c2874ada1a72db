//! Reading length-prefixed requests off a socket.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const PREFIX_BYTES: usize = 4;
/// Kafka's `socket.request.max.bytes`.
const MAX_FRAME_BYTES: usize = 100 << 20;
/// What all connections together may hold in frames that do not fit their buffers.
const BUDGET_BYTES: usize = 256 << 20;
const BUFFER_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
pub(super) struct Budget(Arc<Semaphore>);

impl Budget {
    pub(super) fn new() -> Budget {
        Budget(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }
}

/// Each frame gets an allocation of its own size, since its batches outlive the request. A small
/// one is copied out of the buffer; most of a large one is read straight into place.
#[derive(Debug)]
pub(super) struct Frames<R> {
    socket: R,
    budget: Budget,
    buffer: BytesMut,
    large: Option<(Frame, usize)>,
    received_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Frame {
    pub(super) bytes: BytesMut,
    pub(super) share: Option<OwnedSemaphorePermit>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum FrameError {
    #[error("a request states a size of {0} bytes, and the limit is {MAX_FRAME_BYTES}")]
    Size(i32),
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub(super) fn new(socket: R, budget: Budget) -> Frames<R> {
        Frames { socket, budget, buffer: BytesMut::new(), large: None, received_bytes: 0 }
    }

    /// `None` when the client has hung up. Nothing is lost if the future is dropped.
    pub(super) async fn next(&mut self) -> Result<Option<Frame>, FrameError> {
        loop {
            if let Some((frame, _)) = self.large.take_if(|(frame, size)| frame.bytes.len() == *size)
            {
                return Ok(Some(frame));
            }
            let read_bytes = if let Some((frame, size)) = &mut self.large {
                let missing_bytes = *size - frame.bytes.len();
                self.socket.read_buf(&mut (&mut frame.bytes).limit(missing_bytes)).await?
            } else {
                match self.stated_size()? {
                    Some(size) if PREFIX_BYTES + size <= self.buffer.len() => {
                        return Ok(Some(Frame { bytes: self.take_buffered(size), share: None }));
                    }
                    Some(size) if PREFIX_BYTES + size > BUFFER_BYTES => {
                        let share =
                            self.budget.0.clone().acquire_many_owned(size as u32).await.ok();
                        self.large = Some((Frame { bytes: self.take_buffered(size), share }, size));
                        continue;
                    }
                    _ => self.fill().await?,
                }
            };
            if read_bytes == 0 {
                return Ok(None);
            }
            self.received_bytes += read_bytes as u64;
        }
    }

    /// Resolves if the client hangs up while nobody reads its requests, as far as one can tell
    /// without outgrowing the buffer. Only between frames.
    pub(super) async fn hung_up(&mut self) {
        while self.buffer.len() < BUFFER_BYTES {
            if !self.fill().await.is_ok_and(|read_bytes| read_bytes > 0) {
                return;
            }
        }
        std::future::pending().await
    }

    pub(super) fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// Whether a request that holds a share of the budget is partly here.
    pub(super) fn is_within_large_frame(&self) -> bool {
        self.large.is_some()
    }

    fn stated_size(&self) -> Result<Option<usize>, FrameError> {
        let Some(&prefix) = self.buffer.first_chunk() else { return Ok(None) };
        let stated = i32::from_be_bytes(prefix);
        let size = usize::try_from(stated).ok().filter(|&size| size <= MAX_FRAME_BYTES);
        size.map(Some).ok_or(FrameError::Size(stated))
    }

    fn take_buffered(&mut self, size: usize) -> BytesMut {
        self.buffer.advance(PREFIX_BYTES);
        let mut bytes = BytesMut::with_capacity(size);
        bytes.put((&mut self.buffer).take(size));
        bytes
    }

    async fn fill(&mut self) -> io::Result<usize> {
        let room_bytes = BUFFER_BYTES - self.buffer.len();
        self.buffer.reserve(room_bytes);
        self.socket.read_buf(&mut (&mut self.buffer).limit(room_bytes)).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn frames_come_out_whole_however_the_bytes_arrive() {
        let edge = BUFFER_BYTES - PREFIX_BYTES;
        let bodies = [0, 5, edge, 1, edge + 1, 100_000, 7].map(|size| vec![size as u8; size]);
        let framed = |body: &Vec<u8>| [&(body.len() as i32).to_be_bytes(), &body[..]].concat();
        for pipe_bytes in [3, 1000, 1 << 20] {
            let (mut client, server) = tokio::io::duplex(pipe_bytes);
            let sent: Vec<u8> = bodies.iter().flat_map(framed).collect();
            tokio::spawn(async move { client.write_all(&sent).await });
            let budget = Budget::new();
            let mut frames = Frames::new(server, budget.clone());
            for body in &bodies {
                assert_eq!(frames.next().await.unwrap().unwrap().bytes, body);
            }
            assert!(frames.next().await.unwrap().is_none());
            assert_eq!(budget.0.available_permits(), BUDGET_BYTES);
        }
    }

    #[tokio::test]
    async fn a_size_out_of_bounds_is_refused_before_anything_is_reserved() {
        for size in [-1, MAX_FRAME_BYTES as i32 + 1] {
            let prefix = size.to_be_bytes();
            let refusal = Frames::new(&prefix[..], Budget::new()).next().await;
            assert!(matches!(refusal, Err(FrameError::Size(stated)) if stated == size));
        }
    }
}
