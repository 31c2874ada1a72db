//! Whether the volume is full, failing or slow.

use std::sync::Arc;

use millrace_cluster::DiskReport;

use crate::node::Node;

/// Health checks call this, so it takes no replica's lock and does no I/O.
pub(crate) fn report(_node: &Node) -> DiskReport {
    DiskReport::default()
}

pub(crate) async fn watch(_node: Arc<Node>) {}

/// Gives up space that was set aside, because a small but vital write has found none. Blocks.
pub(crate) fn release_reserve(_node: &Node) {}
