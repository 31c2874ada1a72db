//! A cluster to test, and a blocking client that exposes every field of the protocol.

mod cluster;
mod connection;
mod dev;
mod partition;
mod records;

use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use millrace_kafka_wire::request::SUPPORTED_APIS;

pub(crate) use cluster::{Cluster, Topic, by_name, creatable, fresh_name};
pub(crate) use connection::{Connection, frame};
pub(crate) use dev::Stop;
pub(crate) use partition::{EARLIEST, LATEST, MAX_TIMESTAMP, Partition, fetch_all};
pub(crate) use records::{batch, now, rewrite, sequenced, timed, values};

/// How long anything may take before a test calls it stuck.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
/// A wait that is longer than any test.
pub(crate) const FOREVER_MS: i32 = 600_000;

/// Every version of `R` that is served.
pub(crate) fn versions<R: Request>() -> RangeInclusive<i16> {
    let api = SUPPORTED_APIS.iter().find(|api| api.key as i16 == R::KEY).unwrap();
    api.min_version..=api.max_version
}

/// Converts an error code to a form that prints its name when an assertion fails.
pub(crate) fn to_result(code: i16) -> Result<(), ResponseError> {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
