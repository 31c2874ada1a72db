//! What goes wrong during a run.

mod budget;
mod corruption;
mod full_volumes;
mod injector;
mod kinds;
mod lasting;

pub(crate) use full_volumes::fill_volumes;
pub(crate) use injector::inject_random_faults;
pub(crate) use kinds::Fault;
pub(crate) use lasting::fail_spare_brokers;
