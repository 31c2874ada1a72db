//! Reads length-prefixed requests from a client.

use std::io;

use bytes::{Buf, BufMut, BytesMut};
use kafka_protocol::messages::ApiKey;
use millrace_kafka_wire::request::{MAX_FRAME_BYTES, max_frame_bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::frame_error::FrameError;
use super::oversized;
use crate::memory::{Budget, Claim, Reservation};

const PRODUCE: i16 = ApiKey::Produce as i16;
const PREFIX_BYTES: usize = 4;
const BUFFER_BYTES: usize = 16 << 10;

/// Each frame gets an allocation of its own size, since its batches outlive the request. A small
/// frame is copied out of the buffer. Most of a large frame is read straight into place.
#[derive(Debug)]
pub(super) struct FrameReader<R> {
    stream: R,
    /// A frame that does not fit `buffer` reserves its memory from this budget.
    budget: Budget,
    /// The largest frame that this broker has memory for.
    max_bytes: usize,
    buffer: BytesMut,
    /// This is set while a large frame waits for its memory.
    claim: Option<Claim>,
    /// The part of a frame that has arrived, with a reservation for the whole frame.
    large_frame: Option<(BytesMut, Reservation)>,
    received_bytes: u64,
}

#[derive(Debug)]
pub(super) enum Frame {
    Whole {
        bytes: BytesMut,
        reservation: Option<Reservation>,
    },
    /// A Produce request that is too large for this broker's memory. [`FrameReader::skip_records`] must
    /// come next.
    Oversized {
        size_bytes: usize,
    },
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub(super) fn new(stream: R, budget: Budget, max_bytes: usize) -> FrameReader<R> {
        let buffer = BytesMut::new();
        FrameReader {
            stream,
            budget,
            max_bytes,
            buffer,
            claim: None,
            large_frame: None,
            received_bytes: 0,
        }
    }

    /// Returns `None` when the client has disconnected. Nothing is lost if the future is dropped.
    pub(super) async fn next(&mut self) -> Result<Option<Frame>, FrameError> {
        loop {
            let whole = self
                .large_frame
                .take_if(|(bytes, reservation)| bytes.len() == reservation.size_bytes());
            if let Some((bytes, reservation)) = whole {
                return Ok(Some(Frame::Whole { bytes, reservation: Some(reservation) }));
            }
            let read_bytes = if let Some((bytes, reservation)) = &mut self.large_frame {
                let missing_bytes = reservation.size_bytes() - bytes.len();
                let mut room = bytes.limit(missing_bytes);
                let read_bytes = tokio::select! {
                    biased;
                    read = self.stream.read_buf(&mut room) => read?,
                    () = reservation.stalled() => return Err(FrameError::Stalled),
                };
                reservation.record_transfer(read_bytes);
                read_bytes
            } else {
                match self.stated_size()? {
                    Some(size) if PREFIX_BYTES + size <= self.buffer.len() => {
                        return Ok(Some(Frame::Whole {
                            bytes: self.take_buffered(size),
                            reservation: None,
                        }));
                    }
                    Some(size_bytes) if size_bytes > self.max_bytes && self.api_key().is_some() => {
                        return Ok(Some(Frame::Oversized { size_bytes }));
                    }
                    // The buffer must fill first, so that a length alone reserves nothing.
                    Some(size) if self.buffer.len() == BUFFER_BYTES => {
                        let reservation = self.reserve(size).await;
                        self.large_frame = Some((self.take_buffered(size), reservation));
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
        let rest = AsyncReadExt::chain(&buffered[PREFIX_BYTES..], &mut self.stream);
        self.received_bytes += size_bytes as u64;
        oversized::without_records(rest.take(size_bytes as u64)).await
    }

    /// This is like [`FrameReader::next`], but only for frames that need no reservation.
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

    /// Completes if the client disconnects while its requests are not being read, as far as that
    /// shows before the buffer is full. This may be called only between frames.
    pub(super) async fn disconnected(&mut self) {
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

    /// Returns whether a request that holds a reservation has partly arrived.
    pub(super) fn is_within_large_frame(&self) -> bool {
        self.large_frame.is_some()
    }

    /// Returns whether a request holds a reservation or waits for one, so that [`FrameReader::next`] must go on.
    pub(super) fn has_large_frame_begun(&self) -> bool {
        self.large_frame.is_some() || self.claim.is_some()
    }

    /// Releases the memory of an unfinished request. Nothing more can be read afterwards.
    pub(super) fn abandon(&mut self) {
        (self.large_frame, self.claim) = (None, None);
    }

    fn stated_size(&self) -> Result<Option<usize>, FrameError> {
        let Some((&prefix, _)) = self.buffer.split_first_chunk() else { return Ok(None) };
        let stated = i32::from_be_bytes(prefix);
        let max_bytes = match self.api_key() {
            None | Some(PRODUCE) => MAX_FRAME_BYTES,
            Some(api_key) => max_frame_bytes(api_key).min(self.max_bytes),
        };
        let size = usize::try_from(stated).ok().filter(|&size| size <= max_bytes);
        size.map(Some).ok_or(FrameError::Size { stated, max_bytes })
    }

    /// Returns the API key of the next frame, once it has arrived.
    fn api_key(&self) -> Option<i16> {
        self.buffer.get(PREFIX_BYTES..)?.first_chunk().map(|&api_key| i16::from_be_bytes(api_key))
    }

    async fn reserve(&mut self, size: usize) -> Reservation {
        let mut reservation = self.budget.empty_reservation();
        if self.claim.is_some() || !reservation.try_grow_to(size) {
            reservation = self.claim.get_or_insert_with(|| self.budget.claim(size)).granted().await;
            self.claim = None;
        }
        reservation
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
        self.stream.read_buf(&mut (&mut self.buffer).limit(room_bytes)).await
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
            let budget = Budget::for_test(BUDGET_BYTES);
            let mut frames = FrameReader::new(server, budget.clone(), MAX_FRAME_BYTES);
            for body in &bodies {
                let frame = frames.next().await.unwrap();
                assert!(matches!(frame, Some(Frame::Whole { bytes, .. }) if bytes == body));
            }
            assert!(frames.next().await.unwrap().is_none());
            assert_eq!(budget.free_bytes(), BUDGET_BYTES);
        }
    }

    #[tokio::test]
    async fn a_size_out_of_bounds_is_rejected_before_anything_is_reserved() {
        let (produce, metadata) = (&[0, 0][..], &[0, 3][..]);
        let most = MAX_FRAME_BYTES as i32;
        for (size, api_key, should_reject) in [
            (-1, &[][..], true),
            (most + 1, &[], true),
            (most, produce, false),
            ((10 << 20) + 1, metadata, true),
            (10 << 20, metadata, false),
        ] {
            let (sent, budget) =
                ([&size.to_be_bytes(), api_key].concat(), Budget::for_test(BUDGET_BYTES));
            let mut frames = FrameReader::new(&sent[..], budget.clone(), MAX_FRAME_BYTES);
            let outcome = frames.next().await;
            let is_rejected =
                matches!(outcome, Err(FrameError::Size { stated, .. }) if stated == size);
            assert_eq!((is_rejected, budget.held_bytes()), (should_reject, 0), "{size}");
        }
    }
}
