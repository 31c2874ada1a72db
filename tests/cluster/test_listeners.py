"""Listeners from flags: what they advertise, what is rejected, and how certificates rotate."""

import contextlib
import dataclasses
import re
import shutil
import socket
import ssl
import subprocess

import pytest

from harness import ports
from harness.certificates import Authority, join
from harness.millrace import refusal
from harness.raw import endpoint
from harness.secured import SCRAM_TLS, TLS, SecuredCluster, password_of
from harness.session import ClosedError, Session
from harness.waiting import eventually
from harness.workload import Workload


def test_each_listener_advertises_its_own_addresses(tmp_path):
    # Nothing dials these.
    outside = [f"broker-{n}.example.test:{9000 + n}" for n in range(3)]
    advertised = {SCRAM_TLS: outside, TLS: ["declared", *outside[1:]]}
    with contextlib.closing(SecuredCluster(tmp_path, advertised=advertised)) as cluster:
        cluster.start()
        listeners = cluster.listeners
        cluster.set_password("admin", password_of("admin"))
        clear = listeners.sasl("admin", tls=False)
        for login, addresses in [
            (listeners.admin, listeners.admin.addresses),
            (clear, clear.addresses),
            (listeners.sasl("admin"), outside),
        ]:
            for broker in range(3):
                with Session(login, broker) as session:
                    if login.mechanism:
                        session.logged_in()
                    assert session.brokers() == dict(enumerate(addresses))
                    found, address = eventually("a coordinator", lambda: session.coordinator("g"))
                    assert address == addresses[found]
        # No address has been declared for broker 0.
        with Session(listeners.anonymous()) as session:
            assert session.brokers() == {1: outside[1], 2: outside[2]}


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([], "--listen"),
        (["listen={a}"], "name is missing"),
        (["name=n"], "listen is missing"),
        (["name=n,listen=nowhere"], "listen: expected HOST:PORT"),
        (["name=n,listen={a},colour=red"], "colour"),
        (["name=n,listen={a},auth=kerberos"], "none, scram or mutual-tls"),
        (["name=n,listen={a},advertise=portless"], "advertise: expected HOST:PORT"),
        (["name=n,listen={a},auth=mutual-tls,client-ca=ca.crt"], "tls"),
        (["name=n,listen={a},auth=mutual-tls,tls=folder"], "client-ca"),
        (["name=n,listen={a},client-ca=ca.crt"], "client-ca"),
        (["name=n,listen={a},auth=scram,auth=none"], "auth"),
        (["name=twin,listen={a}", "name=twin,listen={b}"], "twin"),
    ],
    ids=str,
)
def test_a_bad_flag_is_refused(unstarted, specs, cause):
    a, b = ports.address(), ports.address()
    unstarted.replace_listeners(0, [spec.format(a=a, b=b) for spec in specs])
    done = subprocess.run(unstarted.brokers[0].command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    complaint = done.stderr.split("\n\n")[0]
    # The flag is quoted back, which explains nothing.
    for spec in specs:
        complaint = complaint.replace(f"'{spec.format(a=a, b=b)}'", "")
    assert complaint.startswith("error: ")
    assert len(complaint.splitlines()) == 1 or not specs
    assert cause in complaint


def test_a_bad_file_is_named(unstarted, tmp_path):
    authority = Authority(tmp_path / "authority")
    good, other = authority.issue_listener(), authority.issue_listener("other")
    for n, (name, content, cause) in enumerate(
        [
            *((name, None, f"{name}.*No such file") for name in ("tls.crt", "tls.key", "ca.crt")),
            ("tls.crt", "junk", "tls.crt.*no certificate"),
            ("tls.key", "junk", "tls.key.*no private key"),
            ("ca.crt", "junk", "client CA.*no certificate"),
            ("tls.key", (other / "tls.key").read_text(), "tls.key.*not the key"),
        ]
    ):
        folder = shutil.copytree(good, tmp_path / f"case-{n}")
        (folder / name).unlink()
        if content:
            (folder / name).write_text(content)
        files = f"tls={folder},auth=mutual-tls,client-ca={folder / 'ca.crt'}"
        unstarted.replace_listeners(0, [f"name=outside,listen={unstarted.addresses[0]},{files}"])
        line = refusal(unstarted.brokers[0].command)
        assert re.search(f"outside.*{cause}", line), line


def shown(address: str, folder) -> bytes:
    """The leaf that a server shows to a client with these certificates, if that trusts it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(folder / "ca.crt")
    context.load_cert_chain(folder / "tls.pem")
    with (
        socket.create_connection(endpoint(address), 60) as connection,
        context.wrap_socket(connection) as secured,
    ):
        return secured.getpeercert(binary_form=True)


def leaf_in(folder) -> bytes:
    return ssl.PEM_cert_to_DER_cert((folder / "tls.crt").read_text())


def test_every_certificate_rotates_under_load(unstarted_secured, tmp_path):
    cluster, listeners = unstarted_secured, unstarted_secured.listeners
    old_inner = Authority(tmp_path / "old-inner")
    inner_folders = cluster.certify(old_inner)
    inner, servers, users = (
        Authority(tmp_path / f"new-{it}") for it in ("inner", "server", "user")
    )
    new_leaves = [inner.issue("coordinator"), inner.issue("broker"), servers.issue_listener()]
    # librdkafka reads its files once, so it trusts both from the start.
    join(listeners.trusted_by_clients, listeners.server_ca.certificate, servers.certificate)
    cluster.start()
    cluster.access.add_user("admin", password_of("admin"))
    login, old_user = listeners.sasl("admin"), listeners.admin
    new_user = listeners.certified(users.issue_user("admin"))
    cluster.reach_by(login)
    cluster.admin.create_topic("t", 6)
    cluster.admin.await_in_sync("t")

    def admits(user) -> set[bool]:
        outcomes = set()
        for broker in range(3):
            try:
                with Session(user, broker) as session:
                    outcomes.add(bool(session.brokers()))
            except ClosedError:
                outcomes.add(False)
        return outcomes

    with (
        Workload(login.bootstrap, "t", 20_000, security=login.librdkafka()) as workload,
        Session(old_user) as established,
    ):
        workload.await_progress()
        assert admits(new_user) == {False}
        join(listeners.trusted_by_brokers, listeners.client_ca.certificate, users.certificate)
        for folder in inner_folders:
            join(folder / "ca.crt", old_inner.certificate, inner.certificate)
        assert (admits(old_user), admits(new_user)) == ({True}, {True})

        # In between, each key is not its certificate's, and the last good pair serves.
        for name in ("tls.key", "tls.crt"):
            for source, folder in zip(new_leaves, [*inner_folders, listeners.tls], strict=True):
                shutil.copy(source / name, folder)
            assert admits(new_user) == {True}
            workload.await_progress()

        join(listeners.trusted_by_brokers, users.certificate)
        for folder in inner_folders:
            join(folder / "ca.crt", inner.certificate)
        strict = dataclasses.replace(new_user, ca=servers.certificate)
        assert (admits(old_user), admits(strict)) == ({False}, {True})
        assert shown(cluster.coordinator_address, new_leaves[1]) == leaf_in(new_leaves[0])
        for address in cluster.peer_addresses:
            assert shown(address, new_leaves[1]) == leaf_in(new_leaves[1])
        workload.await_progress()
        assert established.brokers()
        assert workload.passing_errors() == []

        # Open connections keep their old keys. A broker that knows only the new CA makes all
        # the others dial and accept anew.
        cluster.brokers[2].terminate()
        workload.await_progress()
        cluster.brokers[2].start()
        eventually(
            "it to lead again", lambda: 2 in {p.leader for p in cluster.admin.await_in_sync("t")}
        )
        workload.await_progress()
        assert workload.finish() == 20_000
    cluster.verify_replicas("t")
