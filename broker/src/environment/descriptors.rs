//! Divides the process's file descriptors, so that clients cannot take those that the logs need.

use rustix::process::{Resource, getrlimit};

const MAX_OPEN_LOG_FILES: u64 = 4096;
const MAX_CONNECTIONS: u64 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DescriptorLimits {
    pub(crate) log_files: usize,
    pub(crate) connections: usize,
}

impl DescriptorLimits {
    pub(crate) fn of_process() -> DescriptorLimits {
        DescriptorLimits::within(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    /// An eighth of the limit is left for peers, the metadata journal and reads in progress.
    fn within(limit: u64) -> DescriptorLimits {
        let log_files = (limit / 4).min(MAX_OPEN_LOG_FILES);
        let connections = (limit - log_files - limit / 8).min(MAX_CONNECTIONS);
        DescriptorLimits { log_files: log_files as usize, connections: connections as usize }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptors_are_shared_within_the_limit() {
        let shares = [1024, 4096, u64::MAX].map(DescriptorLimits::within);
        let shares = shares.map(|share| (share.log_files, share.connections));
        assert_eq!(shares, [(256, 640), (1024, 2560), (4096, 20_000)]);
    }
}
