"""One test's topics, groups and drivers on a secured cluster, where `alice` is at home."""

import contextlib
import secrets
from pathlib import Path

from harness.history import Record, numbered
from harness.login import Login
from harness.secured import password_of
from interop.clients import FRANZ_GO, Client
from interop.driver import Driver
from interop.group import Group

USER = "alice"


def admit(cluster) -> None:
    """The user, and anonymous clients, each get the names that start with their own."""
    cluster.access.add_user(USER, password_of(USER))
    for name in (USER, "ANONYMOUS"):
        cluster.access.allow(name, name)


def records(count: int) -> tuple[list[Record], list[dict]]:
    """As they will be read from partition 0, and as a driver takes them."""
    stored = [Record(n, *numbered(n)) for n in range(count)]
    return stored, [
        {"partition": 0, "key": it.key.decode(), "value": it.value.decode()} for it in stored
    ]


class SecuredStage(contextlib.ExitStack):
    def __init__(self, cluster, folder: Path):
        super().__init__()
        self.cluster, self.folder, self.listeners = cluster, folder, cluster.listeners
        self.bootstrap = self.listeners.admin.bootstrap
        self._observer = self.driver(FRANZ_GO, self.listeners.admin)
        # A failure shows the logs that are in the test's directory.
        for log in (it.log for it in cluster.processes if it.log.parent != folder):
            (folder / log.name).symlink_to(log)

    def topic(self, owner: str) -> str:
        """Of one partition."""
        name = f"{owner}-{secrets.token_hex(4)}"
        self.cluster.admin.create_topic(name, 1, len(self.cluster.brokers))
        self.cluster.admin.await_in_sync(name)
        return name

    def driver(self, client: Client, login: Login | None = None) -> Driver:
        driver = Driver(client, self.bootstrap, self.folder / f"{client}.log", login)
        return self.enter_context(contextlib.closing(driver))

    def consume(self, client: Client, login: Login, topic: str) -> Group:
        """In a group that is named as the topic."""
        group = Group(topic, self.bootstrap, self.folder, self._observer)
        self.enter_context(contextlib.closing(group))
        group.join(client, topics=[topic], login=client.settings(login), label=str(client))
        return group
