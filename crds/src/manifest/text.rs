//! Between files and JSON values.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeSeed, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::locate::Seek;
use super::{Diagnostic, dialect};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// One YAML document, without a separator.
pub fn to_yaml(resource: &impl Serialize) -> String {
    let yaml = serde_yaml::to_string(resource).expect("whatever JSON can hold, YAML can");
    // Kubernetes reads YAML 1.1, which takes these for booleans.
    let ambiguous = regex::Regex::new(r"(?mi)^( *(?:- |\w+: ))(y|n|yes|no|on|off)$");
    ambiguous.expect("the pattern is valid").replace_all(&yaml, "$1'$2'").into_owned()
}

#[derive(Debug)]
pub(super) struct Source {
    pub(super) file: PathBuf,
    text: String,
    is_json: bool,
}

impl Source {
    pub(super) fn read(file: &Path) -> Result<(Source, Vec<Value>), Diagnostic> {
        let bytes = read(file).map_err(|cause| Diagnostic::of_file(file, unreadable(cause)))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            let line = text.lines().position(|it| it.contains(char::REPLACEMENT_CHARACTER));
            let line = line.map(|index| index + 1);
            return Err(Diagnostic { line, ..Diagnostic::of_file(file, "save it as UTF-8") });
        }
        // JSON objects may follow each other without YAML's separator.
        if text.trim_start().starts_with('{')
            && let Ok(documents) = serde_json::Deserializer::from_str(&text).into_iter().collect()
        {
            return Ok((Source { file: file.into(), text: text.into(), is_json: true }, documents));
        }
        let text = dialect::translate(&text);
        let documents = parse_yaml(&text).map_err(|error| Diagnostic {
            line: error.location().map(|it| it.line()),
            ..Diagnostic::of_file(file, format!("it is not YAML or JSON: {error}"))
        })?;
        Ok((Source { file: file.into(), text, is_json: false }, documents))
    }

    /// `path` is as for [`Seek`].
    pub(super) fn line(&self, document: usize, path: &str) -> Option<usize> {
        if self.is_json {
            let mut json = serde_json::Deserializer::from_str(&self.text);
            (0..document).try_for_each(|_| IgnoredAny::deserialize(&mut json).map(drop)).ok()?;
            return Some(Seek(path).deserialize(&mut json).err()?.line());
        }
        let yaml = serde_yaml::Deserializer::from_str(&self.text).nth(document)?;
        Some(Seek(path).deserialize(yaml).err()?.location()?.line())
    }
}

pub(super) fn unreadable(cause: io::Error) -> String {
    format!("cannot read it: {cause}")
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

fn parse_yaml(text: &str) -> Result<Vec<Value>, serde_yaml::Error> {
    // After a syntax error the iterator never ends, but collecting stops at the first.
    serde_yaml::Deserializer::from_str(text)
        .map(|document| {
            let mut yaml = serde_yaml::Value::deserialize(document)?;
            yaml.apply_merge()?;
            serde_json::to_value(yaml).map_err(serde::de::Error::custom)
        })
        .collect()
}
