//! The envelope of checkpoints and producer snapshots: a magic word, a version, tagged sections and
//! a checksum. All numbers are big-endian.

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
    Epochs = 3,
    Producers = 4,
    Floor = 5,
    Compaction = 6,
    Versions = 7,
    Transactional = 8,
    Aborted = 9,
}

/// Every tag from 1 up to this one is known.
const LAST_SECTION: Section = Section::Aborted;

#[derive(Debug, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("it is cut short")]
    Short(#[from] TryGetError),
    #[error("its checksum is wrong")]
    Checksum,
    #[error("it is another kind of file")]
    Magic,
    #[error("it has format version {0}, and this release reads version {VERSION}")]
    Version(u16),
    #[error("it has a section {0}, which this release does not know")]
    UnknownSection(u16),
    #[error("its section {0:?} is missing")]
    Missing(Section),
    #[error("its section {0} is cut short")]
    ShortSection(u16),
    #[error("its section {0:?} contradicts itself or another")]
    Inconsistent(Section),
}

impl DecodeError {
    /// A file whose checksum is right and whose content is unknown comes from a later release.
    pub(crate) fn of_file(self, path: &Path) -> LogError {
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

/// A file's sections, all of which this release knows.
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
            let body = rest.split_off(..size_bytes).ok_or(DecodeError::ShortSection(tag))?;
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

    /// A section that is a run of items.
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
