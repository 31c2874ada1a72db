"""Who may call each gRPC method of the real coordinator and brokers."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from harness import paths, ports
from harness.certificates import Authority
from harness.needs import need_program
from harness.relay import Relay

PERMISSION_DENIED, UNIMPLEMENTED = 7, 12
CHECK_LANE_MARK = b"\xc1"
ROLES = ("broker", "coordinator", "operator")

# By service, the methods that each role may call. A method that is missing here fails the test.
CALLERS = {
    "Coordinator": {
        "broker": """Register ProposeInSync ReportFailedReplicas BeginShutdown CreateTopics
            DeleteTopics AlterTopics ElectPreferred Reassign ConfigureBrokers AlterAccess
            ReportMirror RegisterWithoutCopy ReportLostRecords ReportRestored""",
        "operator": """ApplySpec ApplyTopic ReleaseTopic ApplyUser ReleaseUser Recover Describe
            AlterAccess ApplyMirror RemoveMirror AcknowledgeLosses Finalize Confirm""",
    },
    "CoordinatorHealth": {"coordinator": "Check"},
    "Broker": {
        "coordinator": "Push Inspect DescribeLogs Measure BackUp",
        "broker": """Enlist WriteMarkers CheckTransactions Locate InspectMirror CopyOffsets
            ReadRange""",
    },
    "Replication": {"broker": "Replicate"},
    "BrokerHealth": {"coordinator": "Check"},
}


def declared_methods() -> list[tuple[str, str]]:
    protos = "".join(map(Path.read_text, (paths.ROOT / "crates/rpc/proto").glob("*.proto")))
    services = re.findall(r"^service (\w+) \{(.*?)^\}", protos, re.MULTILINE | re.DOTALL)
    return [(name, it) for name, body in services for it in re.findall(r"rpc (\w+)\(", body)]


def status(address: str, method: str, ca: Path | None, leaf: Path | None) -> int | None:
    """Returns gRPC's status for an empty message, or None if the server closed without one."""
    role = "coordinator" if method.startswith("Coordinator") else "broker"
    url = f"{'https' if ca else 'http'}://{role}.millrace/millrace.rpc.v1.{method}"
    # A stream is rejected before it is read, and curl loses a response that overtakes its upload.
    body = ("--request", "POST") if method.startswith("Replication") else ("--data-binary", "@-")
    command = [
        *("curl", "--disable", "--silent", "--show-error", "--max-time", "30", "--noproxy", "*"),
        *("--connect-to", f"::{address}", "--http2-prior-knowledge", url),
        *("--header", "content-type: application/grpc", "--header", "te: trailers"),
        *(*body, "--dump-header", "-", "--output", "/dev/null"),
        *(("--cacert", ca) if ca else ()),
        *(("--cert", leaf / "tls.pem") if leaf else ()),
    ]
    done = subprocess.run(command, input=bytes(5), capture_output=True, timeout=60)
    if found := re.search(rb"grpc-status: (\d+)", done.stdout):
        return int(found[1])
    # curl's codes for a connection that failed in or after the handshake, and for no other fault.
    assert (done.returncode in (16, 18, 35, 52, 55, 56), done.stdout) == (True, b""), done
    return None


@pytest.fixture
def addresses(unstarted_secured):
    """By service. A connection for health checks opens with a mark, which curl cannot send."""
    cluster = unstarted_secured
    coordinator, broker = cluster.coordinator_address, cluster.peer_addresses[0]
    with (
        Relay(ports.address(), coordinator, CHECK_LANE_MARK) as to_coordinator,
        Relay(ports.address(), broker, CHECK_LANE_MARK) as to_broker,
    ):
        yield {
            "Coordinator": coordinator,
            "CoordinatorHealth": to_coordinator.address,
            "Broker": broker,
            "Replication": broker,
            "BrokerHealth": to_broker.address,
        }


def test_each_method_is_open_only_to_its_roles_in_this_cluster(
    unstarted_secured, addresses, tmp_path
):
    need_program("curl")
    authority = Authority(tmp_path / "ours")
    cluster, ca = unstarted_secured, authority.certificate
    leaves = dict(zip(("coordinator", "broker"), cluster.certify(authority), strict=True))
    leaves["operator"] = authority.issue("operator")
    cluster.start()
    # These name the right role: only their issuer is wrong.
    others = (cluster.listeners.client_ca, Authority(tmp_path / "theirs"))
    impostors = {role: [other.issue(role) for other in others] for role in ROLES}

    allowed = defaultdict(list)
    for service, callers in CALLERS.items():
        for role, names in callers.items():
            for name in names.split():
                allowed[service, name].append(role)
    assert sorted(allowed) == sorted(declared_methods())
    for (service, name), roles in allowed.items():
        address, method = addresses[service], f"{service}/{name}"
        assert status(address, method, None, None) is None, method
        for leaf in (None, cluster.listeners.admin.certificate, *impostors[roles[0]]):
            assert status(address, method, ca, leaf) is None, (method, leaf)
        for role in ROLES:
            found = status(address, method, ca, leaves[role])
            assert found not in (None, UNIMPLEMENTED), (method, role)
            assert (found != PERMISSION_DENIED) == (role in roles), (method, role, found)
