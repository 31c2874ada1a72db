//! The APIs of consumer groups.

pub(super) mod admin;
pub(super) mod classic;
pub(super) mod consumer;
pub(super) mod mirrored;
pub(super) mod offset_fetch;
pub(super) mod offsets;
pub(super) mod transactional;

use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;
use millrace_groups::{GroupContext, GroupError};
use millrace_metadata::access::ResourceKind;
use uuid::Uuid;

use super::codes::{Failure, error_of};
use crate::api::caller::Caller;
use crate::node::Node;
use crate::shards::{Access, Groups, seat_of};

/// Puts a request to the shard that holds `group`.
async fn ask<T>(
    node: &Arc<Node>,
    group: &str,
    access: Access,
    ask: impl FnOnce(&mut Groups, GroupContext<'_>) -> Result<T, GroupError>,
) -> Result<T, Failure> {
    Ok(seat_of::<Groups>(node, group)?.ask(node, group, access, ask).await??)
}

/// An empty id can only keep offsets.
fn check_id(group: &str) -> Result<(), Failure> {
    if group.is_empty() { Err(GroupError::InvalidGroupId.into()) } else { Ok(()) }
}

/// The code for the `nth` part of a request that may also have failed as a whole.
fn code_of_part(outcome: &Result<Vec<Result<(), GroupError>>, Failure>, nth: usize) -> i16 {
    let part = outcome.as_ref().map_err(Failure::clone).and_then(|parts| Ok(parts[nth].clone()?));
    error_of(&part).0
}

fn operations(caller: &Caller, group: &str, are_asked_for: bool) -> i32 {
    if are_asked_for { caller.operations(ResourceKind::Group, group) } else { i32::MIN }
}

fn nonce() -> String {
    Uuid::new_v4().to_string()
}

/// It no longer shares its request's buffer.
fn owned(text: Option<StrBytes>) -> Option<String> {
    text.map(|text| text.to_string())
}
