"""Every scenario; then, in this file so that they come after, the checks of the run as a whole."""

import contextlib
import re

import pytest

import differential.scenarios  # noqa: F401
from differential.intended import INTENDED
from differential.rig import schema
from differential.rig.scenario import CASES
from differential.rig.secured import SecuredCluster
from differential.rig.table import ROWS
from harness import paths


@pytest.mark.parametrize("case", CASES, ids=str)
def test_same_answers(request, bench, case):
    pair = request.getfixturevalue("secured_pair" if case.secured else "open_pair")
    differences, failures = bench.play(case, pair)
    allowed = [] if bench.mirrored else [a for allows in INTENDED.values() for a in allows]
    unexplained = [str(d) for d in differences if not any(allow.covers(d) for allow in allowed)]
    if unexplained or failures:
        pytest.fail("\n".join(unexplained + failures), pytrace=False)


@pytest.fixture
def advertised_apis(bench, secured_pair):
    with contextlib.closing(SecuredCluster(secured_pair.millrace, "", "ApiVersions", 0)) as cluster:
        listed = cluster.step(None, "ApiVersions").ApiKeys
    if bench.mirrored:
        keys = {schema.request(case.api).key for case in CASES}
        listed = [api for api in listed if api.ApiKey in keys]
    assert listed
    return listed


def test_every_advertised_api_has_a_row_in_the_table_of_callers(advertised_apis):
    rows = {schema.request(api).key for api in ROWS}
    assert [api.ApiKey for api in advertised_apis if api.ApiKey not in rows] == []


@pytest.fixture
def whole_run(bench):
    if bench.played != set(CASES):
        pytest.skip("only some scenarios were run")
    return bench


def test_every_advertised_version_was_exercised(whole_run, advertised_apis):
    advertised = {
        (a.ApiKey, v) for a in advertised_apis for v in range(a.MinVersion, a.MaxVersion + 1)
    }
    exercised = {(schema.request(api).key, version) for api, version in whole_run.exercised}
    assert sorted(advertised - exercised) == [], "no step sent these (API key, version)"


def test_every_intended_difference_was_observed(whole_run):
    if whole_run.mirrored:
        pytest.skip("Kafka was on both sides")
    stale = [
        f"{name}: {allow.step} {allow.path}"
        for name, allows in INTENDED.items()
        for allow in allows
        if not any(map(allow.covers, whole_run.differences))
    ]
    assert stale + [name for name, allows in INTENDED.items() if not allows] == []


def test_the_manual_lists_each_intended_difference_once():
    manual = (paths.ROOT / "docs/reference/compatibility.md").read_text()
    tables = re.findall(r"(?m)^\| Id \|.*\n\|[-| ]+\n((?:\|.*\n)*)", manual)
    listed = [row.split("|")[1].strip(" `") for table in tables for row in table.splitlines()]
    assert sorted(listed) == sorted(INTENDED)
