"""Clusters with a listener of each kind, none of them open, and the super user `admin`."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

from harness import ports
from harness.access import Access
from harness.admin import Admin
from harness.certificates import Authority, join
from harness.kafka import KafkaCluster
from harness.login import PLAIN, SHA_256, SHA_512, Login, java_stores
from harness.millrace import ProcessCluster, command_line

TLS, SCRAM, SCRAM_TLS, MUTUAL_TLS = "tls", "scram", "scram-tls", "mutual-tls"


def password_of(user: str) -> str:
    return f"secret-of-{user}"


class Listeners:
    """Their addresses and files, and the logins that lead to them."""

    def __init__(self, folder: Path, size: int):
        self.server_ca = Authority(folder / "server-ca")
        self.client_ca = Authority(folder / "client-ca")
        self.tls = self.server_ca.issue_listener()
        # Copies, which a rotation may rewrite.
        self.trusted_by_clients = join(folder / "servers.pem", self.server_ca.certificate)
        self.trusted_by_brokers = join(folder / "clients.pem", self.client_ca.certificate)
        self.addresses = {
            name: [ports.address() for _ in range(size)]
            for name in (TLS, SCRAM, SCRAM_TLS, MUTUAL_TLS)
        }
        self.admin = self.certified(self.client_ca.issue_user("admin"))

    def anonymous(self) -> Login:
        return Login(self.addresses[TLS], self.trusted_by_clients)

    def certified(self, certificate: Path | None) -> Login:
        return Login(self.addresses[MUTUAL_TLS], self.trusted_by_clients, certificate)

    def sasl(self, user: str, mechanism: str = SHA_512, tls: bool = True) -> Login:
        addresses = self.addresses[SCRAM_TLS if tls else SCRAM]
        ca = self.trusted_by_clients if tls else None
        return Login(addresses, ca, None, mechanism, user, password_of(user))


class SecuredCluster(ProcessCluster):
    """`advertised` gives some listeners other addresses to advertise, one for each broker."""

    def __init__(
        self,
        folder: Path,
        size: int = 3,
        settings: Mapping[str, object] | None = None,
        advertised: Mapping[str, list[str]] | None = None,
    ):
        super().__init__(folder, size, settings)
        self.listeners = listeners = Listeners(folder, size)
        self.reach_by(listeners.admin)
        self.access = Access(listeners.admin)
        self.coordinator.command.append("--super-user=admin")
        tls = f"tls={listeners.tls}"
        kinds = {
            TLS: tls,
            SCRAM: "auth=scram",
            SCRAM_TLS: f"{tls},auth=scram",
            MUTUAL_TLS: f"{tls},auth=mutual-tls,client-ca={listeners.trusted_by_brokers}",
        }
        for n in range(size):
            specs = []
            for name, kind in kinds.items():
                other = f",advertise={advertised[name][n]}" if name in (advertised or {}) else ""
                specs.append(f"name={name},listen={listeners.addresses[name][n]},{kind}{other}")
            self.replace_listeners(n, specs)

    def set_password(self, user: str, password: str, encoding: str = "utf-8") -> None:
        command = [*command_line("cluster", {}), "set-password", user]
        command.append(f"--coordinator={self.coordinator_address}")
        line = f"{password}\n".encode(encoding)
        done = subprocess.run(command, input=line, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        assert password.encode() not in done.stdout + done.stderr


class SecuredKafka(KafkaCluster):
    """One broker. Kafka keeps PLAIN's users apart, in its settings: here that is `plain_user`."""

    def __init__(
        self,
        folder: Path,
        plain_user: str,
        settings: Mapping[str, object] | None = None,
        advertised: Mapping[str, list[str]] | None = None,
    ):
        self.listeners = listeners = Listeners(folder, 1)
        inner, controller = ports.address(), ports.address()
        protocols = {TLS: "SSL", SCRAM: "SASL_PLAINTEXT", SCRAM_TLS: "SASL_SSL", MUTUAL_TLS: "SSL"}
        protocols |= {"inner": "SSL", "controller": "SSL"}
        bound = listeners.addresses | {"inner": [inner], "controller": [controller]}
        # Kafka's own connections show the listener's certificate, and must trust it.
        trusted = join(
            folder / "kafka.pem", listeners.trusted_by_brokers, listeners.trusted_by_clients
        )

        def listed(addresses: Mapping[str, list[str]]) -> str:
            return ",".join(f"{name.upper()}://{it[0]}" for name, it in addresses.items())

        modules = "org.apache.kafka.common.security"
        secured = {
            "listeners": listed(bound),
            "advertised.listeners": listed(bound | dict(advertised or {})),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())).upper(),
            "controller.quorum.voters": f"0@{controller}",
            "inter.broker.listener.name": "INNER",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:admin;User:listener",
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            **java_stores(trusted, listeners.tls),
            **{
                f"listener.name.{name}.ssl.client.auth": "required"
                for name in (MUTUAL_TLS, "inner", "controller")
            },
            "sasl.enabled.mechanisms": f"{SHA_256},{SHA_512}",
            f"listener.name.{SCRAM_TLS}.sasl.enabled.mechanisms": f"{SHA_256},{SHA_512},{PLAIN}",
            f"listener.name.{SCRAM_TLS}.plain.sasl.jaas.config": (
                f"{modules}.plain.PlainLoginModule required "
                f'user_{plain_user}="{password_of(plain_user)}";'
            ),
            **{
                f"listener.name.{name}.scram-sha-{bits}.sasl.jaas.config": (
                    f"{modules}.scram.ScramLoginModule required;"
                )
                for name in (SCRAM, SCRAM_TLS)
                for bits in (256, 512)
            },
        }
        super().__init__(folder, 1, secured | dict(settings or {}))
        self.admin = Admin(listeners.admin.bootstrap, listeners.admin.librdkafka())
        self.access = Access(listeners.admin)
