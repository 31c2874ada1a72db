"""Hosts on one bridge, each a network namespace, between which packets can be dropped."""

import json
import subprocess
from collections.abc import Iterable, Sequence

# The host of this process, and so of every client.
CLIENTS = "clients"


class Network:
    """It is for a process with namespaces of its own, which take all of this away when they end."""

    def __init__(self, servers: Sequence[str]):
        links = json.loads(_run("ip", "-json", "link"))
        in_use = [link["ifname"] for link in links if "UP" in link["flags"]]
        assert not in_use, f"this is no new network namespace: it has {in_use}"
        self.addresses = {host: f"10.0.0.{n}" for n, host in enumerate([CLIENTS, *servers], 1)}
        self._filtering: set[str] = set()
        _run("mount", "-t", "tmpfs", "run", "/run")
        self._ip(CLIENTS, "link add switch type bridge")
        self._connect(CLIENTS, "switch")
        for host in servers:
            self._ip(
                CLIENTS,
                f"netns add {host}",
                f"link add name {host} type veth peer name eth0 netns {host}",
                f"link set {host} master switch up",
            )
            self._connect(host, "eth0")

    def on(self, host: str) -> list[str]:
        """What to put before a command to run it there."""
        return [] if host == CLIENTS else ["nsenter", f"--net=/run/netns/{host}"]

    def cut(self, paths: Iterable[tuple[str, str]]) -> None:
        """Drops packets from each first host to its second, on arrival: no sender is told."""
        for sender, receiver in paths:
            rule = f"type filter hook input priority 0; ip saddr {self.addresses[sender]}"
            script = f"table ip cut {{ chain arriving {{ {rule} counter drop; }}; }}"
            _run(*self.on(receiver), "nft", script)
            self._filtering.add(receiver)

    def dropped_packets(self) -> int:
        """Since the network was last whole."""
        listings = [_run(*self.on(host), "nft", "list ruleset") for host in self._filtering]
        counters = [rest for text in listings for rest in text.split("counter packets ")[1:]]
        return sum(int(counter.split()[0]) for counter in counters)

    def mend(self) -> None:
        while self._filtering:
            _run(*self.on(self._filtering.pop()), "nft", "delete table ip cut")

    def _connect(self, host: str, link: str) -> None:
        address = f"address add {self.addresses[host]}/24 dev {link}"
        self._ip(host, address, f"link set {link} up", "link set lo up")

    def _ip(self, host: str, *commands: str) -> None:
        _run(*self.on(host), "ip", "-batch", "-", stdin="\n".join(commands))


def _run(*command: str, stdin: str = "") -> str:
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, text=True, check=True, timeout=60
    ).stdout
