"""The intended differences, by their ids in docs/compatibility.md, which gives the reasons."""

from differential.rig.allowance import Allow
from differential.rig.compare import ABSENT

_WRITTEN = "Responses[*].PartitionResponses[0]"
_MISREAD = "faulty_batch/stray-bytes|faulty_batch/deltas"
_UNREADABLE = "faulty_batch/deltas-compressed|faulty_batch/not-gzip"
_BEYOND_FOLLOWER = "fetch_nearest/follower-at-9|delete_records/follower-before-the-start"

INTENDED: dict[str, list[Allow]] = {
    "strict-batches": [
        Allow(_MISREAD, f"{_WRITTEN}.ErrorCode", kafka=0, millrace=87),
        Allow(_MISREAD, f"{_WRITTEN}.BaseOffset", kafka=0, millrace=-1),
    ],
    "named-batch-errors": [
        Allow(_UNREADABLE, f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=87),
        Allow("faulty_batch/unknown-codec", f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=76),
    ],
    "any-software-name": [Allow("software_name/*", "ErrorCode", kafka=42, millrace=0)],
    "refusal-log-start": [Allow("faulty_batch/*", f"{_WRITTEN}.LogStartOffset")],
    "first-faulty-record": [Allow("compacted/two-keyless", f"{_WRITTEN}.RecordErrors[1]")],
    "retry-has-no-append-time": [
        Allow("idempotence*/retry*", f"{_WRITTEN}.LogAppendTimeMs", millrace=-1)
    ],
    "repeats": [
        Allow("describe_configs/twice|describe_groups/twice", "*#2]", millrace=ABSENT),
        Allow("fetch_offsets/twice", "*#2]", millrace=ABSENT),
        Allow("fetch_offsets/several-groups", "Groups[g#2]", millrace=ABSENT),
        Allow("produce_routing/twice|find_offsets/twice|delete_records/twice", "*#2]", ABSENT),
        Allow("delete_topics/by-name-and-by-id", "Responses[t*"),
    ],
    "answers-odd-requests": [
        Allow("fetch_offsets/*", "outcome", kafka="closed", versions=[1]),
        Allow("metadata/null", "outcome", kafka="closed", versions=[0]),
        Allow("metadata/null-name", "*"),
        Allow("metadata/by-*id|metadata/id-and-other-name", "*", versions=[10, 11]),
        Allow("metadata/ids-and-names", "*"),
        Allow("describe_topic_partitions/odd-names", "Topics[*"),
        Allow("config_operations/unknown-operation", "*.ErrorCode", kafka=-1, millrace=42),
        Allow("epoch_ends/epoch--2", "*.LeaderEpoch|*.EndOffset", millrace=-1),
    ],
    "no-message-on-success": [
        Allow("find_coordinator/*", "ErrorMessage", millrace=None, versions=[1, 2, 3])
    ],
    "no-features": [Allow("api_versions/listed", "SupportedFeatures*|FinalizedFeatures*")],
    "no-replica-fetches": [Allow("fetch_bounds/last-epoch-*", "Responses[*")],
    "only-leaders-say-out-of-range": [
        Allow(_BEYOND_FOLLOWER, "*.ErrorCode", kafka=1, millrace=6),
        Allow(_BEYOND_FOLLOWER, "*.CurrentLeader.*|NodeEndpoints[*]"),
    ],
    "deleted-is-never-greatest": [Allow("delete_records/to-*-max", "Topics[t].Partitions[0].*")],
    "assignment-repeated": [Allow("reconciliation/*-lost-an-answer", "Assignment", kafka=None)],
    "creation-details": [
        Allow("create_topics/metadata-topic", "Topics[__cluster_metadata].*"),
        Allow("create_topics/counts-2147483647-1", "*.ErrorCode", kafka=44, millrace=37),
        Allow("create_topics/*|created_configs/validating", "*.TopicId", millrace="<zero id>"),
    ],
    "declared-broker-settings": [
        Allow("describe_configs/broker-0|all_configs/broker", "*.ReadOnly", False, True),
        Allow("alter_configs/broker-*", "*.ErrorCode", millrace=44),
        Allow("*", "*.Configs[min.insync.replicas].ConfigSource", kafka=3, millrace=4),
        Allow("all_configs/cluster", "*.Configs[min.insync.replicas]", millrace=ABSENT),
    ],
    "defaults-in-milliseconds": [
        Allow("*", "*.Configs[*.ms].Synonyms"),
        Allow("all_configs/broker", "*.Configs[log.*.ms].Value", kafka=None),
    ],
    "own-defaults": [
        Allow("all_configs/*", f"*.Configs[{key}].Synonyms")
        for key in (
            "min.insync.replicas",
            "default.replication.factor",
            "replica.selector.class",
            "remote.storage.enable",
            "broker.id",
        )
    ],
    "only-topic-and-broker-settings": [
        Allow("all_configs/group", "Results[g].*"),
        Allow("list_config_resources/*", "ConfigResources[8:*]", millrace=ABSENT),
    ],
}
