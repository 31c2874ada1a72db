//! gRPC's length-prefixed messages, with the records in them passed by reference.
//!
//! tonic's codecs copy every message into one buffer at each end.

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
/// Below this, copying costs less than an HTTP/2 frame of its own.
const MIN_SHARED_BYTES: usize = 32 << 10;
const ITEMS_FIELD: u32 = 1;
const RECORDS_FIELD: u32 = 2;
const BATCHES_FIELD: u32 = 2;

/// The messages that the other end of a stream sends.
#[derive(Debug)]
pub struct InboundStream<M> {
    body: Body,
    received: SegmentedBuf<Bytes>,
    /// Of the message whose prefix has been taken.
    size_bytes: Option<usize>,
    kind: PhantomData<fn() -> M>,
}

impl<M: Message + Default> InboundStream<M> {
    pub(crate) fn new(body: Body) -> InboundStream<M> {
        InboundStream { body, received: SegmentedBuf::new(), size_bytes: None, kind: PhantomData }
    }

    /// `None` at the stream's end. Nothing is lost if the future is dropped.
    pub async fn message(&mut self) -> Result<Option<M>, Status> {
        loop {
            if let Some(message) = self.take()? {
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

    fn take(&mut self) -> Result<Option<M>, Status> {
        if self.size_bytes.is_none() && self.received.remaining() >= PREFIX_BYTES {
            let (flags, size_bytes) = (self.received.get_u8(), self.received.get_u32() as usize);
            if flags != 0 {
                return Err(Status::unimplemented("a message is compressed"));
            } else if size_bytes > MAX_MESSAGE_BYTES {
                return Err(Status::out_of_range(format!("a message has {size_bytes} bytes")));
            }
            self.size_bytes = Some(size_bytes);
        }
        let whole = self.size_bytes.take_if(|size| *size <= self.received.remaining());
        let decoded = whole.map(|size| M::decode((&mut self.received).take(size))).transpose();
        decoded.map_err(|error| Status::internal(error.to_string()))
    }
}

pub(crate) fn check_status(headers: &hyper::HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|it| it.code() != Code::Ok).map_or(Ok(()), Err)
}

pub(crate) fn encode(message: &impl Message) -> Bytes {
    let size_bytes = message.encoded_len();
    let mut bytes = begin(size_bytes, size_bytes);
    message.encode_raw(&mut bytes);
    bytes.freeze()
}

/// The chunks of one message. Each large run of batches is one, and so arrives in one piece.
pub(crate) fn encode_sharing(message: LeaderMessage) -> Vec<Bytes> {
    let size_bytes = message.encoded_len();
    let (mut chunks, mut own) = (Vec::new(), begin(size_bytes, size_bytes.min(MIN_SHARED_BYTES)));
    LeaderMessage { items: Vec::new(), ..message }.encode_raw(&mut own);
    for item in message.items {
        let item_bytes = item.encoded_len();
        match item.kind {
            Some(Kind::Records(mut records)) if records.batches.len() >= MIN_SHARED_BYTES => {
                begin_field(ITEMS_FIELD, item_bytes, &mut own);
                Item { kind: None, ..item }.encode_raw(&mut own);
                begin_field(RECORDS_FIELD, records.encoded_len(), &mut own);
                let batches = std::mem::take(&mut records.batches);
                records.encode_raw(&mut own);
                begin_field(BATCHES_FIELD, batches.len(), &mut own);
                chunks.extend([own.split().freeze(), batches]);
            }
            _ => message::encode(ITEMS_FIELD, &item, &mut own),
        }
    }
    chunks.extend((!own.is_empty()).then(|| own.freeze()));
    chunks
}

fn begin(size_bytes: usize, reserved_bytes: usize) -> BytesMut {
    let mut bytes = BytesMut::with_capacity(PREFIX_BYTES + reserved_bytes);
    bytes.put_u8(0);
    bytes.put_u32(size_bytes.try_into().expect("a message is below 4 GiB"));
    bytes
}

fn begin_field(number: u32, size_bytes: usize, bytes: &mut BytesMut) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(size_bytes as u64, bytes);
}
