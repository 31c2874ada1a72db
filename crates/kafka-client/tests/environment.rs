//! The client over streams in memory, as the simulator runs it.

#![allow(clippy::unwrap_used, reason = "a helper fails its test by panicking")]

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use futures::future::BoxFuture;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use millrace_kafka_client::{Client, Config, Connection, Connector, Error, Stream};
use millrace_kafka_wire::request::{self, Request};
use millrace_kafka_wire::response;
use millrace_runtime::TokioRuntime;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

/// This is not a `host:port`, so only [`MemoryConnector`] can connect to it.
const ADDRESS: &str = "in memory";

/// Connects to a broker whose cluster id is the version of the Metadata request.
#[derive(Debug)]
struct MemoryConnector;

impl Connector for MemoryConnector {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        assert_eq!(address, ADDRESS);
        let (client, server) = tokio::io::duplex(4096);
        tokio::spawn(serve(server));
        Box::pin(async { Ok(Box::new(client) as Box<dyn Stream>) })
    }
}

async fn serve(mut stream: DuplexStream) -> io::Result<()> {
    loop {
        let mut frame = BytesMut::zeroed(stream.read_u32().await? as usize);
        stream.read_exact(&mut frame).await?;
        let (context, request) = request::decode(frame).unwrap();
        let mut out = BytesMut::new();
        if let Request::ApiVersions(_) = request {
            response::encode(&context, &response::api_versions(), &mut out).unwrap();
        } else {
            let cluster_id = context.version.to_string().into();
            let body = MetadataResponse::default().with_cluster_id(Some(cluster_id));
            response::encode(&context, &body, &mut out).unwrap();
        }
        stream.write_all(&out).await?;
    }
}

#[tokio::test]
async fn a_client_uses_its_connector_and_negotiates_the_version() {
    let mut config = Config::default();
    config.bootstrap_servers = vec![ADDRESS.into()];
    let client =
        Client::with_environment(config, TokioRuntime::current(), Arc::new(MemoryConnector));
    let metadata = client.metadata(None, false).await.unwrap();
    assert_eq!(metadata.cluster_id.as_deref(), Some("12"));
}

#[tokio::test]
async fn a_connection_pipelines_requests_in_the_versions_that_the_caller_chose() {
    let runtime = TokioRuntime::current();
    let mut connection =
        Connection::open(ADDRESS, &Config::default(), &*runtime, &MemoryConnector).await.unwrap();
    let request = MetadataRequest::default();
    let first = connection.send(4, &request).await.unwrap();
    let second = connection.send(13, &request).await.unwrap();
    assert_eq!(connection.receive(first).await.unwrap().cluster_id.as_deref(), Some("4"));
    assert_eq!(connection.receive(second).await.unwrap().cluster_id.as_deref(), Some("13"));

    // The response to a skipped request is not mistaken for the response to the next one.
    let _skipped = connection.send(4, &request).await.unwrap();
    assert!(matches!(connection.call(4, &request).await, Err(Error::Unreachable { .. })));
}
