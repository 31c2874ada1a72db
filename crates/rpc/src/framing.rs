//! gRPC's length-prefixed messages, encoded and decoded without copying the records in them.
//!
//! tonic's own codecs copy every message into one buffer, at both ends.

use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use http_body_util::BodyExt;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};
use tonic::body::Body;
use tonic::{Code, Status};

use crate::MAX_MESSAGE_BYTES;
use crate::proto::LeaderMessage;
use crate::proto::leader_message::Item;
use crate::proto::leader_message::item::Kind;

const PREFIX_BYTES: usize = 5;
/// Smaller record batches are copied, which costs less than an HTTP/2 frame of their own.
const MIN_SHARED_BYTES: usize = 32 << 10;
const ITEMS_FIELD: u32 = 1;
const RECORDS_FIELD: u32 = 2;
const BATCHES_FIELD: u32 = 2;

/// The messages that the other end of a stream sends.
#[derive(Debug)]
pub struct InboundStream<M> {
    body: Body,
    received: SegmentedBuf<Bytes>,
    /// The size of the next message, once its prefix has been read.
    size_bytes: Option<usize>,
    kind: PhantomData<fn() -> M>,
}

impl<M: Message + Default> InboundStream<M> {
    pub(crate) fn new(body: Body) -> InboundStream<M> {
        InboundStream { body, received: SegmentedBuf::new(), size_bytes: None, kind: PhantomData }
    }

    /// Returns the next message, or `None` at the end of the stream. Dropping the future loses
    /// nothing.
    pub async fn message(&mut self) -> Result<Option<M>, Status> {
        loop {
            if let Some(message) = self.try_decode()? {
                return Ok(Some(message));
            }
            match self.body.frame().await.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(chunk)) => self.received.push(chunk),
                Some(Err(frame)) => frame.trailers_ref().map_or(Ok(()), check_status)?,
                None if self.size_bytes.is_none() && !self.received.has_remaining() => {
                    return Ok(None);
                }
                None => return Err(Status::internal("the stream ends inside a message")),
            }
        }
    }

    /// Decodes the next message, if all of it has been received.
    fn try_decode(&mut self) -> Result<Option<M>, Status> {
        if self.size_bytes.is_none() && self.received.remaining() >= PREFIX_BYTES {
            let flags = self.received.get_u8();
            let size_bytes = self.received.get_u32() as usize;
            if flags != 0 {
                return Err(Status::unimplemented("compressed messages are not supported"));
            }
            if size_bytes > MAX_MESSAGE_BYTES {
                return Err(Status::out_of_range(format!(
                    "a message of {size_bytes} bytes is too large"
                )));
            }
            self.size_bytes = Some(size_bytes);
        }
        let received_bytes = self.received.remaining();
        let Some(size_bytes) = self.size_bytes.take_if(|size| *size <= received_bytes) else {
            return Ok(None);
        };
        match M::decode((&mut self.received).take(size_bytes)) {
            Ok(message) => Ok(Some(message)),
            Err(error) => Err(Status::internal(error.to_string())),
        }
    }
}

pub(crate) fn check_status(headers: &hyper::HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(()),
    }
}

pub(crate) fn encode(message: &impl Message) -> Bytes {
    let size_bytes = message.encoded_len();
    let mut bytes = begin_message(size_bytes, size_bytes);
    message.encode_raw(&mut bytes);
    bytes.freeze()
}

/// Encodes one message as a list of chunks. Each large run of batches is a chunk of its own, so it
/// is not copied and arrives in one piece.
pub(crate) fn encode_sharing(message: LeaderMessage) -> Vec<Bytes> {
    let size_bytes = message.encoded_len();
    let mut chunks = Vec::new();
    let mut buffer = begin_message(size_bytes, size_bytes.min(MIN_SHARED_BYTES));
    LeaderMessage { items: Vec::new(), ..message }.encode_raw(&mut buffer);
    for item in message.items {
        let item_bytes = item.encoded_len();
        match item.kind {
            Some(Kind::Records(mut records)) if records.batches.len() >= MIN_SHARED_BYTES => {
                begin_field(ITEMS_FIELD, item_bytes, &mut buffer);
                Item { kind: None, ..item }.encode_raw(&mut buffer);
                begin_field(RECORDS_FIELD, records.encoded_len(), &mut buffer);
                let batches = std::mem::take(&mut records.batches);
                records.encode_raw(&mut buffer);
                begin_field(BATCHES_FIELD, batches.len(), &mut buffer);
                chunks.extend([buffer.split().freeze(), batches]);
            }
            _ => message::encode(ITEMS_FIELD, &item, &mut buffer),
        }
    }
    if !buffer.is_empty() {
        chunks.push(buffer.freeze());
    }
    chunks
}

fn begin_message(size_bytes: usize, reserved_bytes: usize) -> BytesMut {
    let mut bytes = BytesMut::with_capacity(PREFIX_BYTES + reserved_bytes);
    bytes.put_u8(0);
    bytes.put_u32(size_bytes.try_into().expect("a message is below 4 GiB"));
    bytes
}

fn begin_field(number: u32, size_bytes: usize, bytes: &mut BytesMut) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(size_bytes as u64, bytes);
}
