//! The file format that checkpoints and producer snapshots share: a magic number, a version, tagged
//! sections and a checksum. All numbers are big-endian.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::Timestamp;

use crate::error::LogError;

const VERSION: u16 = 1;
const NO_TIME: i64 = i64::MIN;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Section {
    Offsets = 1,
    Segments = 2,
    LeaderEpochs = 3,
    Producers = 4,
    LogStartOffset = 5,
    Compaction = 6,
    Versions = 7,
    Transactional = 8,
    Aborted = 9,
    RemoteHistory = 10,
}

/// This release knows every tag from 1 up to this one.
const LAST_SECTION: Section = Section::RemoteHistory;

#[derive(Debug, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("the file is truncated")]
    Truncated(#[from] TryGetError),
    #[error("the file's checksum is wrong")]
    Checksum,
    #[error("the file has the wrong magic number")]
    Magic,
    #[error("the file has format version {0}, and this release reads version {VERSION}")]
    Version(u16),
    #[error("the file has a section {0}, which this release does not know")]
    UnknownSection(u16),
    #[error("the section {0:?} is missing")]
    Missing(Section),
    #[error("the section {0} is truncated")]
    TruncatedSection(u16),
    #[error("the section {0:?} contradicts itself or another section")]
    Inconsistent(Section),
}

impl DecodeError {
    /// A file that has a correct checksum but unknown contents was written by a newer release, and
    /// is not corrupt.
    pub(crate) fn into_log_error(self, path: &Path) -> LogError {
        match self {
            DecodeError::Version(_) | DecodeError::UnknownSection(_) => {
                LogError::NewerFormat { path: path.to_owned(), reason: self.to_string() }
            }
            _ => LogError::corrupt(path, self),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
    pub(crate) fn new(magic: [u8; 4]) -> Encoder {
        let mut bytes = magic.to_vec();
        bytes.put_u16(VERSION);
        Encoder(bytes)
    }

    pub(crate) fn section(mut self, section: Section, write: impl FnOnce(&mut Vec<u8>)) -> Encoder {
        let mut body = Vec::new();
        write(&mut body);
        self.0.put_u16(section as u16);
        self.0.put_u32(u32::try_from(body.len()).expect("a section is under 4 GiB"));
        self.0.put_slice(&body);
        self
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        let crc = crc_fast::crc32_iscsi(&self.0);
        self.0.put_u32(crc);
        self.0
    }
}

/// A file's sections by tag. This release knows all of them.
#[derive(Debug)]
pub(crate) struct Sections<'a>(BTreeMap<u16, &'a [u8]>);

impl<'a> Sections<'a> {
    pub(crate) fn decode(magic: [u8; 4], bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let (mut rest, crc) = bytes.split_last_chunk().ok_or(DecodeError::Checksum)?;
        if crc_fast::crc32_iscsi(rest) != u32::from_be_bytes(*crc) {
            return Err(DecodeError::Checksum);
        }
        if rest.try_get_u32()?.to_be_bytes() != magic {
            return Err(DecodeError::Magic);
        }
        let version = rest.try_get_u16()?;
        if version != VERSION {
            return Err(DecodeError::Version(version));
        }
        let mut sections = BTreeMap::new();
        while !rest.is_empty() {
            let tag = rest.try_get_u16()?;
            let size_bytes = rest.try_get_u32()? as usize;
            let body = rest.split_off(..size_bytes).ok_or(DecodeError::TruncatedSection(tag))?;
            if !(1..=LAST_SECTION as u16).contains(&tag) {
                return Err(DecodeError::UnknownSection(tag));
            }
            sections.insert(tag, body);
        }
        Ok(Sections(sections))
    }

    pub(crate) fn get(&self, section: Section) -> Result<&'a [u8], DecodeError> {
        self.0.get(&(section as u16)).copied().ok_or(DecodeError::Missing(section))
    }

    pub(crate) fn has(&self, section: Section) -> bool {
        self.0.contains_key(&(section as u16))
    }

    /// Decodes a section that is a sequence of items.
    pub(crate) fn items<T>(
        &self,
        section: Section,
        decode: impl Fn(&mut &'a [u8]) -> Result<T, TryGetError>,
    ) -> Result<Vec<T>, DecodeError> {
        let mut rest = self.get(section)?;
        let mut items = Vec::new();
        while !rest.is_empty() {
            items.push(decode(&mut rest)?);
        }
        Ok(items)
    }
}

pub(crate) fn put_time(out: &mut Vec<u8>, time: Option<Timestamp>) {
    out.put_i64(time.map_or(NO_TIME, |time| time.0));
}

pub(crate) fn get_time(bytes: &mut &[u8]) -> Result<Option<Timestamp>, TryGetError> {
    Ok(Some(Timestamp(bytes.try_get_i64()?)).filter(|time| time.0 != NO_TIME))
}
