//! The limits on the size of a cluster.

/// This also bounds every map that is keyed by broker.
pub const MAX_BROKERS: usize = 1000;
/// The most partitions that one topic can have, and that one request can create.
pub const MAX_TOPIC_PARTITIONS: usize = 10_000;
pub const MAX_CLUSTER_PARTITIONS: usize = 200_000;
pub const MAX_MIRRORS: usize = 32;
/// This is also the limit on the number of quotas.
pub const MAX_USERS: usize = 10_000;
pub const MAX_ACLS: usize = 100_000;
