//! Comparing the age of stored data with a limit.

use std::time::Duration;

use millrace_ids::Timestamp;

pub(crate) fn is_older_than(age: Duration, then: Timestamp, now: Timestamp) -> bool {
    u128::try_from(now.0.saturating_sub(then.0)).is_ok_and(|age_ms| age_ms > age.as_millis())
}
