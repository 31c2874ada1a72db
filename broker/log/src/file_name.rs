//! The names of the files in a log's directory.

use millrace_ids::Offset;

/// The files that a log creates. The log ignores any other file in its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileName {
    Checkpoint,
    /// A new checkpoint is written here, and then renamed.
    NextCheckpoint,
    /// This file exists while a truncation is not yet durable, so that recovery completes it.
    Truncating,
    /// This file says that the log is empty and starts at this offset, whatever the other files
    /// say.
    Restart(Offset),
    Segment(SegmentId),
    Index(SegmentId),
    /// This is the producer snapshot of the segment with this base offset.
    Producers(Offset),
    /// This file preserves the log start offset in case the checkpoint is lost.
    LogStartOffset(Offset),
    /// This file says that the bucket has the records from the log start offset up to this offset,
    /// in case the checkpoint is lost.
    LocalStart(Offset),
    /// This file says that the log may lack tombstones and transaction markers below this offset.
    Purged(Offset),
    /// This file says that the checkpoint's producer state lacks batches from this offset on.
    Replay(Offset),
    /// This is a segment of a failed log. It is not part of the log that has replaced the failed
    /// one.
    Salvage(SegmentId),
}

/// Identifies a segment's files. Compaction and repair write a new file under a higher version, so
/// one name never stands for two different contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentId {
    pub(crate) base_offset: Offset,
    pub(crate) version: u32,
}

impl SegmentId {
    pub(crate) fn first(base_offset: Offset) -> SegmentId {
        SegmentId { base_offset, version: 0 }
    }

    fn to_file_name(self, extension: &str) -> String {
        match self {
            SegmentId { base_offset, version: 0 } => format!("{base_offset:020}.{extension}"),
            SegmentId { base_offset, version } => {
                format!("{base_offset:020}.{version}.{extension}")
            }
        }
    }
}

impl FileName {
    pub(crate) fn parse(name: &str) -> Option<FileName> {
        match name {
            "checkpoint" => return Some(FileName::Checkpoint),
            "checkpoint.next" => return Some(FileName::NextCheckpoint),
            "cutting" => return Some(FileName::Truncating),
            _ => {}
        }
        let (stem, extension) = name.rsplit_once('.')?;
        let (digits, version) = stem.split_once('.').unwrap_or((stem, "0"));
        let offset = Offset(digits.parse().ok().filter(|&offset| offset >= 0)?);
        let id = SegmentId { base_offset: offset, version: version.parse().ok()? };
        let parsed = match extension {
            "restart" => FileName::Restart(offset),
            "log" => FileName::Segment(id),
            "index" => FileName::Index(id),
            "producers" => FileName::Producers(offset),
            "floor" => FileName::LogStartOffset(offset),
            "local" => FileName::LocalStart(offset),
            "purged" => FileName::Purged(offset),
            "replay" => FileName::Replay(offset),
            "salvage" => FileName::Salvage(id),
            _ => return None,
        };
        (parsed.to_file_name() == name).then_some(parsed)
    }

    pub(crate) fn to_file_name(self) -> String {
        match self {
            FileName::Checkpoint => "checkpoint".to_owned(),
            FileName::NextCheckpoint => "checkpoint.next".to_owned(),
            FileName::Truncating => "cutting".to_owned(),
            FileName::Restart(start) => format!("{start:020}.restart"),
            FileName::Segment(id) => id.to_file_name("log"),
            FileName::Index(id) => id.to_file_name("index"),
            FileName::Producers(base_offset) => format!("{base_offset:020}.producers"),
            FileName::LogStartOffset(offset) => format!("{offset:020}.floor"),
            FileName::LocalStart(offset) => format!("{offset:020}.local"),
            FileName::Purged(offset) => format!("{offset:020}.purged"),
            FileName::Replay(from) => format!("{from:020}.replay"),
            FileName::Salvage(id) => id.to_file_name("salvage"),
        }
    }

    /// Returns the base offset of the segment that the file belongs to.
    pub(crate) fn segment(self) -> Option<Offset> {
        match self {
            FileName::Segment(id) | FileName::Index(id) => Some(id.base_offset),
            FileName::Producers(base_offset) => Some(base_offset),
            _ => None,
        }
    }
}
