//! Tests of a partition's objects in the bucket, and of the decisions about them.
#![expect(clippy::unwrap_used, reason = "a helper's failure is its test's")]

mod agreement;
mod formats;
mod planner;
