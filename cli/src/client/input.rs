//! From files or standard input to records.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use indicatif::ProgressBar;
use millrace_kafka_client::producer::Record;
use tokio::sync::mpsc;

use super::json;
use crate::failure::Failure;

const READ_BYTES: usize = 64 << 10;
/// As much as a request can hold.
const MAX_LINE_BYTES: u64 = 100 << 20;
/// Some editors write it, and it is no part of the first record.
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug)]
pub(super) enum Syntax {
    Lines,
    Keyed { separator: String },
    Json { keeps_partition: bool },
}

pub(super) struct Input {
    sources: Vec<(String, Box<dyn Read + Send>)>,
    /// If all are plain files.
    pub(super) size_bytes: Option<u64>,
}

impl Input {
    /// Opens all, so that a wrong name is found before anything is sent. `-` is standard input.
    pub(super) fn open(paths: &[PathBuf]) -> Result<Input, Failure> {
        let mut input = Input { sources: Vec::new(), size_bytes: Some(0) };
        for path in
            paths.iter().map(PathBuf::as_path).chain(paths.is_empty().then_some(Path::new("-")))
        {
            if path == Path::new("-") {
                input.sources.push(("standard input".into(), Box::new(io::stdin())));
                input.size_bytes = None;
                continue;
            }
            let opened = File::open(path).and_then(|file| match file.metadata()? {
                about if about.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
                about => Ok((file, about.is_file().then_some(about.len()))),
            });
            let (file, size_bytes) = opened
                .map_err(|cause| Failure::Unfinished(format!("cannot read {path:?}: {cause}")))?;
            input.size_bytes = input.size_bytes.zip(size_bytes).map(|(sum, more)| sum + more);
            input.sources.push((format!("{path:?}"), Box::new(file)));
        }
        Ok(input)
    }

    /// Blocks. Passes on what it has whenever the next read may wait, and before it fails.
    pub(super) fn read(
        self,
        syntax: &Syntax,
        progress: &ProgressBar,
        out: &mpsc::Sender<Vec<Record>>,
    ) -> Result<(), String> {
        for (name, source) in self.sources {
            let (mut source, mut records) =
                (BufReader::with_capacity(READ_BYTES, progress.wrap_read(source)), Vec::new());
            for number in 1_u64.. {
                let read = next(&mut source, syntax, number == 1, &mut records);
                if !records.is_empty()
                    && (read != Ok(true) || !source.buffer().contains(&b'\n'))
                    && out.blocking_send(std::mem::take(&mut records)).is_err()
                {
                    return Ok(());
                }
                if !read.map_err(|cause| format!("{name}, line {number}: {cause}"))? {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Returns whether there was a line.
fn next(
    source: &mut impl BufRead,
    syntax: &Syntax,
    is_first: bool,
    records: &mut Vec<Record>,
) -> Result<bool, String> {
    let mut line = Vec::new();
    source
        .take(MAX_LINE_BYTES + 1)
        .read_until(b'\n', &mut line)
        .map_err(|error| error.to_string())?;
    if line.len() as u64 > MAX_LINE_BYTES {
        return Err(format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20));
    } else if is_first && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff")) {
        return Err("this is UTF-16: save it as UTF-8".into());
    }
    let line = Bytes::from(line);
    let text = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| is_first).unwrap_or(&line);
    if text.is_empty() {
        return Ok(false);
    }
    let text = text.strip_suffix(b"\n").map_or(text, |it| it.strip_suffix(b"\r").unwrap_or(it));
    let record = |key: Option<&[u8]>, value| Record {
        key: key.map(|it| line.slice_ref(it)),
        value: Some(line.slice_ref(value)),
        ..Record::default()
    };
    records.push(match syntax {
        Syntax::Lines => record(None, text),
        _ if text.trim_ascii().is_empty() => return Ok(true),
        Syntax::Keyed { separator } => {
            let at = text.windows(separator.len()).position(|it| it == separator.as_bytes());
            let at = at.ok_or_else(|| format!("there is no {separator:?} after a key"))?;
            record(Some(&text[..at]), &text[at + separator.len()..])
        }
        Syntax::Json { keeps_partition } => {
            let record = json::read(text)?;
            Record { partition: record.partition.filter(|_| *keeps_partition), ..record }
        }
    });
    Ok(true)
}
