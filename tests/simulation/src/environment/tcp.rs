//! Byte streams between Kafka clients and brokers.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::future::BoxFuture;
use millrace_kafka_client::{Connector, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::network::{handshake, server_on};
use super::socket::{self, Machine, Packet, Socket};

/// Opens connections from one machine.
#[derive(Debug)]
pub(crate) struct TcpConnector(pub(crate) Machine);

impl Connector for TcpConnector {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let broker = Machine::at(address.parse().map_err(io::Error::other)?);
            handshake((self.0, broker)).await?;
            let server = server_on(broker)?;
            let accept = server.accept_kafka.as_ref().ok_or(ErrorKind::ConnectionRefused)?;
            let (client_end, server_end) = socket::pair((self.0, broker), false);
            accept(self.0, server_end);
            Ok(Box::new(TcpStream::new(client_end)) as Box<dyn Stream>)
        })
    }
}

#[derive(Debug)]
pub(crate) struct TcpStream {
    socket: Socket,
    unread: Bytes,
}

impl TcpStream {
    pub(crate) fn new(socket: Socket) -> TcpStream {
        TcpStream { socket, unread: Bytes::new() }
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.socket.1.poll_receive(context))? {
                Packet::Data(bytes) => self.unread = bytes,
                _ => return Poll::Ready(Ok(())),
            }
        }
        let size_bytes = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(size_bytes));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket.0.send(Packet::Data(Bytes::copy_from_slice(bytes)));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.0.send(Packet::End);
        Poll::Ready(Ok(()))
    }
}
