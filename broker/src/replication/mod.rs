//! Replication streams: two for each follower and leader, with all their partitions multiplexed.

mod feed;
mod intake;
mod link;
mod messages;
mod outbox;
mod redial;
mod throttle;

pub(crate) use feed::Feed;
pub(crate) use intake::serve_follower;
pub(crate) use link::Links;
pub(crate) use outbox::Link;
pub(crate) use throttle::{Bucket, Throttles};
