//! The checks that need more than one client's view.

mod audit;
mod liveness;
mod store_writes;
mod verdict;

pub(crate) use audit::audit;
pub(crate) use liveness::{expect_freed, expect_writes, wait_until_in_sync, wait_until_repaired};
pub(crate) use store_writes::check_store_writes;
pub(crate) use verdict::{Verdict, judge};
