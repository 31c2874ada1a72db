//! The checks that need more than one client's view.

mod audit;
mod bucket;
mod liveness;
mod restored;
mod store_writes;
mod verdict;

pub(crate) use audit::audit;
pub(crate) use bucket::{check_writers, has_full_backup};
pub(crate) use liveness::{
    RECOVERY_TIME, expect, expect_freed, expect_writes, wait_until_in_sync, wait_until_repaired,
};
pub(crate) use restored::{Origin, check_restored};
pub(crate) use store_writes::check_store_writes;
pub(crate) use verdict::{Verdict, judge};
