//! Starts and restarts production brokers and coordinators on simulated machines, as Kubernetes would.

mod broker;
mod coordinator;
mod host;
mod layout;
mod members;

pub(crate) use broker::{BrokerHost, CorruptBatch};
pub(crate) use host::Host;
pub(crate) use layout::Role;
pub(crate) use members::{Cluster, ClusterPlan};
