"""Users, ACLs and quotas, as an administrator's client sets them."""

import struct

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)

from harness import clients
from harness.login import Login
from harness.session import Api, Session, array, text

_MECHANISMS = (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512)
_ITERATIONS = 4096


class Access:
    def __init__(self, login: Login):
        self._login = login

    def add_user(self, name: str, password: str) -> None:
        for mechanism in _MECHANISMS:
            info = ScramCredentialInfo(mechanism, _ITERATIONS)
            self._alter_user(UserScramCredentialUpsertion(name, info, password.encode()))

    def remove_user(self, name: str) -> None:
        for mechanism in _MECHANISMS:
            self._alter_user(UserScramCredentialDeletion(name, mechanism))

    def users(self) -> set[str]:
        client = self._client()
        return set(client.describe_user_scram_credentials(request_timeout=30).result())

    def allow(self, user: str, prefix: str) -> None:
        """Everything, on the topics and groups whose names start so."""
        rule = (f"User:{user}", "*", AclOperation.ALL, AclPermissionType.ALLOW)
        bindings = [
            AclBinding(kind, prefix, ResourcePatternType.PREFIXED, *rule)
            for kind in (ResourceType.TOPIC, ResourceType.GROUP)
        ]
        client = self._client()
        for answer in client.create_acls(bindings, request_timeout=30).values():
            answer.result()

    def revoke(self, user: str) -> None:
        client = self._client()
        (answer,) = client.delete_acls([_acls_of(f"User:{user}")], request_timeout=30).values()
        assert answer.result(), f"{user} had no ACL"

    def acls(self) -> set[AclBinding]:
        client = self._client()
        return set(client.describe_acls(_acls_of(None), request_timeout=30).result())

    def set_quota(self, kind: str, name: str, bytes_per_s: int) -> None:
        """In both directions, for a `user` or a `client-id`. librdkafka has no call for it."""
        keys = ("producer_byte_rate", "consumer_byte_rate")
        changes = [text(key) + struct.pack(">d?", bytes_per_s, False) for key in keys]
        entry = array([text(kind) + text(name)]) + array(changes)
        with Session(self._login) as session:
            answer = session.call(Api.ALTER_CLIENT_QUOTAS, 0, array([entry]) + b"\0")
        _throttle_ms, _entries, code = answer.take("iih")
        assert code == 0, answer.text()

    def quotas(self) -> dict[tuple[str, str], dict[str, float]]:
        """Of entities with one part."""
        with Session(self._login) as session:
            answer = session.call(Api.DESCRIBE_CLIENT_QUOTAS, 0, array([]) + b"\0")
        (_throttle_ms, code), message = answer.take("ih"), answer.text()
        assert code == 0, message
        found = {}
        for _ in answer.items():
            (entity,) = [(answer.text(), answer.text()) for _ in answer.items()]
            found[entity] = {answer.text(): answer.take("d")[0] for _ in answer.items()}
        return found

    def _alter_user(self, change) -> None:
        """Kafka takes one change to a user at a time."""
        client = self._client()
        client.alter_user_scram_credentials([change], request_timeout=30)[change.user].result()

    def _client(self) -> AdminClient:
        return AdminClient(clients.settings(self._login.bootstrap, self._login.librdkafka()))


def _acls_of(principal: str | None) -> AclBindingFilter:
    resource = (ResourceType.ANY, None, ResourcePatternType.ANY)
    return AclBindingFilter(*resource, principal, None, AclOperation.ANY, AclPermissionType.ANY)
