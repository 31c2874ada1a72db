"""The life of the secured example: listeners, users, guests and certificates.

The tests run in order. This process is the client outside the pod network: it dials only nodes.
"""

import json

import pytest

from harness.admin import Admin
from harness.kubectl import Kubectl
from harness.kubernetes import EXAMPLES, MOUNT_PATH, OUR_KINDS
from harness.manifests import manifest
from harness.mounted import Mounted
from harness.shared_cluster import GUEST, HOME, SHARED, Namespace, acl, expired, logs, self_signed
from harness.waiting import eventually, throughout
from harness.workload import Workload

SCRAM, MUTUAL = {"type": "Scram"}, {"type": "MutualTls"}
WRITER = [acl("Topic", "billing-in", "Read", "Write")]
AUTHORITIES = ("shared-internal-ca", "shared-listeners-ca")
DENIED, REFUSED = "TOPIC_AUTHORIZATION_FAILED", "_AUTHENTICATION"


@pytest.fixture(scope="module")
def spaces(operator, rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    home, guest = (Namespace(Kubectl(operator.kubeconfig, it), folder) for it in (HOME, GUEST))
    for it in (home, guest):
        it.kubectl.create_namespace()
    try:
        home.kubectl("wait", "--for=condition=Established", "crd/streamusers.millrace.dev")
        home.kubectl("apply", "-f", EXAMPLES / "secured")
        home.kubectl.await_ready(SHARED, "streamuser/admin", "streamuser/billing")
        home.topic("billing-in")
        yield home, guest
    finally:
        home.kubectl("delete", SHARED, "--ignore-not-found", "--cascade=foreground")
        home.kubectl.delete_pods()
        # This hangs if a user's finalizer outlives its cluster.
        home.kubectl("delete", "namespace", HOME, GUEST, "--timeout=120s")
        home.kubectl.free_volumes()


@pytest.fixture
def guest(spaces):
    return spaces[1]


@pytest.fixture
def home(spaces, operator):
    """After each test, no password or key may show anywhere but in a Secret."""
    home, guest = spaces
    yield home
    text = home.public_text() + guest.public_text() + logs(operator)
    assert "User:billing" in text
    assert len(home.secrets) > 5
    assert sum(it in text for it in home.secrets | guest.secrets) == 0


def add_listeners(home, *listeners: dict) -> None:
    present = home.kubectl.get(SHARED)["spec"]["listeners"]
    home.kubectl.patch(SHARED, {"listeners": [*present, *listeners]})


def workload(client: Mounted, topic: str) -> Workload:
    return Workload(client.bootstrap, topic, 10_000, security=client.settings)


def test_a_client_outside_needs_only_the_secret_and_the_status(home):
    keys = "bootstrap.servers ca.crt client.properties librdkafka.conf password username"
    assert sorted(home.kubectl.secret("billing")) == keys.split()
    client = home.client("billing")
    services = {it["metadata"]["name"]: it["spec"] for it in home.kubectl.items("services")}
    pods = home.kubectl.items("pods", "app.kubernetes.io/component=broker")
    assert client.brokers() == {
        f"{pod['status']['hostIP']}:{services[f'shared-external-{n}']['ports'][0]['nodePort']}"
        for n, pod in enumerate(pods)
    }
    admin = home.client("admin")
    with workload(admin, "billing-in") as writes:
        assert writes.finish() == 10_000

    home.topic("payroll")
    assert (client.write("billing-in"), client.write("payroll")) == ("ok", DENIED)
    assert admin.write("payroll") == "ok"
    policies = home.kubectl("get", "networkpolicies", "--output=name").split()
    assert [it.rpartition("/")[2] for it in policies] == ["shared-broker", "shared-coordinator"]


@pytest.mark.parametrize(
    ("listener", "cause"),
    [
        ({"type": "NodePort"}, "must state authentication"),
        ({"authentication": MUTUAL}, "MutualTls needs tls"),
        ({"port": 9092, "authentication": SCRAM}, "a port of its own"),
        ({"name": "internal", "authentication": SCRAM}, "Duplicate value"),
        ({}, "listeners that all authenticate"),
    ],
)
def test_the_api_server_refuses_an_unsafe_listener(spaces, listener, cause):
    with pytest.raises(AssertionError, match=cause):
        add_listeners(spaces[0], {"name": "more", "port": 9100, **listener})


def test_listeners_are_added_and_a_pod_mounts_its_secret(home, client_image, tmp_path):
    """The test stands in for a cloud, and gives each load balancer its Service's own address."""
    kubectl, before = home.kubectl, home.processes()
    owned = {"certificateSecretRef": {"name": "corporate"}}
    add_listeners(
        home,
        {"name": "mutual", "port": 9093, "type": "NodePort", "tls": {}, "authentication": MUTUAL},
        {"name": "lb", "port": 443, "type": "LoadBalancer", "tls": {}, "authentication": SCRAM},
        {"name": "own", "port": 9100, "tls": owned, "authentication": SCRAM},
    )
    assert '"corporate"' in home.await_reason(SHARED, "InvalidCertificate")
    assert home.processes() == before
    names = f"DNS:shared-bootstrap.{HOME}.svc,DNS:*.shared-brokers.{HOME}.svc"
    kubectl.put_secret("corporate", self_signed(names, tmp_path))
    # Any edit spares the wait for its next look at the Secret.
    kubectl.patch(SHARED, {"clientQuotas": [{"clientId": "greedy", "producerByteRate": "100Ki"}]})
    user = home.declare("User", "app", acls=WRITER, mountPath=MOUNT_PATH, listener="own")

    assert "describe service shared-lb-0" in home.await_reason(SHARED, "AwaitingAddresses")
    addresses = {}
    for name in ("0", "1", "2", "bootstrap"):
        addresses[name] = kubectl.get(f"service/shared-lb-{name}")["spec"]["clusterIP"]
        patch = json.dumps({"status": {"loadBalancer": {"ingress": [{"ip": addresses[name]}]}}})
        kubectl("patch", f"service/shared-lb-{name}", "--subresource=status", f"--patch={patch}")
    kubectl.await_ready(user)
    home.start_client(client_image, secret="app")
    home.await_condition(SHARED, "Ready")

    home.await_warning(f'listener "own" does not name shared-broker0.{HOME}.svc')
    assert home.bootstrap("lb") == f"{addresses.pop('bootstrap')}:443"
    with home.in_pod(Mounted, MOUNT_PATH, home.bootstrap("lb")) as client:
        assert client.brokers() == {f"{it}:443" for it in addresses.values()}
        assert client.write("billing-in") == "ok"
    for bootstrap in (None, home.bootstrap("internal")):
        with home.in_pod(Mounted, MOUNT_PATH, bootstrap) as client:
            assert client.write("billing-in") == "ok"


def test_quotas_come_from_the_cluster_and_the_user(home):
    home.user("modest", acls=WRITER, quotas={"producerByteRate": 102_400})
    admin, size = home.client("admin"), 150_000
    assert home.client("modest").is_throttled("billing-in", size)
    assert admin.is_throttled("billing-in", size, client_id="greedy")
    assert not admin.is_throttled("billing-in", size)


def test_a_password_is_rotated_supplied_and_revoked(home):
    user, kubectl = home.user("carol", acls=WRITER), home.kubectl
    first = home.client("carol")
    assert first.write("billing-in") == "ok"
    home.rotate("carol")
    second = home.client("carol")
    assert [it.write("billing-in") for it in (first, second)] == [REFUSED, "ok"]

    kubectl.put_secret("vault", {"password": "left by echo\n"})
    kubectl.patch(user, {"authentication": {"passwordSecretRef": {"name": "vault"}}})
    assert "line break" in home.await_reason(user, "InvalidPassword")
    assert second.write("billing-in") == "ok"
    password = 'quote" slash\\ #=é'
    kubectl.put_secret("vault", {"awkward": password})
    kubectl.patch(user, {"authentication": {"passwordSecretRef": {"key": "awkward"}}})
    home.await_condition(user, "Ready")
    third = home.client("carol")
    assert (third.settings["sasl.password"], third.write("billing-in")) == (password, "ok")

    kubectl("delete", user, "--timeout=60s")
    assert third.write("billing-in") == REFUSED
    eventually("its Secret to go", lambda: not kubectl("get", "secret/carol", "--ignore-not-found"))


def test_a_user_takes_no_secret_or_name_that_is_anothers(home):
    kubectl, before = home.kubectl, home.kubectl.versions("secrets")
    squatters = [home.declare("User", it) for it in ("corporate", "shared-listeners-ca")]
    squatters.append(home.declare("User", "impostor", userName="billing"))
    for user in squatters:
        home.await_reason(user, "NameTaken")
    kubectl("delete", *squatters, "--timeout=60s")
    assert kubectl.versions("secrets") == before
    assert home.client("billing").write("billing-in") == "ok"


def test_a_certificate_is_rotated_with_an_overlap_and_revoked(home):
    home.user("dave", acls=WRITER, authentication=MUTUAL)
    first = home.client("dave", "mutual")
    assert (first.write("billing-in"), first.write("payroll")) == ("ok", DENIED)
    home.rotate("dave")
    second = home.client("dave", "mutual")
    assert [it.write("billing-in") for it in (first, second)] == ["ok", "ok"]

    home.kubectl("delete", "streamuser/dave", "--cascade=foreground", "--timeout=60s")
    home.user("dave", acls=WRITER, authentication=MUTUAL)
    assert home.client("dave", "mutual").write("billing-in") == "ok"
    assert {it.write("billing-in") for it in (first, second)} == {"certificate revoked"}


def test_a_guest_stays_within_its_prefixes(home, guest):
    within = [acl("Topic", "shop-", "Write", pattern="Prefixed")]
    topic = guest.topic("shop-orders", deletionPolicy="Delete")
    user = guest.user("shop-web", acls=within)
    client, admin = guest.client("shop-web"), home.client("admin")
    assert (client.write("shop-orders"), client.write("payroll")) == ("ok", DENIED)

    home.kubectl.patch(SHARED, {"superUsers": ["admin", "shop-root"]})
    home.await_condition(SHARED, "Ready")
    reaching = [
        acl("Topic", "payroll", "Read"),
        acl("Topic", "*", "Read"),
        acl("Topic", "sho", "Read", pattern="Prefixed"),
        acl("Group", "billing", "Read"),
        acl("Cluster", None, "Alter"),
    ]
    refused = [guest.declare("User", f"shop-{n}", acls=[it]) for n, it in enumerate(reaching)]
    refused += [guest.declare("User", it) for it in ("admin", "shop-root")]
    refused.append(guest.declare("Topic", "shop-x", topicName="payroll", deletionPolicy="Delete"))
    for resource in refused:
        guest.await_reason(resource, "NameNotAllowed")
    assert guest.kubectl("get", "secrets", "--output=name").split() == ["secret/shop-web"]
    guest.kubectl("delete", *refused, "--timeout=60s")
    assert admin.write("payroll") == "ok"

    # An edit that reaches too far changes nothing, and a pause is no shelter from a withdrawal.
    guest.kubectl.patch(user, {"acls": within + reaching})
    guest.await_reason(user, "NameNotAllowed")
    assert (client.write("shop-orders"), client.write("payroll")) == ("ok", DENIED)
    guest.kubectl.annotate(user, "millrace.dev/paused", "true")
    guest.kubectl.patch(user, {"acls": None})
    allowed = [{"name": GUEST, "prefixes": ["shop-web"]}]
    home.kubectl.patch(SHARED, {"allowedNamespaces": allowed})
    home.await_condition(SHARED, "Ready")
    guest.await_reason(topic, "NameNotAllowed")
    assert client.write("shop-orders") == REFUSED
    guest.kubectl.annotate(user, "millrace.dev/paused", None)
    guest.await_condition(user, "Ready")
    assert client.write("shop-orders") == DENIED

    home.kubectl.patch(SHARED, {"allowedNamespaces": None})
    home.await_condition(SHARED, "Ready")
    guest.await_reason(user, "NamespaceNotAllowed")
    assert client.write("shop-orders") == REFUSED
    guest.kubectl("delete", topic, "--timeout=60s")
    assert admin.write("shop-orders") == "ok"


def test_both_authorities_rotate_under_load_and_nothing_restarts(home):
    kubectl, before = home.kubectl, home.processes()
    for name in ("early", "late"):
        home.topic(name)
    home.user("erin", acls=[acl("Topic", "*", "Read", "Write")], authentication=MUTUAL)
    outdated = home.client("admin")
    old = {kubectl.secret(it)["ca.crt"] for it in AUTHORITIES}

    def rotations() -> str:
        found = home.status()["certificates"]
        return " ".join(found.get(f"{it}Rotation", "done") for it in ("internal", "clients"))

    with workload(outdated, "early") as writes:
        writes.await_progress()
        for it in ("internal", "clients"):
            kubectl.annotate(SHARED, f"millrace.dev/rotate-{it}-ca", "once")
        eventually("only the overlap to be left", lambda: "done A new CA is trusted" in rotations())
        assert outdated.write("payroll") == "ok"
        writes.await_progress()
        assert (writes.finish(), writes.passing_errors()) == (10_000, [])

    # This is when clients load their Secrets again.
    informed, holder = home.client("admin"), home.client("erin", "mutual")
    with workload(informed, "late") as writes:
        writes.await_progress()
        assert holder.write("payroll") == "ok"
        kubectl.patch(SHARED, {"certificates": {"overlap": "0s"}})

        def is_over() -> bool:
            return informed.write("payroll") != "ok" or rotations() == "done done"

        eventually("the rotation to end", is_over)
        assert rotations() == "done done"
        writes.await_progress()
        assert (writes.finish(), writes.passing_errors()) == (10_000, [])

    for name in ("internal-ca", "listeners-ca", "broker-tls", "coordinator-tls"):
        assert not old & set(kubectl.secret(f"shared-{name}").values())
    assert home.status()["certificates"]["clientsCa"].count("BEGIN") == 1
    assert outdated.write("payroll") == "_SSL"
    assert home.client("erin", "mutual").write("payroll") == "ok"
    eventually("the old CA to be refused", lambda: holder.write("payroll") != "ok")
    assert home.processes() == before


def test_another_cluster_mirrors_it_with_a_users_secret(home):
    kubectl, admin = home.kubectl, home.client("admin")
    assert admin.write("billing-in") == "ok"
    reader = acl("Topic", "billing-in", "Read", "DescribeConfigs")
    home.user("mover", listener="internal", acls=[reader])
    spec = {"replicas": 1, "coordinator": {"replicas": 1}, "storage": {"deletionPolicy": "Delete"}}
    kubectl.apply(manifest("StreamCluster", "copy", spec))
    source = {"bootstrapServers": home.bootstrap("internal"), "secretRef": {"name": "absent"}}
    mirror = home.declare("Mirror", "old", clusterRef={"name": "copy"}, source=source)
    assert "no such Secret" in home.await_reason(mirror, "InvalidSecret")

    kubectl.patch(mirror, {"source": {"secretRef": {"name": "mover"}}})
    home.await_condition(mirror, "Ready")
    eventually("no lag", lambda: kubectl.get(mirror)["status"].get("lagRecords") == 0)
    topic = home.declare("Topic", "copied", clusterRef={"name": "copy"}, topicName="billing-in")
    assert "StreamMirror" in home.await_reason(topic, "NameTaken")

    # The new generation makes the broker connect again, which takes the new password.
    home.rotate("mover")
    assert admin.write("billing-in") == "ok"
    kubectl.patch(mirror, {"state": "Promoted"})
    home.await_reason(mirror, "Promoted")
    assert "warnings" not in kubectl.get(mirror)["status"]
    with pytest.raises(AssertionError, match="cannot be undone"):
        kubectl.patch(mirror, {"state": "Paused"})
    kubectl.patch(topic, {"partitions": 3})
    home.await_condition(topic, "Ready")
    consume = ("millrace", "consume", "billing-in", "--until=end", "--bootstrap=copy-bootstrap")
    copied = kubectl("exec", "copy-broker-0", "--", *consume, "--output=json").splitlines()
    ends = Admin(admin.bootstrap, admin.settings).end_offsets("billing-in")
    assert len(copied) == sum(ends) > 0
    public = home.public_text()
    assert sum(it in public for it in home.secrets) == 0
    kubectl(
        "delete", mirror, topic, "streamuser/mover", "streamcluster/copy", "--cascade=foreground"
    )


def test_a_new_operator_writes_nothing(home, release):
    def versions() -> dict[str, str]:
        """Leaders may still be returning from the roll."""
        return home.kubectl.versions(f"{OUR_KINDS.replace('streamstates,', '')},pods")

    def is_settled() -> bool:
        authority = home.status()["certificates"]["clientsCa"]
        return all(
            home.kubectl.secret(it)["ca.crt"].startswith(authority) for it in ("app", "erin")
        )

    eventually("users to follow the rotation", is_settled)
    before = versions()
    release.kubectl("delete", "pod", release.holder())
    eventually("it to be at work", lambda: "reconciling" in logs(release.kubectl))
    throughout("nothing is written", lambda: versions() == before, 4, pause_s=1)


def test_a_new_operator_serves_the_guests_of_a_paused_cluster(home, guest, release):
    home.kubectl.patch(SHARED, {"allowedNamespaces": [{"name": GUEST, "prefixes": ["shop-"]}]})
    home.await_condition(SHARED, "Ready")
    home.kubectl.annotate(SHARED, "millrace.dev/paused", "true")
    release.kubectl("delete", "pod", release.holder())
    guest.user("shop-late", acls=[acl("Topic", "shop-orders", "Write")])
    assert guest.client("shop-late").write("shop-orders") == "ok"
    home.kubectl.annotate(SHARED, "millrace.dev/paused", None)
    home.await_condition(SHARED, "Ready")


def test_a_cluster_whose_certificates_all_expired_recovers(home, release, tmp_path):
    kubectl, orphan = home.kubectl, home.client("modest")
    with release.changed("replicas=0"):
        internal, clients = (kubectl.secret(it) for it in AUTHORITIES)
        for name, authority in {
            "shared-internal-ca": internal,
            "shared-broker-tls": internal,
            "shared-coordinator-tls": internal,
            "shared-listeners-ca": clients,
            "erin": clients,
        }.items():
            patch = {"stringData": expired(kubectl.secret(name), authority, tmp_path)}
            kubectl("patch", "secret", name, f"--patch={json.dumps(patch)}")
        # A process keeps its last good certificates, and these were good when it loaded them.
        kubectl("delete", "pods", "--selector=millrace.dev/cluster", "--grace-period=1")
        kubectl("patch", "streamuser/modest", "--type=merge", '-p={"metadata":{"finalizers":null}}')
        kubectl("delete", "streamuser/modest")

        def have_failed() -> bool:
            return logs(kubectl).count("tls.crt is unusable: certificate expired") == 5

        eventually("every pod to fail for its certificate", have_failed)
    home.await_reason(SHARED, "AwaitingCoordinator")
    home.await_condition(SHARED, "Ready")

    def is_served(user: str, listener: str) -> bool:
        return home.client(user, listener).write("billing-in") == "ok"

    eventually("users to have the new CA", lambda: is_served("erin", "mutual"))
    eventually("users to have the new CA", lambda: is_served("billing", "external"))
    orphan.settings["ssl.ca.location"] = home.client("billing").settings["ssl.ca.location"]
    assert orphan.write("billing-in") == REFUSED


def test_the_services_of_a_removed_listener_go(spaces):
    kubectl = spaces[0].kubectl
    listeners = [it for it in kubectl.get(SHARED)["spec"]["listeners"] if it["name"] == "external"]
    kubectl.patch(SHARED, {"listeners": listeners, "networkPolicy": {"mode": "None"}})
    spaces[0].await_reason("streamuser/erin", "ListenerNotFound")
    eventually("the status to follow", lambda: len(spaces[0].status()["listeners"]) == 1)
    left = {it["metadata"]["name"] for it in kubectl.items("services,networkpolicies")}
    external = {f"shared-external-{it}" for it in (0, 1, 2, "bootstrap")}
    assert left == {"shared-brokers", "shared-coordinators", *external}
