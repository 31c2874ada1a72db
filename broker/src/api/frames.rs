//! Reading length-prefixed requests off a socket.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use kafka_protocol::messages::ApiKey;
use millrace_kafka_wire::request::{MAX_FRAME_BYTES, max_frame_bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::budget::{Budget, Claim, Share};
use super::oversized;

const PRODUCE: i16 = ApiKey::Produce as i16;
const PREFIX_BYTES: usize = 4;
const BUFFER_BYTES: usize = 16 << 10;

/// Each frame gets an allocation of its own size, since its batches outlive the request. A small
/// one is copied out of the buffer; most of a large one is read straight into place.
#[derive(Debug)]
pub(super) struct Frames<R> {
    socket: R,
    /// For frames that do not fit the buffer.
    budget: Budget,
    /// The largest frame that this broker has memory for.
    max_bytes: usize,
    buffer: BytesMut,
    claim: Option<Claim>,
    /// What has come of a frame, and a share of its whole size.
    large: Option<(BytesMut, Share)>,
    received_bytes: u64,
}

#[derive(Debug)]
pub(super) enum Frame {
    Whole {
        bytes: BytesMut,
        share: Option<Share>,
    },
    /// A Produce request that is too large for this broker's memory. [`Frames::skip_records`] must
    /// come next.
    Oversized {
        size_bytes: usize,
    },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum FrameError {
    #[error("a request states a size of {stated} bytes, and the limit is {max_bytes}")]
    Size { stated: i32, max_bytes: usize },
    #[error("a request is too large for the broker's memory, and cannot be told so")]
    Oversized,
    #[error("a request comes too slowly, and others need the memory")]
    Stalled,
    #[error(transparent)]
    Socket(#[from] io::Error),
}

impl FrameError {
    pub(super) fn is_of_size(&self) -> bool {
        matches!(self, FrameError::Size { .. })
    }
}

impl<R: AsyncRead + Unpin> Frames<R> {
    pub(super) fn new(socket: R, budget: Budget, max_bytes: usize) -> Frames<R> {
        let buffer = BytesMut::new();
        Frames { socket, budget, max_bytes, buffer, claim: None, large: None, received_bytes: 0 }
    }

    /// `None` when the client has hung up. Nothing is lost if the future is dropped.
    pub(super) async fn next(&mut self) -> Result<Option<Frame>, FrameError> {
        loop {
            let whole = self.large.take_if(|(bytes, share)| bytes.len() == share.size_bytes());
            if let Some((bytes, share)) = whole {
                return Ok(Some(Frame::Whole { bytes, share: Some(share) }));
            }
            let read_bytes = if let Some((bytes, share)) = &mut self.large {
                let missing_bytes = share.size_bytes() - bytes.len();
                let mut room = bytes.limit(missing_bytes);
                let read_bytes = tokio::select! {
                    biased;
                    read = self.socket.read_buf(&mut room) => read?,
                    () = share.stalled() => return Err(FrameError::Stalled),
                };
                share.note_moved(read_bytes);
                read_bytes
            } else {
                match self.stated_size()? {
                    Some(size) if PREFIX_BYTES + size <= self.buffer.len() => {
                        return Ok(Some(Frame::Whole {
                            bytes: self.take_buffered(size),
                            share: None,
                        }));
                    }
                    Some(size_bytes) if size_bytes > self.max_bytes && self.key().is_some() => {
                        return Ok(Some(Frame::Oversized { size_bytes }));
                    }
                    // Not before, so that a length alone reserves nothing.
                    Some(size) if self.buffer.len() == BUFFER_BYTES => {
                        let share = self.reserve(size).await;
                        self.large = Some((self.take_buffered(size), share));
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

    /// Reads an oversized Produce request, and returns it without its records. The connection cannot
    /// go on if the future is dropped.
    pub(super) async fn skip_records(&mut self, size_bytes: usize) -> Result<BytesMut, FrameError> {
        let buffered = self.buffer.split();
        let rest = AsyncReadExt::chain(&buffered[PREFIX_BYTES..], &mut self.socket);
        self.received_bytes += size_bytes as u64;
        oversized::without_records(rest.take(size_bytes as u64)).await
    }

    /// The same as [`Frames::next`], for frames that need nothing of the budget.
    pub(super) async fn next_small(
        &mut self,
        max_bytes: usize,
    ) -> Result<Option<BytesMut>, FrameError> {
        assert!(PREFIX_BYTES + max_bytes <= BUFFER_BYTES);
        loop {
            match self.stated_size()? {
                Some(size) if size > max_bytes => {
                    return Err(FrameError::Size { stated: size as i32, max_bytes });
                }
                Some(size) if PREFIX_BYTES + size <= self.buffer.len() => {
                    return Ok(Some(self.take_buffered(size)));
                }
                _ if self.fill().await? == 0 => return Ok(None),
                _ => {}
            }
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

    /// Whether such a request, or one that waits for its share, needs [`Frames::next`] to go on.
    pub(super) fn has_begun(&self) -> bool {
        self.large.is_some() || self.claim.is_some()
    }

    /// Gives back what an unfinished request holds. No more can be read afterwards.
    pub(super) fn abandon(&mut self) {
        (self.large, self.claim) = (None, None);
    }

    fn stated_size(&self) -> Result<Option<usize>, FrameError> {
        let Some((&prefix, _)) = self.buffer.split_first_chunk() else { return Ok(None) };
        let stated = i32::from_be_bytes(prefix);
        let max_bytes = match self.key() {
            None | Some(PRODUCE) => MAX_FRAME_BYTES,
            Some(key) => max_frame_bytes(key).min(self.max_bytes),
        };
        let size = usize::try_from(stated).ok().filter(|&size| size <= max_bytes);
        size.map(Some).ok_or(FrameError::Size { stated, max_bytes })
    }

    /// The API key of the next frame, once it has come.
    fn key(&self) -> Option<i16> {
        self.buffer.get(PREFIX_BYTES..)?.first_chunk().map(|&key| i16::from_be_bytes(key))
    }

    async fn reserve(&mut self, size: usize) -> Share {
        let mut share = self.budget.empty_share();
        if self.claim.is_some() || !share.try_cover(size) {
            share = self.claim.get_or_insert_with(|| self.budget.claim(size)).granted().await;
            self.claim = None;
        }
        share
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

    const BUDGET_BYTES: usize = 256 << 20;

    #[tokio::test]
    async fn frames_come_out_whole_however_the_bytes_arrive() {
        let edge = BUFFER_BYTES - PREFIX_BYTES;
        let bodies = [0, 5, edge, 1, edge + 1, 100_000, 7].map(|size| vec![size as u8; size]);
        let framed = |body: &Vec<u8>| [&(body.len() as i32).to_be_bytes(), &body[..]].concat();
        for pipe_bytes in [3, 1000, 1 << 20] {
            let (mut client, server) = tokio::io::duplex(pipe_bytes);
            let sent: Vec<u8> = bodies.iter().flat_map(framed).collect();
            tokio::spawn(async move { client.write_all(&sent).await });
            let budget = Budget::new(BUDGET_BYTES);
            let mut frames = Frames::new(server, budget.clone(), MAX_FRAME_BYTES);
            for body in &bodies {
                let frame = frames.next().await.unwrap();
                assert!(matches!(frame, Some(Frame::Whole { bytes, .. }) if bytes == body));
            }
            assert!(frames.next().await.unwrap().is_none());
            assert_eq!(budget.free_bytes(), BUDGET_BYTES);
        }
    }

    #[tokio::test]
    async fn a_size_out_of_bounds_is_refused_before_anything_is_reserved() {
        let (produce, metadata) = (&[0, 0][..], &[0, 3][..]);
        let most = MAX_FRAME_BYTES as i32;
        for (size, key, is_refused) in [
            (-1, &[][..], true),
            (most + 1, &[], true),
            (most, produce, false),
            ((10 << 20) + 1, metadata, true),
            (10 << 20, metadata, false),
        ] {
            let (sent, budget) = ([&size.to_be_bytes(), key].concat(), Budget::new(BUDGET_BYTES));
            let mut frames = Frames::new(&sent[..], budget.clone(), MAX_FRAME_BYTES);
            let outcome = frames.next().await;
            let refused = matches!(outcome, Err(FrameError::Size { stated, .. }) if stated == size);
            assert_eq!((refused, budget.held_bytes()), (is_refused, 0), "{size}");
        }
    }
}
