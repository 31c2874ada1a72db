//! Encodes a response as a frame, and checks the lengths in another broker's response.

mod fetch;
mod layouts;
mod output;
#[cfg(test)]
mod tests;

use bytes::{BufMut, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, ListOffsetsResponse};
use kafka_protocol::protocol::{Encodable, HeaderVersion};

pub use fetch::{
    AbortedTransaction, Endpoint, FetchResponse, FetchedPartition, FetchedTopic, encode_fetch,
};
pub use layouts::check_lengths;
pub use output::OutputBuffer;

use crate::request::{Api, RequestContext, SUPPORTED_APIS};

const LENGTH_PREFIX_BYTES: usize = 4;

/// Appends the frame of the response `body`, including its length prefix.
///
/// After an error, `out` is unchanged. `kafka-protocol` rejects some fields that are set although
/// the version lacks them, so set those only in the versions that have them.
pub fn encode<T: Encodable + HeaderVersion>(
    context: &RequestContext,
    body: &T,
    out: &mut impl Append,
) -> Result<(), EncodeError> {
    let out = out.tail();
    let start = out.len();
    out.put_i32(0);
    out.put_i32(context.correlation_id);
    if T::header_version(context.version) >= 1 {
        out.put_u8(0); // No tagged fields.
    }
    let length = body
        .encode(out, context.version)
        .map_err(|error| EncodeError::new(context, error))
        .and_then(|()| frame_length(context, out.len() - start - LENGTH_PREFIX_BYTES))
        .inspect_err(|_| out.truncate(start))?;
    out[start..start + LENGTH_PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// Like [`encode`], for the one version that `kafka-protocol` lacks. It has a list of offsets for
/// each partition.
pub fn encode_list_offsets_v0(
    context: &RequestContext,
    body: &ListOffsetsResponse,
    out: &mut impl Append,
) -> Result<(), EncodeError> {
    let mut frame = context.correlation_id.to_be_bytes().to_vec();
    // The casts are safe: the names and the counts come from a request with fields of the same
    // widths.
    frame.put_i32(body.topics.len() as i32);
    for topic in &body.topics {
        frame.put_i16(topic.name.len() as i16);
        frame.put_slice(topic.name.as_bytes());
        frame.put_i32(topic.partitions.len() as i32);
        for partition in &topic.partitions {
            frame.put_i32(partition.partition_index);
            frame.put_i16(partition.error_code);
            frame.put_i32((partition.error_code == 0).into());
            if partition.error_code == 0 {
                frame.put_i64(partition.offset);
            }
        }
    }
    let length = frame_length(context, frame.len())?;
    let out = out.tail();
    out.put_i32(length);
    out.put_slice(&frame);
    Ok(())
}

/// What [`encode`] can write to: a `BytesMut` or an [`OutputBuffer`].
pub trait Append {
    /// The buffer whose end is the end of everything written so far.
    fn tail(&mut self) -> &mut BytesMut;
}

impl Append for BytesMut {
    fn tail(&mut self) -> &mut BytesMut {
        self
    }
}

/// A response that its version cannot express.
#[derive(Debug, thiserror::Error)]
#[error("cannot encode a {api:?} response of version {version}: {reason}")]
pub struct EncodeError {
    api: ApiKey,
    version: i16,
    reason: String,
}

impl EncodeError {
    fn new(context: &RequestContext, reason: impl ToString) -> Self {
        EncodeError { api: context.api, version: context.version, reason: reason.to_string() }
    }
}

/// Returns the response to ApiVersions, which lists all of [`SUPPORTED_APIS`].
///
/// Clients use the newer transaction protocol only if its feature is finalized (KIP-890).
pub fn api_versions() -> ApiVersionsResponse {
    let name = "transaction.version";
    let level = 2;
    let supported = SupportedFeatureKey::default().with_min_version(level).with_max_version(level);
    let finalized =
        FinalizedFeatureKey::default().with_min_version_level(level).with_max_version_level(level);
    ApiVersionsResponse::default()
        .with_api_keys(SUPPORTED_APIS.iter().map(advertised).collect())
        .with_supported_features(vec![supported.with_name(name.into())])
        .with_finalized_features_epoch(1)
        .with_finalized_features(vec![finalized.with_name(name.into())])
}

/// Returns the response to an ApiVersions request that is too new. It lists the versions that the
/// client can retry with (KIP-511).
pub fn api_versions_too_new() -> ApiVersionsResponse {
    let own = SUPPORTED_APIS.iter().filter(|api| api.key == ApiKey::ApiVersions);
    ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(own.map(advertised).collect())
}

fn advertised(api: &Api) -> ApiVersion {
    ApiVersion::default()
        .with_api_key(api.key as i16)
        .with_min_version(api.advertised_min_version)
        .with_max_version(api.max_version)
}

fn frame_length(context: &RequestContext, size_bytes: usize) -> Result<i32, EncodeError> {
    i32::try_from(size_bytes).map_err(|_| EncodeError::new(context, "the frame exceeds 2 GiB"))
}
