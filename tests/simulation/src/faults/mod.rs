//! What goes wrong during a run.

mod bucket;
mod budget;
mod corruption;
mod full_volumes;
mod injector;
mod kinds;
mod lasting;

pub(crate) use bucket::{enable_tiering, fail_bucket};
pub(crate) use full_volumes::fill_volumes;
pub(crate) use injector::RandomFaults;
pub(crate) use kinds::Fault;
pub(crate) use lasting::fail_spare_brokers;
