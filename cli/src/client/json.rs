//! Reads and writes a record as one line of JSON. Bytes that are not UTF-8 are written in base64,
//! in a separate field such as `valueBase64`.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use millrace_ids::Timestamp;
use millrace_kafka_client::{TopicPartition, consumer, producer};
use serde::{Deserialize, Deserializer, Serialize};

use crate::terminal::escape_json;

/// A field that is absent (`None`), null (`Some(None)`) or a string.
type Text<'a> = Option<Option<Cow<'a, str>>>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Line<'a> {
    /// On input, the topic and the offset are accepted and ignored.
    topic: Option<Cow<'a, str>>,
    partition: Option<i32>,
    offset: Option<i64>,
    timestamp: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_present")]
    key: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_present")]
    value: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    headers: Vec<Header<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Header<'a> {
    key: Cow<'a, str>,
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "deserialize_present"
    )]
    value: Text<'a>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
}

/// Distinguishes a null field from an absent one.
fn deserialize_present<'de, 'a, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Text<'a>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

pub(super) fn write(out: &mut Vec<u8>, partition: &TopicPartition, record: consumer::Record<'_>) {
    let headers = record.headers.map(|(name, value)| {
        let (value, value_base64) = encode(value);
        Header { key: String::from_utf8_lossy(name), value, value_base64 }
    });
    let (key, key_base64) = encode(record.key);
    let (value, value_base64) = encode(record.value);
    let line = Line {
        topic: Some(Cow::Borrowed(&partition.topic)),
        partition: Some(partition.index),
        offset: Some(record.offset.0),
        timestamp: Some(record.timestamp.0),
        key,
        key_base64,
        value,
        value_base64,
        headers: headers.collect(),
    };
    let json = serde_json::to_string(&line).expect("a record serializes to JSON");
    out.extend_from_slice(escape_json(&json).as_bytes());
}

pub(super) fn read(text: &[u8]) -> Result<producer::Record, String> {
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err("expected an object, such as {\"key\": \"k\", \"value\": \"v\"}".into());
    }
    let line: Line = serde_json::from_slice(text)
        .map_err(|error| error.to_string().replace(" at line 1 ", " at "))?;
    // A missing value must not become a tombstone, which would delete its key from a compacted
    // topic.
    if line.value.is_none() && line.value_base64.is_none() {
        return Err("value is missing; a tombstone has \"value\": null".into());
    }
    let decode_header = |header: Header| {
        let value = decode("a header's value", header.value, header.value_base64)?;
        Ok((header.key.into_owned(), value))
    };
    Ok(producer::Record {
        partition: line.partition,
        timestamp: line.timestamp.map(Timestamp),
        key: decode("key", line.key, line.key_base64)?,
        value: decode("value", line.value, line.value_base64)?,
        headers: line.headers.into_iter().map(decode_header).collect::<Result<_, String>>()?,
    })
}

fn encode(bytes: Option<&[u8]>) -> (Text<'_>, Option<String>) {
    let Some(bytes) = bytes else { return (Some(None), None) };
    match str::from_utf8(bytes) {
        Ok(text) => (Some(Some(Cow::Borrowed(text))), None),
        Err(_) => (None, Some(BASE64.encode(bytes))),
    }
}

fn decode(name: &str, text: Text<'_>, base64: Option<String>) -> Result<Option<Bytes>, String> {
    match (text.flatten(), base64) {
        (text, None) => Ok(text.map(|text| text.into_owned().into())),
        (None, Some(encoded)) => BASE64
            .decode(encoded)
            .map(|bytes| Some(bytes.into()))
            .map_err(|error| format!("{name} is not base64: {error}")),
        (Some(_), Some(_)) => Err(format!("{name} is given both as text and in base64")),
    }
}
