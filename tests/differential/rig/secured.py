"""A cluster that authenticates and authorizes, as one run of one scenario sees it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from differential.rig import acls, scram
from differential.rig.cluster import Cluster
from differential.rig.codec import Struct
from differential.rig.connection import Connection

SUPER_USER = "root"


class SecuredCluster(Cluster):
    """One broker, whose addresses are those of its SCRAM listener and of its plain one.

    Requests are the super user's, except for the labelled ones within `acting_as`.
    """

    brokers = range(1)

    def __init__(self, addresses: list[str], scenario: str, api: str, version: int):
        super().__init__(addresses, scenario, api, version)
        self._caller: Connection | None = None
        self._markers = itertools.count()

    def connect(self, broker: int) -> Connection:
        return self.log_in(SUPER_USER)

    def connect_unauthenticated(self, source: str | None = None) -> Connection:
        return self._open(self._addresses[0], source)

    def connect_anonymously(self, source: str | None = None) -> Connection:
        return self._open(self._addresses[1], source)

    def log_in(self, user: str, source: str | None = None) -> Connection:
        connection, exchange = self.connect_unauthenticated(source), scram.Exchange(user)

        def send(api: str, **fields) -> Struct:
            answer = self.ask(api, connection, **fields)
            assert answer.get("ErrorCode") == 0, f"{user} could not log in: {answer}"
            return answer

        send("SaslHandshake", Mechanism=exchange.mechanism)
        challenge = send("SaslAuthenticate", AuthBytes=exchange.first()).AuthBytes
        send("SaslAuthenticate", AuthBytes=exchange.final(challenge))
        return connection

    def admit(self, users: Mapping[str, Sequence[acls.Grant]]) -> None:
        """Makes these users, under the run's prefix, each with its grants."""
        made = [scram.upsertion(self.name(user)) for user in users]
        answer = self.ask("AlterUserScramCredentials", Upsertions=made)
        assert {result.ErrorCode for result in answer.Results} == {0}, answer
        if granted := [grant.creation(self, user) for user in users for grant in users[user]]:
            acls.create(self, granted)
        else:
            self.settle()

    def settle(self) -> None:
        """Waits until all changes to users, ACLs and quotas are in force."""
        marker = acls.on_group(acls.Op.READ, f"{{}}marker{next(self._markers)}")
        acls.create(self, [marker.creation(self, "marker")])

    @contextlib.contextmanager
    def acting_as(
        self, caller: str, connection: Connection | None = None, version: int | None = None
    ) -> Iterator[list[Struct]]:
        """Labels get the caller's name. It is one of `admit`'s users, unless it has a connection.

        `version` replaces the one under test. The list holds the recorded responses afterwards.
        """
        outer, known, answers = (self._scenario, self._version), len(self._steps), []
        self._caller = connection or self.log_in(self.name(caller))
        self._scenario += f"/{caller}"
        self._version = self._version if version is None else version
        try:
            yield answers
            answers += [step.answer for step in list(self._steps.values())[known:]]
        finally:
            self._caller, (self._scenario, self._version) = None, outer

    def start(
        self, label: str | None, api: str, to: int | Connection = 0, **rest
    ) -> Callable[[], Struct]:
        return super().start(label, api, self._caller if label and self._caller else to, **rest)

    def close(self) -> None:
        try:
            self.ask("DeleteAcls", Filters=[acls.matching()])
        finally:
            super().close()
