//! Writing and reading checkpoints and producer snapshots in pieces, because their sections of
//! producers and aborted transactions may be larger than memory.

use std::io::ErrorKind::FileTooLarge;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use crc_fast::{CrcAlgorithm, Digest};
use millrace_disk::FsyncOutcome;
use millrace_ids::Offset;

use super::Producers;
use super::entry::Producer;
use super::table::{Entry, MAX_BLOCK_ENTRIES};
use super::transactions::{AbortedIndex, AbortedTxn};
use crate::directory::LogDirectory;
use crate::encoding::{DecodeError, Encoder, Section};
use crate::error::LogError;
use crate::producer_memory::ProducerStateMemory;

pub(crate) const SNAPSHOT_MAGIC: [u8; 4] = *b"MRPS";
const PIECE_BYTES: usize = 256 << 10;
/// No encoded item is larger than this.
const MAX_ITEM_BYTES: usize = 256;
/// The size of a file's magic number and version, and also of a section's tag and length.
const HEADER_BYTES: u64 = 6;
const CRC_BYTES: usize = 4;
const LARGE_SECTIONS: [Section; 3] = [Section::Producers, Section::Transactional, Section::Aborted];

/// The contents of a checkpoint or snapshot that has not been written yet. It shares its packed
/// blocks with the log.
#[derive(Clone, Debug)]
pub(crate) struct StateFile(Arc<Content>);

#[derive(Debug)]
struct Content {
    /// This is the file's header and all sections except [`LARGE_SECTIONS`], without a checksum.
    small_sections: Vec<u8>,
    /// Every one of these producers is packed.
    producers: Producers,
    aborted: AbortedIndex,
}

impl StateFile {
    /// `small_sections` must be a complete encoded file that lacks only the producers and the
    /// aborted transactions.
    pub(crate) fn new(
        mut small_sections: Vec<u8>,
        producers: &Producers,
        aborted: &AbortedIndex,
    ) -> StateFile {
        small_sections.truncate(small_sections.len() - CRC_BYTES);
        let producers = producers.packed_copy();
        let aborted = aborted.clone();
        StateFile(Arc::new(Content { small_sections, producers, aborted }))
    }

    pub(crate) fn producers(&self) -> Producers {
        let mut producers = self.0.producers.clone();
        producers.unpack_open();
        producers
    }

    /// Durably writes the file, like [`LogDirectory::store`].
    pub(crate) fn store(&self, directory: &LogDirectory, path: &Path) -> Result<(), LogError> {
        let (before, after) = self.0.split_small_sections();
        let mut writer = Writer {
            directory,
            path,
            buffer: before.to_vec(),
            written_bytes: 0,
            digest: Digest::new(CrcAlgorithm::Crc32Iscsi),
        };
        for section in LARGE_SECTIONS {
            // A section's length precedes its items, so they are encoded once only to measure them.
            let mut size_bytes = 0;
            let mut scratch = Vec::new();
            self.0.encode_items(section, &mut scratch, |item| {
                size_bytes += item.len() as u64;
                item.clear();
                Ok(())
            })?;
            if size_bytes == 0 && !matches!(section, Section::Producers) {
                continue;
            }
            let too_large = |_| LogError::write("write to", path, FileTooLarge.into());
            let mut buffer = std::mem::take(&mut writer.buffer);
            buffer.put_u16(section as u16);
            buffer.put_u32(size_bytes.try_into().map_err(too_large)?);
            self.0.encode_items(section, &mut buffer, |buffer| writer.write_if_full(buffer))?;
            writer.buffer = buffer;
        }
        writer.buffer.put_slice(after);
        writer.finish()
    }
}

impl Producers {
    /// Returns the contents of a producer snapshot, or `None` if there is no producer.
    pub(crate) fn snapshot_file(&self) -> Option<StateFile> {
        if self.is_empty() && self.check_readable().is_ok() {
            return None;
        }
        let envelope = Encoder::new(SNAPSHOT_MAGIC).finish();
        Some(StateFile::new(envelope, self, &AbortedIndex::default()))
    }
}

impl Content {
    /// Splits the small sections at the place for the large ones, which is after all lower tags.
    fn split_small_sections(&self) -> (&[u8], &[u8]) {
        let mut after = &self.small_sections[HEADER_BYTES as usize..];
        while let Some((mut header, rest)) = after.split_at_checked(HEADER_BYTES as usize)
            && header.get_u16() < Section::Producers as u16
        {
            after = &rest[header.get_u32() as usize..];
        }
        self.small_sections.split_at(self.small_sections.len() - after.len())
    }

