//! Between files and JSON values.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ManifestError;

const MAX_FILE_BYTES: u64 = 64 << 20;

/// One YAML document, without a separator.
pub fn to_yaml(resource: &impl Serialize) -> String {
    let yaml = serde_yaml::to_string(resource).expect("whatever JSON can hold, YAML can");
    // Kubernetes reads YAML 1.1, which takes these for booleans.
    let ambiguous = regex::Regex::new(r"(?mi)^( *(?:- |\w+: ))(y|n|yes|no|on|off)$");
    ambiguous.expect("the pattern is valid").replace_all(&yaml, "$1'$2'").into_owned()
}

pub(super) fn documents(file: &Path) -> Result<Vec<Value>, ManifestError> {
    let bytes =
        read(file).map_err(|cause| ManifestError::Unreadable { path: file.to_owned(), cause })?;
    decode(&bytes)
        .and_then(|text| parse(&text))
        .map_err(|cause| ManifestError::Malformed { file: file.to_owned(), cause })
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

/// Windows PowerShell writes UTF-16, and Notepad a byte order mark.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
        text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "invalid UTF-16".to_owned())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            str::from_utf8(rest).map(str::to_owned).map_err(|error| error.to_string())
        }
    }
}

fn parse(text: &str) -> Result<Vec<Value>, String> {
    // JSON objects may follow each other without YAML's separator.
    if text.trim_start().starts_with('{')
        && let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect()
    {
        return Ok(documents);
    }
    // After a syntax error the iterator never ends, but collecting stops at the first.
    serde_yaml::Deserializer::from_str(text)
        .map(|document| {
            let mut yaml = serde_yaml::Value::deserialize(document).map_err(|e| e.to_string())?;
            yaml.apply_merge().map_err(|error| error.to_string())?;
            serde_json::to_value(yaml).map_err(|error| error.to_string())
        })
        .collect()
}
