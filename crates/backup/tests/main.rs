//! Tests of the decisions about a bucket's owner, its catalog and its backup rounds.
#![expect(clippy::unwrap_used, reason = "a helper's failure is its test's")]

mod catalog;
mod coverage;
mod fixture;
mod owner_watch;
mod ownership;
