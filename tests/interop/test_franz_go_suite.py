"""franz-go's own integration tests, unchanged."""

import contextlib
import os
import re

from interop import brokers, kgo

# Past 10,000, where the transactional producer commits and begins again.
RECORDS = int(os.environ.get("KGO_TEST_RECORDS", "20000"))
WHOLE = os.environ.get("MILLRACE_KGO_WHOLE") == "1"

# With subtests, and without the racy one.
PASSING = 540 if WHOLE else 49

_SHARE_GROUPS = "needs ShareFetch and ShareAcknowledge 2, which Kafka 4.1 lacks too"
_SASL = "needs SaslHandshake, and a listener with SASL"

# These skip themselves, on Kafka too.
SKIPPED = {
    "TestConsumeRegexShareSkipsInternal": _SHARE_GROUPS,
    "TestShareGroup": _SHARE_GROUPS,
    "TestShareGroupAckOnClose": _SHARE_GROUPS,
    "TestShareGroupETL": _SHARE_GROUPS,
    "TestShareGroupOffsetsAdmin": _SHARE_GROUPS,
    "TestOAuthAuth": _SASL,
    "TestSCRAMAuth": _SASL,
    "TestSCRAMAuthBadCredentials": _SASL,
    "TestIssueProduceBrokerTooOldFailsRecords": "needs Produce to be advertised from version 3",
}

# This may fail, on Kafka too, but with this one complaint alone. It stops polling at records from
# any two topics, and `__consumer_offsets`, which it also subscribes to, may be one of them.
RACY = {"Test848RegexBrokerResolves": r"did not consume from \w+-orders(-v2)?"}


def test_franz_go_passes_its_own_tests(tmp_path, capsys):
    tests = kgo.all_tests() if WHOLE else kgo.broker_tests()
    # Not the shared cluster: a failed test leaves its topics, groups and transactions behind.
    with contextlib.closing(brokers.unstarted(tmp_path)) as cluster:
        cluster.start()
        run = kgo.run(tests, cluster.bootstrap, RECORDS, tmp_path)

    passed, failed, skipped = map(run.named, ["PASS", "FAIL", "SKIP"])
    with capsys.disabled():
        print(f"\nfranz-go: {len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped")
    raced = {it for it in failed & set(RACY) if re.fullmatch(RACY[it], "\n".join(run.remarks(it)))}
    assert failed == raced, explain(run, failed - raced)
    assert run.status == (1 if raced else 0), "a test panicked or timed out"
    assert skipped == set(SKIPPED), explain(run, skipped ^ set(SKIPPED))
    assert tests <= passed | skipped | raced
    assert len(passed - set(RACY)) >= PASSING


def explain(run: kgo.Run, tests: set[str]) -> str:
    # A complaint may be repeated for every record.
    return "\n".join(f"{test}: {run.remarks(test)[:3]}" for test in sorted(tests))
