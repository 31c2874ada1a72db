//! A record as one line of JSON. Bytes that are not UTF-8 go in base64, under a name of their own.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use millrace_ids::Timestamp;
use millrace_kafka_client::{TopicPartition, consumer, producer};
use serde::{Deserialize, Deserializer, Serialize};

use crate::terminal::safe_json;

/// Absent, null, or text.
type Text<'a> = Option<Option<Cow<'a, str>>>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Line<'a> {
    /// Read, and not used, like the offset.
    topic: Option<Cow<'a, str>>,
    partition: Option<i32>,
    offset: Option<i64>,
    timestamp: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    key: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    value: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    headers: Vec<Header<'a>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Header<'a> {
    key: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    value: Text<'a>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
}

fn present<'de, 'a, D: Deserializer<'de>>(from: D) -> Result<Text<'a>, D::Error> {
    Option::deserialize(from).map(Some)
}

pub(super) fn write(out: &mut Vec<u8>, partition: &TopicPartition, record: consumer::Record<'_>) {
    let headers = record.headers.map(|(name, value)| {
        let (value, value_base64) = encode(value);
        Header { key: String::from_utf8_lossy(name), value, value_base64 }
    });
    let ((key, key_base64), (value, value_base64)) = (encode(record.key), encode(record.value));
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
    out.extend_from_slice(
        safe_json(&serde_json::to_string(&line).expect("it has no maps")).as_bytes(),
    );
}

pub(super) fn read(text: &[u8]) -> Result<producer::Record, String> {
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err("expected an object, such as {\"key\": \"k\", \"value\": \"v\"}".into());
    }
    let line: Line = serde_json::from_slice(text)
        .map_err(|error| error.to_string().replace(" at line 1 ", " at "))?;
    // A forgotten value must not delete its key from a compacted topic.
    if line.value.is_none() && line.value_base64.is_none() {
        return Err("value is missing; a tombstone has \"value\": null".into());
    }
    let header = |it: Header| {
        Ok((it.key.into_owned(), decode("a header's value", it.value, it.value_base64)?))
    };
    Ok(producer::Record {
        partition: line.partition,
        timestamp: line.timestamp.map(Timestamp),
        key: decode("key", line.key, line.key_base64)?,
        value: decode("value", line.value, line.value_base64)?,
        headers: line.headers.into_iter().map(header).collect::<Result<_, String>>()?,
    })
}

fn encode(bytes: Option<&[u8]>) -> (Text<'_>, Option<String>) {
    match bytes.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
        Ok(text) => (Some(text.map(Cow::Borrowed)), None),
        Err(bytes) => (None, Some(BASE64.encode(bytes))),
    }
}

fn decode(name: &str, text: Text<'_>, base64: Option<String>) -> Result<Option<Bytes>, String> {
    match (text.flatten(), base64) {
        (text, None) => Ok(text.map(|it| it.into_owned().into())),
        (None, Some(coded)) => BASE64
            .decode(coded)
            .map(|it| Some(it.into()))
            .map_err(|error| format!("{name} is not base64: {error}")),
        (Some(_), Some(_)) => Err(format!("{name} is given both as text and in base64")),
    }
}