    /// Appends each item of the section to `out`, and calls `added` with `out` after each item.
    fn encode_items(
        &self,
        section: Section,
        out: &mut Vec<u8>,
        mut added: impl FnMut(&mut Vec<u8>) -> Result<(), LogError>,
    ) -> Result<(), LogError> {
        if let Section::Aborted = section {
            for aborted in self.aborted.iter() {
                aborted.encode(out);
                added(out)?;
            }
            return self.aborted.check_readable();
        }
        for producer in self.producers.packed.iter() {
            let open_since = self.producers.open.since(producer.id);
            if let Section::Producers = section {
                producer.encode(out);
            } else if open_since.is_some() || producer.coordinator_epoch >= 0 {
                out.put_i64(producer.id);
                out.put_i64(open_since.map_or(-1, |first| first.0));
                out.put_i32(producer.coordinator_epoch);
            }
            added(out)?;
        }
        self.producers.check_readable()
    }
}

struct Writer<'a> {
    directory: &'a LogDirectory,
    path: &'a Path,
    buffer: Vec<u8>,
    written_bytes: u64,
    digest: Digest,
}

impl Writer<'_> {
    fn write_if_full(&mut self, buffer: &mut Vec<u8>) -> Result<(), LogError> {
        if buffer.len() >= PIECE_BYTES {
            if self.written_bytes == 0 {
                self.directory.create(self.path)?;
            }
            self.directory.write(self.path, self.written_bytes, buffer)?;
            self.digest.update(buffer);
            self.written_bytes += buffer.len() as u64;
            buffer.clear();
        }
        Ok(())
    }

    fn finish(self) -> Result<(), LogError> {
        let Writer { directory, path, mut buffer, written_bytes, mut digest } = self;
        digest.update(&buffer);
        let crc = digest.finalize() as u32;
        buffer.put_u32(crc);
        if written_bytes == 0 {
            return directory.store(path, &buffer);
        }
        directory.write(path, written_bytes, &buffer)?;
        directory.resize(path, written_bytes + buffer.len() as u64)?;
        if directory.fsync(path)? == FsyncOutcome::Unverified
            && Window::whole(directory, path)?.verified_crc()? != Some(crc)
        {
            return Err(
                directory.fail(LogError::corrupt(path, "the file does not read back as written"))
            );
        }
        Ok(())
    }
}

/// A checkpoint or snapshot whose checksum has been verified.
pub(crate) struct StateReader<'a> {
    /// This is a complete encoded file of all sections except [`LARGE_SECTIONS`]. The caller must
    /// decode it first, which checks the magic number and the version.
    pub(crate) small_sections: Vec<u8>,
    file: Window<'a>,
    /// These are the positions of the bodies of [`LARGE_SECTIONS`], for those that the file has.
    bodies: [Option<Range<u64>>; 3],
}

