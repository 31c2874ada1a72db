//! Replication streams: two for each follower and leader, with all their partitions multiplexed.

mod feed;
mod link;
mod messages;
mod outbox;

pub(crate) use feed::{Feed, serve_follower};
pub(crate) use link::Links;
pub(crate) use outbox::Link;

/// The record bytes that a leader may have on their way in one stream.
const WINDOW_BYTES: u64 = 4 << 20;
