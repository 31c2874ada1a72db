//! How a broker divides its memory among the parts that can grow. `docs/reference/limits.md` has the table.

use millrace_tier::TierLimits;

const MIB: usize = 1 << 20;
/// A smaller limit counts as this, since no budget could otherwise hold one batch of 1 MiB.
const MIN_LIMIT_BYTES: usize = 64 * MIB;
/// From this limit on, the memory that no budget takes covers socket buffers of any size.
const AMPLE_LIMIT_BYTES: usize = 4096 * MIB;
/// The most that requests may hold, and likewise responses, however much memory there is.
pub const MAX_NETWORK_BYTES: usize = 256 * MIB;
/// What one connection holds in its own buffers and in the kernel's, while it is made to wait.
pub const CONNECTION_BYTES: usize = 128 << 10;
/// What one partition of a fetch session holds, and one array element of a decoded request.
pub const ELEMENT_BYTES: usize = 256;

/// Each field but the limit is the most that one part may hold, in bytes.
///
/// Together they take at most 53 of 64 parts of the limit, and 4 more with object storage. The rest is for the program, its
/// partitions and metadata, the allocator's slack, and a minimum of page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryBudgets {
    pub limit_bytes: usize,
    /// Requests that do not fit their connection's buffer, as they were sent.
    pub request_bytes: usize,
    /// The additional memory that those requests take once they are decoded.
    pub decoded_request_bytes: usize,
    /// Unsent responses, and the records that are being read for them.
    pub response_bytes: usize,
    /// How far responses whose size was not known in advance may overdraw their budget.
    pub response_overdraft_bytes: usize,
    pub fetch_session_bytes: usize,
    /// The buffers of all clients' connections, with those in the kernel.
    pub connection_bytes: usize,
    /// Records on their way between this broker and its peers, or from a mirror's source.
    pub replication_bytes: usize,
    pub tail_cache_bytes: usize,
    /// The buffers for batches that need more memory to decompress than a thread keeps.
    pub decompression_bytes: usize,
    /// The table of keys of one compaction pass.
    pub compaction_bytes: usize,
    /// The producers and the aborted transactions of all replicas. The excess spills to disk.
    pub producer_state_bytes: usize,
    /// The state of all group coordinators on this broker.
    pub group_state_bytes: usize,
    /// The state of all transaction coordinators on this broker.
    pub transaction_state_bytes: usize,
    /// Records on their way to the bucket.
    pub upload_bytes: usize,
    /// What has been downloaded from the bucket, and not yet read.
    pub download_bytes: usize,
}

impl MemoryBudgets {
    pub fn within(limit_bytes: u64) -> MemoryBudgets {
        let limit_bytes = usize::try_from(limit_bytes).unwrap_or(usize::MAX).max(MIN_LIMIT_BYTES);
        let parts = |count: usize| limit_bytes / 64 * count;
        MemoryBudgets {
            limit_bytes,
            request_bytes: parts(6).min(MAX_NETWORK_BYTES),
            decoded_request_bytes: parts(2),
            response_bytes: parts(8).min(MAX_NETWORK_BYTES),
            response_overdraft_bytes: parts(2).min(MAX_NETWORK_BYTES / 2),
            fetch_session_bytes: parts(1).min(250_000 * ELEMENT_BYTES),
            connection_bytes: parts(16).min(20_000 * CONNECTION_BYTES),
            replication_bytes: parts(3),
            tail_cache_bytes: parts(1).min(8 * MIB),
            decompression_bytes: parts(4),
            compaction_bytes: parts(2).min(60 * MIB),
            producer_state_bytes: parts(2).min(256 * MIB),
            group_state_bytes: parts(4),
            transaction_state_bytes: parts(2),
            upload_bytes: parts(2).min(24 * MIB),
            download_bytes: parts(2).min(24 * MIB),
        }
    }

    pub fn tier_limits(&self) -> TierLimits {
        TierLimits::within(self.upload_bytes, self.download_bytes)
    }

    pub fn is_ample(&self) -> bool {
        self.limit_bytes >= AMPLE_LIMIT_BYTES
    }

    pub fn max_connections(&self) -> usize {
        self.connection_bytes / CONNECTION_BYTES
    }

    /// Half of the budget, so that the largest request does not stop all others while it arrives.
    pub fn max_request_bytes(&self) -> usize {
        self.request_bytes / 2
    }

    /// The most that one batch may need to decompress. Half of the budget is for producers' batches,
    /// and half for the one stored batch at a time that a search or a compaction reads.
    pub fn max_decompression_bytes(&self) -> usize {
        self.decompression_bytes / 2
    }

    /// The most array elements in one request.
    pub fn max_request_elements(&self) -> usize {
        self.decoded_request_bytes / ELEMENT_BYTES
    }

    /// The credit of one replication stream. Each peer has two streams in each direction.
    pub fn replication_window_bytes(&self, broker_count: usize) -> u64 {
        let stream_count = 4 * broker_count.saturating_sub(1).max(1);
        (self.replication_bytes / stream_count).clamp(MIB / 4, 4 * MIB) as u64
    }

    /// Each read from disk holds a batch and its read-ahead, whoever it is for.
    pub fn concurrent_reads(&self) -> usize {
        (self.limit_bytes / (64 * MIB)).clamp(2, 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budgets_leave_a_sixth_of_any_limit() {
        for limit_mib in [64, 100, 256, 1000, 4096, 1 << 20] {
            let MemoryBudgets {
                limit_bytes,
                request_bytes,
                decoded_request_bytes,
                response_bytes,
                response_overdraft_bytes,
                fetch_session_bytes,
                connection_bytes,
                replication_bytes,
                tail_cache_bytes,
                decompression_bytes,
                compaction_bytes,
                producer_state_bytes,
                group_state_bytes,
                transaction_state_bytes,
                upload_bytes,
                download_bytes,
            } = MemoryBudgets::within(limit_mib << 20);
            let network = request_bytes + decoded_request_bytes + response_bytes;
            let clients = response_overdraft_bytes + fetch_session_bytes + connection_bytes;
            let records = replication_bytes + tail_cache_bytes + decompression_bytes;
            let state = producer_state_bytes + group_state_bytes + transaction_state_bytes;
            let total_bytes = network + clients + records + compaction_bytes + state;
            assert!(total_bytes <= limit_bytes / 6 * 5, "{limit_mib} MiB");
            assert!(
                upload_bytes + download_bytes <= (limit_bytes / 16).min(48 * MIB),
                "{limit_mib} MiB"
            );
        }
    }

    #[test]
    fn ample_memory_allows_the_largest_requests_and_responses() {
        let budgets = MemoryBudgets::within(AMPLE_LIMIT_BYTES as u64);
        assert!(budgets.max_request_bytes() >= millrace_kafka_wire::request::MAX_FRAME_BYTES);
        assert!(budgets.max_request_elements() >= millrace_kafka_wire::request::MAX_ELEMENTS);
        assert!(budgets.max_decompression_bytes() >= 128 * MIB, "zstd's largest history");
        assert_eq!(budgets.response_bytes + budgets.response_overdraft_bytes, 384 * MIB);
        assert_eq!(budgets.fetch_session_bytes / ELEMENT_BYTES, 250_000);
        assert_eq!(budgets.replication_window_bytes(12), 4 << 20);
    }
}
