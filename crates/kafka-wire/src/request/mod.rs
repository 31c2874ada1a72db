//! Decodes a frame into a request.

mod apis;
mod layouts;
pub(crate) mod lengths;
mod list_offsets_v0;
mod produce;
pub(crate) mod reader;
#[cfg(test)]
mod tests;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, StrBytes};

pub use apis::{Api, Request, SUPPORTED_APIS};
pub use produce::{ProducePartition, ProduceRequest, ProduceTopic, TopicRef};
pub use reader::{MAX_ELEMENTS, ParseError};
use reader::{Reader, Width};

/// Kafka's `socket.request.max.bytes`.
pub const MAX_FRAME_BYTES: usize = 100 << 20;

/// Returns the size limit of a frame with this API key. The key comes first in a frame, so the
/// limit is known before the rest is buffered.
pub fn max_frame_bytes(key: i16) -> usize {
    match key {
        _ if key == ApiKey::Produce as i16 => MAX_FRAME_BYTES,
        // A SyncGroup request holds the assignments of a whole group.
        _ if key == ApiKey::SyncGroup as i16 => 50 << 20,
        // This is enough to fetch every partition of the largest cluster.
        _ => 10 << 20,
    }
}

/// Decodes one frame, given without its length prefix.
///
/// Bytes left over after the request are ignored, as Kafka ignores them: librdkafka sends some.
pub fn decode(frame: BytesMut) -> Result<(RequestContext, Request), RequestError> {
    decode_within(frame, MAX_ELEMENTS)
}

/// Like [`decode`], with a limit on array elements that may be lower than [`MAX_ELEMENTS`].
pub fn decode_within(
    frame: BytesMut,
    max_elements: usize,
) -> Result<(RequestContext, Request), RequestError> {
    let mut reader = Reader::new(frame, false);
    let key = reader.i16().map_err(RequestError::Header)?;
    let version = reader.i16().map_err(RequestError::Header)?;
    let correlation_id = reader.i32().map_err(RequestError::Header)?;
    let api = SUPPORTED_APIS.iter().find(|api| api.key as i16 == key);
    let api = api.ok_or(RequestError::UnsupportedApi { key })?;
    let mut context = RequestContext { api: api.key, version, correlation_id, client_id: None };

    let is_list_offsets_v0 = (api.key, version) == (ApiKey::ListOffsets, 0);
    if !api.supports(version) && !is_list_offsets_v0 {
        if api.key != ApiKey::ApiVersions {
            return Err(RequestError::UnsupportedVersion { api: api.key, version });
        }
        // The layout of a future version is unknown beyond this point.
        return Ok((RequestContext { version: 0, ..context }, Request::ApiVersionsTooNew));
    }
    // The client id keeps its fixed-width length even in flexible versions.
    context.client_id = reader.nullable(Width::I16).map_err(RequestError::Header)?.map(lossy_text);
    reader.flexible = api.key.request_header_version(version) >= 2;
    reader.skip_tagged_fields().map_err(RequestError::Header)?;

    let reader = reader.with_element_limit(max_elements.min(MAX_ELEMENTS));
    let body = match is_list_offsets_v0 {
        true => list_offsets_v0::read(reader).map(Request::ListOffsets),
        false => (api.decode)(reader, version),
    };
    match body {
        Ok(request) => Ok((context, request)),
        Err(error) => Err(RequestError::Body { api: api.key, version, error }),
    }
}

/// The fields of a request's header, which are needed to respond to it.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestContext {
    pub api: ApiKey,
    /// The version of the response. It is the request's version, or 0 for
    /// [`Request::ApiVersionsTooNew`].
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Option<StrBytes>,
}

/// A frame that gets no response. As in Kafka, the broker closes its connection.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    #[error("malformed request header: {0}")]
    Header(ParseError),
    #[error("API key {key} is not supported")]
    UnsupportedApi { key: i16 },
    #[error("version {version} of {api:?} is not supported")]
    UnsupportedVersion { api: ApiKey, version: i16 },
    #[error("malformed {api:?} request of version {version}: {error}")]
    Body { api: ApiKey, version: i16, error: ParseError },
}

/// Checks every length in a body against its `fields`, and then lets `kafka-protocol` decode it.
fn decode_checked<T: Decodable>(
    reader: Reader<BytesMut>,
    version: i16,
    fields: &'static [lengths::Field],
) -> Result<T, ParseError> {
    lengths::check(&mut reader.lookahead(), version, fields)?;
    let mut body = reader.into_rest().freeze();
    T::decode(&mut body, version).map_err(|error| ParseError::Invalid(error.to_string()))
}

/// A client id is only a label, so Kafka accepts any bytes in it.
fn lossy_text(bytes: Bytes) -> StrBytes {
    StrBytes::from_utf8(bytes.clone())
        .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into_owned().into())
}
