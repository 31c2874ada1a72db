//! Reads the records for `millrace produce` from files or standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;
use millrace_kafka_client::producer::Record;
use tokio::sync::mpsc;

use super::json;
use crate::failure::Failure;

const READ_BUFFER_BYTES: usize = 64 << 10;
/// No request can hold a longer line.
const MAX_LINE_BYTES: u64 = 100 << 20;

/// How a line of input becomes a record.
#[derive(Debug)]
pub(super) enum Syntax {
    Lines,
    Keyed { separator: String },
    Json { keeps_partition: bool },
}

pub(super) struct Input {
    /// Each reader, with the name by which errors refer to it.
    sources: Vec<(String, Box<dyn Read + Send>)>,
    /// The total size, which is known only if every source is a regular file.
    pub(super) size_bytes: Option<u64>,
}

impl Input {
    /// Opens every file first, so that a wrong name is reported before any record is sent. The path
    /// `-` is standard input, which is also the default.
    pub(super) fn open(paths: &[PathBuf]) -> Result<Input, Failure> {
        let stdin = [PathBuf::from("-")];
        let paths = if paths.is_empty() { &stdin } else { paths };
        let mut input = Input { sources: Vec::new(), size_bytes: Some(0) };
        for path in paths {
            if path == Path::new("-") {
                input.sources.push(("standard input".into(), Box::new(io::stdin())));
                input.size_bytes = None;
                continue;
            }
            let (file, size_bytes) = open_file(path)
                .map_err(|cause| Failure::Other(format!("cannot read {path:?}: {cause}")))?;
            input.size_bytes = input.size_bytes.zip(size_bytes).map(|(total, size)| total + size);
            input.sources.push((format!("{path:?}"), Box::new(file)));
        }
        Ok(input)
    }

    /// Blocks until the input ends. The records read so far are sent whenever the next read may block,
    /// and before an error is returned.
    pub(super) fn read(
        self,
        syntax: &Syntax,
        progress: &ProgressBar,
        sender: &mpsc::Sender<Vec<Record>>,
    ) -> Result<(), String> {
        for (name, source) in self.sources {
            let source = progress.wrap_read(source);
            // JSON is text, so it is decoded. In the other syntaxes, keys and values are bytes.
            let source: Box<dyn Read> = match syntax {
                Syntax::Json { .. } => Box::new(
                    DecodeReaderBytesBuilder::new()
                        .utf8_passthru(true)
                        .strip_bom(true)
                        .build(source),
                ),
                Syntax::Lines | Syntax::Keyed { .. } => Box::new(source),
            };
            let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, source);
            let mut records = Vec::new();
            for line_number in 1_u64.. {
                let result = read_record(&mut reader, syntax, line_number == 1, &mut records);
                let is_next_line_buffered = result == Ok(true) && reader.buffer().contains(&b'\n');
                if !records.is_empty()
                    && !is_next_line_buffered
                    && sender.blocking_send(std::mem::take(&mut records)).is_err()
                {
                    return Ok(());
                }
                if !result.map_err(|cause| format!("{name}, line {line_number}: {cause}"))? {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Returns the file, and its size if it is a regular file.
fn open_file(path: &Path) -> io::Result<(File, Option<u64>)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok((file, metadata.is_file().then_some(metadata.len())))
}

/// Reads one line, and appends its record to `records`. Returns false at the end of the input.
fn read_record(
    reader: &mut impl BufRead,
    syntax: &Syntax,
    is_first_line: bool,
    records: &mut Vec<Record>,
) -> Result<bool, String> {
    let mut line = Vec::new();
    let read = reader.take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line);
    read.map_err(|error| error.to_string())?;
    if line.len() as u64 > MAX_LINE_BYTES {
        return Err(format!("the line is longer than {} MiB", MAX_LINE_BYTES >> 20));
    }
    let line = Bytes::from(line);
    let mut content = &line[..];
    // The byte order mark that an editor wrote is not part of the first record. Records are never
    // transcoded, and UTF-16 cannot be split at the byte of a newline.
    if is_first_line && let Some((encoding, mark_length)) = Encoding::for_bom(content) {
        if encoding != UTF_8 {
            return Err(format!("the input is {}: save it as UTF-8", encoding.name()));
        }
        content = &content[mark_length..];
    }
    if content.is_empty() {
        return Ok(false);
    }
    let content = content.strip_suffix(b"\r\n").or(content.strip_suffix(b"\n")).unwrap_or(content);
    let record = |key: Option<&[u8]>, value| Record {
        key: key.map(|key| line.slice_ref(key)),
        value: Some(line.slice_ref(value)),
        ..Record::default()
    };
    records.push(match syntax {
        Syntax::Lines => record(None, content),
        _ if content.trim_ascii().is_empty() => return Ok(true),
        Syntax::Keyed { separator } => {
            let key_length =
                content.windows(separator.len()).position(|window| window == separator.as_bytes());
            let key_length =
                key_length.ok_or_else(|| format!("there is no {separator:?} after a key"))?;
            record(Some(&content[..key_length]), &content[key_length + separator.len()..])
        }
        Syntax::Json { keeps_partition } => {
            let record = json::read(content)?;
            Record { partition: record.partition.filter(|_| *keeps_partition), ..record }
        }
    });
    Ok(true)
}