impl<'a> StateReader<'a> {
    pub(crate) fn open(
        directory: &'a LogDirectory,
        path: &'a Path,
    ) -> Result<StateReader<'a>, LogError> {
        let mut file = Window::whole(directory, path)?;
        if file.verified_crc()?.is_none() {
            return Err(LogError::corrupt(path, DecodeError::Checksum));
        }
        let end = file.range.end - CRC_BYTES as u64;
        let mut position = HEADER_BYTES.min(end);
        let mut small_sections = file.read(0..position)?.to_vec();
        let mut bodies = [None, None, None];
        while position < end {
            let start = (position + HEADER_BYTES).min(end);
            let mut header = file.read(position..start)?;
            let tag = header.try_get_u16().unwrap_or(0);
            let body = start..start + u64::from(header.try_get_u32().unwrap_or(u32::MAX));
            match LARGE_SECTIONS.iter().position(|&section| section as u16 == tag) {
                Some(index) if body.end <= end => bodies[index] = Some(body.clone()),
                // Malformed sections go here too, so that the caller's decoding reports what is
                // wrong.
                _ => small_sections.put(file.read(position..body.end.min(end))?),
            }
            position = body.end;
        }
        small_sections.put_u32(crc_fast::crc32_iscsi(&small_sections));
        Ok(StateReader { small_sections, file, bodies })
    }

    pub(crate) fn producers(&self, memory: &ProducerStateMemory) -> Result<Producers, LogError> {
        let [Some(body), transactional, _] = &self.bodies else {
            return Err(self.file.corrupt(DecodeError::Missing(Section::Producers)));
        };
        let mut items = self.items(Some(body));
        let mut details = self.items(transactional.as_ref());
        let decode_detail = |bytes: &mut &[u8]| {
            Ok((bytes.try_get_i64()?, Offset(bytes.try_get_i64()?), bytes.try_get_i32()?))
        };
        let mut producers = Producers::with_memory(memory);
        let mut block = Vec::new();
        let mut last_id = None;
        let mut detail = details.next_item(decode_detail)?;
        while let Some(mut producer) = items.next_item(Producer::decode)? {
            if last_id.replace(producer.id) >= Some(producer.id) {
                return Err(self.file.corrupt(DecodeError::Inconsistent(Section::Producers)));
            }
            if let Some((id, first, epoch)) = detail.take_if(|(id, ..)| *id == producer.id) {
                producer.coordinator_epoch = epoch;
                if first >= Offset(0) {
                    producers.open.insert(id, first);
                }
                detail = details.next_item(decode_detail)?;
            }
            producers.last_end = producers.last_end.max(producer.end_offset);
            block.push(producer);
            if block.len() == MAX_BLOCK_ENTRIES {
                producers.packed.append(&block);
                block.clear();
            }
        }
        if detail.is_some() {
            return Err(self.file.corrupt(DecodeError::Inconsistent(Section::Transactional)));
        }
        producers.packed.append(&block);
        producers.unpack_open();
        producers.check_readable()?;
        Ok(producers)
    }

    pub(crate) fn aborted(&self, memory: &ProducerStateMemory) -> Result<AbortedIndex, LogError> {
        let mut index = AbortedIndex::default();
        let mut last_marker = None;
        index.attach(memory);
        let mut items = self.items(self.bodies[2].as_ref());
        while let Some(aborted) = items.next_item(AbortedTxn::decode)? {
            if last_marker.replace(aborted.key()) >= Some(aborted.key()) {
                return Err(self.file.corrupt(DecodeError::Inconsistent(Section::Aborted)));
            }
            index.extend([aborted]);
        }
        Ok(index)
    }

    fn items(&self, body: Option<&Range<u64>>) -> Window<'a> {
        Window { range: body.cloned().unwrap_or(0..0), ..self.file.clone() }
    }
}

/// A range of a file, which is read through a buffer. A small file takes only one read.
#[derive(Clone)]
struct Window<'a> {
    directory: &'a LogDirectory,
    path: &'a Path,
    range: Range<u64>,
    buffer: Bytes,
    buffer_position: u64,
}

impl<'a> Window<'a> {
    fn whole(directory: &'a LogDirectory, path: &'a Path) -> Result<Window<'a>, LogError> {
        let range = 0..directory.size_bytes(path)?;
        Ok(Window { directory, path, range, buffer: Bytes::new(), buffer_position: 0 })
    }

    fn read(&mut self, wanted: Range<u64>) -> Result<Bytes, LogError> {
        let buffer_end = self.buffer_position + self.buffer.len() as u64;
        if wanted.start < self.buffer_position || wanted.end > buffer_end {
            let end = wanted.end.max(wanted.start + PIECE_BYTES as u64).min(self.range.end);
            let bytes =
                self.directory.read(self.path, wanted.start, (end - wanted.start) as usize)?;
            self.buffer = bytes.into();
            self.buffer_position = wanted.start;
        }
        let start = (wanted.start - self.buffer_position) as usize;
        Ok(self.buffer.slice(start..start + (wanted.end - wanted.start) as usize))
    }

    /// Returns the checksum at the end of the file, if it matches the rest of the file.
    fn verified_crc(&mut self) -> Result<Option<u32>, LogError> {
        let Some(end) = self.range.end.checked_sub(CRC_BYTES as u64) else { return Ok(None) };
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        for start in (0..end).step_by(PIECE_BYTES) {
            digest.update(&self.read(start..end.min(start + PIECE_BYTES as u64))?);
        }
        let stated = self.read(end..self.range.end)?.get_u32();
        Ok((stated == digest.finalize() as u32).then_some(stated))
    }

    fn next_item<T>(
        &mut self,
        decode: impl Fn(&mut &[u8]) -> Result<T, TryGetError>,
    ) -> Result<Option<T>, LogError> {
        let Range { start, end } = self.range;
        if start == end {
            return Ok(None);
        }
        let bytes = self.read(start..end.min(start + MAX_ITEM_BYTES as u64))?;
        let mut rest = &bytes[..];
        let item = decode(&mut rest).map_err(|error| self.corrupt(error.into()))?;
        self.range.start += (bytes.len() - rest.len()) as u64;
        Ok(Some(item))
    }

    fn corrupt(&self, error: DecodeError) -> LogError {
        LogError::corrupt(self.path, error)
    }
}
