//! Requests and responses on one socket.

use bytes::{Buf, BufMut, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Result;
use crate::endpoint::{Endpoint, Socket};

const PREFIX_BYTES: usize = 4;
const MIN_READ_BYTES: usize = 4 << 10;

pub(crate) struct Connection {
    socket: Box<dyn Socket>,
    received: BytesMut,
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Connection> {
        Ok(Connection { socket: endpoint.connect().await?, received: BytesMut::new() })
    }

    pub(crate) async fn call<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response> {
        self.send(&frame(version, request)?).await?;
        self.receive::<R>(version).await
    }

    pub(crate) async fn send(&mut self, frame: &[u8]) -> Result<()> {
        self.socket.write_all(frame).await?;
        Ok(self.socket.flush().await?)
    }

    /// Reads the next response. Dropping the future loses nothing.
    pub(crate) async fn receive<R: Request>(&mut self, version: i16) -> Result<R::Response> {
        loop {
            let stated =
                self.received.first_chunk().map_or(0, |&prefix| u32::from_be_bytes(prefix));
            let size_bytes = PREFIX_BYTES + stated as usize;
            if self.received.len() >= size_bytes {
                let mut frame = self.received.split_to(size_bytes).freeze();
                frame.advance(PREFIX_BYTES);
                ResponseHeader::decode(&mut frame, R::Response::header_version(version))?;
                return Ok(R::Response::decode(&mut frame, version)?);
            }
            self.received.reserve((size_bytes - self.received.len()).max(MIN_READ_BYTES));
            if self.socket.read_buf(&mut self.received).await? == 0 {
                return Err("a broker closed the connection".into());
            }
        }
    }
}

pub(crate) fn frame<R: Request>(version: i16, request: &R) -> Result<BytesMut> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_client_id(Some("load".into()));
    let mut frame = BytesMut::new();
    frame.put_u32(0);
    header.encode(&mut frame, R::header_version(version))?;
    request.encode(&mut frame, version)?;
    let size_bytes = u32::try_from(frame.len() - PREFIX_BYTES)?;
    frame[..PREFIX_BYTES].copy_from_slice(&size_bytes.to_be_bytes());
    Ok(frame)
}

pub(crate) fn check(code: i16, action: &str) -> Result<()> {
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(error) => Err(format!("cannot {action}: {error}").into()),
    }
}
