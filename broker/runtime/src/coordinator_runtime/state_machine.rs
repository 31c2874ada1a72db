//! What the coordinator runtime needs of a group coordinator or a transaction coordinator.

use std::fmt::{Debug, Display};

use millrace_groups::{CoordinatorRecord, GroupContext};
use millrace_ids::Moment;
use millrace_kafka_wire::batch::{Record, TransactionMarker};
use millrace_log::Log;

use crate::producer_ids::ProducerIds;

pub trait CoordinatorStateMachine: Debug + Send + Sized + 'static {
    /// The internal topic that holds the state.
    const TOPIC: &str;
    /// Collects the replayed records, and becomes the state machine.
    type Loader: Default + Send;
    /// The work that follows a write, such as responding to the members of a group.
    type AfterWrite;

    /// `producer_id` is present if the record is part of a transaction.
    fn replay(
        loader: &mut Self::Loader,
        record: &Record<'_>,
        producer_id: Option<i64>,
    ) -> Result<(), impl Display>;

    fn replay_marker(_loader: &mut Self::Loader, _marker: TransactionMarker) {}

    /// Tells the loader that the partition may have lost records after those that were replayed so far.
    fn replay_truncation(_loader: &mut Self::Loader) {}

    /// Tells the loader that all of `log` has been replayed.
    fn replay_end(_loader: &mut Self::Loader, _log: &Log) {}

    fn finish_loading(loader: Self::Loader, context: GroupContext<'_>) -> Self;

    fn size_bytes(&self) -> usize;

    /// This is called before every request and every timer.
    fn handle_metadata(&mut self, _context: GroupContext<'_>) {}

    fn next_timer(&self, context: GroupContext<'_>) -> Moment;

    fn handle_timer(&mut self, producer_ids: &ProducerIds, context: GroupContext<'_>);

    fn poll_write(&mut self) -> Option<CoordinatorWrite<Self::AfterWrite>>;
}

/// Records to append as one batch, and the work that follows them.
#[derive(Debug)]
pub struct CoordinatorWrite<A> {
    /// The group id or the transactional id.
    pub(crate) key: String,
    /// The producer id and epoch, if the records are part of a transaction.
    pub(crate) producer: Option<(i64, i16)>,
    pub(crate) records: Vec<CoordinatorRecord>,
    pub(crate) after_write: A,
}
