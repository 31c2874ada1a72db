"""The intended differences, by id. docs/reference/compatibility.md gives the reasons."""

from differential.rig.allowance import Allow
from differential.rig.compare import ABSENT

_WRITTEN = "Responses[*].PartitionResponses[0]"
_MISREAD = "faulty_batch/stray-bytes|faulty_batch/deltas"
_UNREADABLE = "faulty_batch/deltas-compressed|faulty_batch/not-gzip"
_BEYOND_FOLLOWER = "fetch_nearest/follower-at-9|delete_records/follower-before-the-start"
_UNVERIFIED = "transactional_writes/*|odd_transactional_writes/*|fencing/zombie-*|timeout/writes"
_NO_PRODUCER = "odd_transactional_writes/no-producer"
_FOUND = "|".join(
    f"may_find_a_transaction/{step}" for step in ("allowed/one", "describing/*", "prefixed/*")
)
_AS_A_REPLICA = "may_fetch_as_a_replica/allowed/one"
_MID_EXCHANGE = "before_authentication/after-handshake-then|before_authentication/halfway-then"

INTENDED: dict[str, list[Allow]] = {
    "strict-batches": [
        Allow(_MISREAD, f"{_WRITTEN}.ErrorCode", kafka=0, millrace=87),
        Allow(_MISREAD, f"{_WRITTEN}.BaseOffset", kafka=0, millrace=-1),
        Allow(_NO_PRODUCER, "*.ErrorCode", kafka=0, millrace=87),
        Allow(_NO_PRODUCER, "*.BaseOffset", kafka=0, millrace=-1),
    ],
    "named-batch-errors": [
        Allow(_UNREADABLE, f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=87),
        Allow("faulty_batch/unknown-codec", f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=76),
    ],
    "any-software-name": [Allow("software_name/*", "ErrorCode", kafka=42, millrace=0)],
    "refusal-log-start": [
        Allow("faulty_batch/*", f"{_WRITTEN}.LogStartOffset"),
        Allow(_UNVERIFIED, "*.LogStartOffset", kafka=-1, millrace=0),
    ],
    "retry-has-no-append-time": [
        Allow(
            "idempotence*/retry*|*transactional_writes/retry*",
            f"{_WRITTEN}.LogAppendTimeMs",
            millrace=-1,
        )
    ],
    "repeats": [
        Allow("describe_configs/twice|describe_groups/twice", "*#2]", millrace=ABSENT),
        Allow("fetch_offsets/twice", "*#2]", millrace=ABSENT),
        Allow("add_partitions/twice|producers/twice", "*#2]", millrace=ABSENT),
        Allow("describe_transactions/twice", "*#2]", millrace=ABSENT),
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
        Allow("*_acls/unknown-*-0|create_acls/vague-*-0", "outcome", kafka="closed"),
        Allow("create_acls/vague-*-1|create_acls/vague-match", "*.ErrorCode", -1, 42),
        Allow("alter_users/no-salted-password", "*.ErrorCode", kafka=-1, millrace=93),
        Allow("before_authentication/versions-twice-again", "outcome", kafka="closed"),
        Allow("reauthentication/other-mechanism-end", "outcome", kafka="closed"),
        Allow("reauthentication/unknown-mechanism-handshake", "outcome", kafka="closed"),
    ],
    "no-message-on-success": [
        Allow(
            "find_coordinator/*|find_transactions/*",
            "ErrorMessage",
            millrace=None,
            versions=[1, 2, 3],
        ),
        Allow(_FOUND, "ErrorMessage", millrace=None, versions=[1]),
    ],
    "no-features": [
        Allow("api_versions/listed", "SupportedFeatures[*]|FinalizedFeatures[*]", millrace=ABSENT),
        Allow(
            "api_versions/listed", "SupportedFeatures[transaction.version]", ABSENT, versions=[3]
        ),
        Allow("api_versions/listed", "SupportedFeatures[transaction.version].MinVersion", 0, 2),
    ],
    "no-replica-fetches": [
        Allow("fetch_bounds/last-epoch-*", "Responses[*"),
        Allow(_AS_A_REPLICA, "*.ErrorCode", kafka=6, millrace=0),
        Allow(_AS_A_REPLICA, "*.HighWatermark|*.LastStableOffset|*.LogStartOffset", kafka=-1),
        Allow(_AS_A_REPLICA, "*.Records[0]", kafka=ABSENT),
        Allow(_AS_A_REPLICA, "*.CurrentLeader.*", millrace=-1),
    ],
    "list-offsets-0": [Allow("unserved_versions/ListOffsets-v0", "outcome", kafka="closed")],
    "only-leaders-say-out-of-range": [
        Allow(_BEYOND_FOLLOWER, "*.ErrorCode", kafka=1, millrace=6),
        Allow(_BEYOND_FOLLOWER, "*.CurrentLeader.*|NodeEndpoints[*]"),
    ],
    "deleted-is-never-greatest": [Allow("delete_records/to-*-max", "Topics[t].Partitions[0].*")],
    "unstable-is-never-greatest": [
        Allow("stable_offsets/open-committed-max", "*.Offset|*.Timestamp|*.LeaderEpoch", kafka=-1)
    ],
    "exact-aborted-list": [
        Allow(
            "isolation/one-batch",
            "*.AbortedTransactions[2]|*.AbortedTransactions[11]",
            millrace=ABSENT,
        ),
        Allow("isolation/order", "Order", kafka=[2, 0, 11], millrace=[0, 2, 11]),
    ],
    "no-verification-requests": [
        Allow("api_versions/listed|unserved_versions/still-open", "ApiKeys[24].MaxVersion", 5, 3)
    ],
    "markers-only-abort": [Allow("write_markers/commit", "*.ErrorCode", kafka=0, millrace=42)],
    "overtaken-offset-is-stable": [
        Allow("overtaken_offsets/one-of-two-ended", "*.Partitions[0].ErrorCode", 88, 0),
        Allow("overtaken_offsets/one-of-two-ended", "*.CommittedOffset", -1, 4),
        Allow("overtaken_offsets/one-of-two-ended", "*.CommittedLeaderEpoch", -1, 3),
    ],
    "empty-transaction-details": [
        Allow("add_partitions/no-partitions", "ResultsByTopicV3AndBelow[t]", millrace=ABSENT),
        Allow("end_transactions/after-nothing", "*.TransactionStartTimeMs", "<now>", -1),
    ],
    "assignment-repeated": [Allow("reconciliation/*-lost-an-answer", "Assignment", kafka=None)],
    "incomplete-join-rejoins": [
        Allow("heartbeat_refusals/incomplete", "ErrorCode", kafka=42, millrace=25)
    ],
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
    "own-settings": [
        Allow("all_configs/broker", f"*.Configs[{key}]", kafka=ABSENT)
        for key in ("clock.jump.hold.ms", "log.scrub.bytes.per.second")
    ],
    "only-topic-and-broker-settings": [
        Allow("all_configs/group", "Results[g].*"),
        Allow("list_config_resources/*", "ConfigResources[8:*]", millrace=ABSENT),
    ],
    "unknown-users-are-challenged": [
        Allow("scram_exchange/decoy-first", "ErrorCode", kafka=58, millrace=0),
        Allow("scram_exchange/decoy-first", "ErrorMessage", millrace=None),
        Allow("scram_exchange/decoy-first", "AuthBytes", kafka=b""),
        Allow("scram_exchange/decoy-first", "outcome", kafka="closed", versions=[0]),
    ],
    "removal-disconnects": [
        Allow("changed_credentials/open-after-removal", "outcome", "answered", "closed")
    ],
    "no-answers-mid-authentication": [
        Allow(f"{_MID_EXCHANGE}|reauthentication/abandoned-then", "outcome", "answered", "closed")
    ],
    "only-byte-rates": [Allow("alter_quotas/unserved-*", "*.ErrorCode", kafka=0, millrace=42)],
}
