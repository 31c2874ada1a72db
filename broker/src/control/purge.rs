//! Telling the coordinator which deleted topics have no files left, so that it can forget them.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::unblock;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn confirm_purges(node: Arc<Node>) {
    let mut confirmed = Arc::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let state = node.state();
        if node.member(&state).is_none() {
            continue;
        }
        if !Arc::ptr_eq(&confirmed, state.deleted_topics()) {
            let (owner, listed) = (node.clone(), state.clone());
            let has_files = unblock(move || owner.volume.has_deleted_topics(&listed)).await;
            if !matches!(has_files, Ok(false)) {
                continue;
            }
            confirmed = state.deleted_topics().clone();
        }
        node.contact.note_purged(state.position().sequence);
    }
}
