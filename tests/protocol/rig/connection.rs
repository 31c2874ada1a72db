//! One connection to one broker.

use std::io::{ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::net::TcpStream;

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};

use super::{TIMEOUT, versions};

pub(crate) struct Connection {
    stream: TcpStream,
    last_correlation_id: i32,
}

/// A request that has been sent, and whose response has not been read yet.
pub(crate) struct Pending<R> {
    correlation_id: i32,
    version: i16,
    request: PhantomData<R>,
}

impl Connection {
    pub(crate) fn open(address: &str) -> Connection {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Connection { stream, last_correlation_id: 0 }
    }

    /// Sends `request` in the newest version, and returns the response.
    #[track_caller]
    pub(crate) fn call<R: Request>(&mut self, request: &R) -> R::Response {
        self.call_in(*versions::<R>().end(), request)
    }

    #[track_caller]
    pub(crate) fn call_in<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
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

    /// Sends arbitrary bytes as the body of a request with a valid header.
    pub(crate) fn send_body<R: Request>(&mut self, version: i16, body: &[u8]) -> Pending<R> {
        self.last_correlation_id += 1;
        self.write(&frame::<R>(version, self.last_correlation_id, body));
        Pending { correlation_id: self.last_correlation_id, version, request: PhantomData }
    }

    /// Reads the next frame, which must hold exactly the response to `pending`.
    #[track_caller]
    pub(crate) fn receive<R: Request>(&mut self, pending: Pending<R>) -> R::Response {
        let mut frame = self.read_frame();
        let header_version = R::Response::header_version(pending.version);
        let header = ResponseHeader::decode(&mut frame, header_version).unwrap();
        assert_eq!(header.correlation_id, pending.correlation_id, "a response is out of order");
        let response = R::Response::decode(&mut frame, pending.version).unwrap();
        assert_eq!(frame, "", "bytes are left after a response in version {}", pending.version);
        response
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    #[track_caller]
    pub(crate) fn read_frame(&mut self) -> Bytes {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length).expect("a response");
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame).expect("the rest of a response");
        frame.into()
    }

    /// Waits until the broker sends a byte or closes the connection, and returns whether it closed
    /// it.
    pub(crate) fn is_closed(&mut self) -> bool {
        match self.stream.read(&mut [0]) {
            Ok(read_bytes) => read_bytes == 0,
            Err(error) => error.kind() == ErrorKind::ConnectionReset,
        }
    }
}

/// Returns a frame: its length, a header for `R`, and `body`.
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
