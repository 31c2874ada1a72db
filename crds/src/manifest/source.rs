//! Reads a manifest file into JSON documents.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Diagnostic;
use super::yaml::{self, YamlError};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// A parsed file, kept so that a diagnostic can name a line.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) file: PathBuf,
    documents: Documents,
}

#[derive(Debug)]
enum Documents {
    Yaml(Vec<yaml::Node>),
    /// The text, and the range of bytes that each document takes in it.
    Json(String, Vec<Range<usize>>),
}

impl Source {
    /// Returns the source and the value of each of its documents. The path `-` is standard input.
    pub(super) fn read(file: &Path) -> Result<(Source, Vec<Value>), Diagnostic> {
        let bytes =
            read_bytes(file).map_err(|error| Diagnostic::for_file(file, unreadable(error)))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            let index = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
            let diagnostic = Diagnostic::for_file(file, "save the file as UTF-8");
            return Err(Diagnostic { line: index.map(|index| index + 1), ..diagnostic });
        }
        let (documents, values) = match parse_json(&text) {
            Some(parsed) => parsed,
            None => parse_yaml(&text).map_err(|YamlError { line, message }| Diagnostic {
                line,
                ..Diagnostic::for_file(file, format!("the file is not YAML or JSON: {message}"))
            })?,
        };
        Ok((Source { file: file.to_owned(), documents }, values))
    }

    /// Returns the line of a field in a document. [`yaml::line_of_field`] describes `path`.
    pub(super) fn line(&self, document: usize, path: &str) -> Option<usize> {
        match &self.documents {
            Documents::Yaml(roots) => Some(yaml::line_of_field(roots.get(document)?, path)),
            // `serde_json` reports no positions, but a JSON document is also valid YAML.
            Documents::Json(text, ranges) => {
                let range = ranges.get(document)?;
                let json = text[range.clone()].trim_start();
                let lines_before = text[..range.end - json.len()].matches('\n').count();
                let root = yaml::parse(json).ok()?.pop()?;
                Some(lines_before + yaml::line_of_field(&root, path))
            }
        }
    }
}

pub(super) fn unreadable(error: io::Error) -> String {
    format!("cannot read it: {error}")
}

fn read_bytes(file: &Path) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let message = format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(io::Error::other(message));
    }
    Ok(bytes)
}

/// Parses JSON objects, which may follow each other without YAML's separator. Returns `None` if the
/// text is not JSON.
fn parse_json(text: &str) -> Option<(Documents, Vec<Value>)> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter();
    let mut values = Vec::new();
    let mut ranges = Vec::new();
    let mut start = 0;
    while let Some(value) = stream.next() {
        values.push(value.ok()?);
        ranges.push(start..stream.byte_offset());
        start = stream.byte_offset();
    }
    Some((Documents::Json(text.to_owned(), ranges), values))
}

fn parse_yaml(text: &str) -> Result<(Documents, Vec<Value>), YamlError> {
    let roots = yaml::parse(text)?;
    let values = roots.iter().map(|root| yaml::to_json(root, text)).collect::<Result<_, _>>()?;
    Ok((Documents::Yaml(roots), values))
}
