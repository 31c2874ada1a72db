//! Selects the partitions whose committed offsets a request may change.

use kafka_protocol::ResponseError as Code;
use millrace_metadata::access::Operation;
use millrace_metadata::{ClusterState, Topic};

use super::responses::{ItemResults, item_error_code};
use crate::auth::Caller;
use crate::handlers::lookup;

/// Only the partitions that pass this filter are sent to the group coordinator.
#[derive(Clone, Copy)]
pub(super) struct OffsetFilter<'a> {
    pub(super) image: &'a ClusterState,
    pub(super) caller: &'a Caller,
    /// The authorization of the request as a whole.
    pub(super) authorization: Result<(), Code>,
}

impl<'a> OffsetFilter<'a> {
    /// Returns the partition's topic, if the partition exists and the caller may read it.
    pub(super) fn check(self, topic_name: &str, index: i32) -> Result<&'a Topic, Code> {
        self.authorization?;
        self.caller.authorize_topic(Operation::Read, topic_name)?;
        lookup::topic_with_partition(self.image, topic_name, index)
    }

    /// Returns a function that gives a partition's error code. It must be called for all of the request's
    /// partitions in order, because `results` has one entry for each that passed the filter.
    pub(super) fn error_codes(self, results: &ItemResults) -> impl FnMut(&str, i32) -> i16 {
        let mut position = 0;
        move |topic_name, index| {
            if let Err(code) = self.check(topic_name, index) {
                return code.code();
            }
            let error_code = item_error_code(results, position);
            position += 1;
            error_code
        }
    }
}
