//! Copies past the gaps that compaction has left in the source, without losing a deletion.
//!
//! A gap may have held the tombstone of a key that the copy has, or the marker of a transaction that
//! is open in the copy. So a leader does not append past a gap until it has compared the copy with
//! the source (`planner`). It then writes the missing tombstones and markers at the offsets of the
//! gaps (`plan`). Each one that was lost has left an offset free, so there are enough offsets for all.
//!
//! Nothing is stored. The gaps are filled in order, so a new leader that compares the logs again
//! finds what is still missing, and enough gaps for it.

mod filler;
mod keys;
mod plan;
mod planner;
mod readers;
#[cfg(test)]
mod tests;

pub(super) use filler::{FetchOffsets, GapFiller, ScanMemory};
