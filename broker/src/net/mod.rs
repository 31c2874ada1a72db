//! Listeners, connections and framing for Kafka clients.
//!
//! Only `acceptor` and `listener` touch sockets. Everything else works on any byte stream.

mod acceptor;
mod admission;
mod certificate_expiry;
mod connection;
mod frame_error;
mod frames;
mod listener;
mod oversized;
mod response_writer;
mod sasl_exchange;
mod server;
mod stream;
mod tls;

pub(crate) use acceptor::accept_clients;
pub(crate) use certificate_expiry::track_certificate_expiry;
pub(crate) use listener::BoundListener;
pub use listener::Listener;
pub use server::KafkaServer;
