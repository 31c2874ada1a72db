//! One connection to one broker.

use std::io::{ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::net::TcpStream;

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::{PATIENCE, versions};

pub(crate) struct Connection {
    stream: TcpStream,
    last_correlation_id: i32,
}

/// A request that is sent, and whose answer is not read yet.
pub(crate) struct Pending<R> {
    correlation_id: i32,
    version: i16,
    request: PhantomData<R>,
}

impl Connection {
    pub(crate) fn open(address: &str) -> Connection {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Connection { stream, last_correlation_id: 0 }
    }

    /// Asks in the newest version.
    #[track_caller]
    pub(crate) fn ask<R: Request>(&mut self, request: &R) -> R::Response {
        self.ask_in(*versions::<R>().end(), request)
    }

    #[track_caller]
    pub(crate) fn ask_in<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        let pending = self.send_in(version, request);
        self.receive(pending)
    }

    pub(crate) fn send<R: Request>(&mut self, request: &R) -> Pending<R> {
        self.send_in(*versions::<R>().end(), request)
    }

    pub(crate) fn send_in<R: Request>(&mut self, version: i16, request: &R) -> Pending<R> {
        let mut body = Vec::new();
        request.encode(&mut body, version).unwrap();
        self.send_body(version, &body)
    }

    /// Sends any bytes under a good header.
    pub(crate) fn send_body<R: Request>(&mut self, version: i16, body: &[u8]) -> Pending<R> {
        self.last_correlation_id += 1;
        self.write(&frame::<R>(version, self.last_correlation_id, body));
        Pending { correlation_id: self.last_correlation_id, version, request: PhantomData }
    }

    /// Reads the next frame, which must be the answer to `pending` and nothing more.
    #[track_caller]
    pub(crate) fn receive<R: Request>(&mut self, pending: Pending<R>) -> R::Response {
        let mut frame = self.read_frame();
        let header_version = R::Response::header_version(pending.version);
        let header = ResponseHeader::decode(&mut frame, header_version).unwrap();
        assert_eq!(header.correlation_id, pending.correlation_id, "an answer is out of order");
        let response = R::Response::decode(&mut frame, pending.version).unwrap();
        assert_eq!(frame, "", "bytes are left after an answer in version {}", pending.version);
        response
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    #[track_caller]
    pub(crate) fn read_frame(&mut self) -> Bytes {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length).expect("an answer");
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame).expect("the rest of an answer");
        frame.into()
    }

    /// Waits for the broker's next move, and says whether it was to hang up.
    pub(crate) fn is_closed(&mut self) -> bool {
        match self.stream.read(&mut [0]) {
            Ok(read_bytes) => read_bytes == 0,
            Err(error) => error.kind() == ErrorKind::ConnectionReset,
        }
    }
}

/// A length, a header for `R`, and `body`.
pub(crate) fn frame<R: Request>(version: i16, correlation_id: i32, body: &[u8]) -> Vec<u8> {
    let mut header = Vec::new();
    RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some("protocol-test".into()))
        .encode(&mut header, R::header_version(version))
        .unwrap();
    [&((header.len() + body.len()) as u32).to_be_bytes(), &header[..], body].concat()
}
