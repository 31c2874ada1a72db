"""The two secured clusters, set up alike: one broker, with a SCRAM listener and a plain one."""

import contextlib
from pathlib import Path

from differential.rig import scram
from differential.rig.cluster import Cluster
from differential.rig.secured import SUPER_USER, SecuredCluster
from harness import ports, programs
from harness.kafka import KafkaCluster
from harness.millrace import ProcessCluster, command_line

_BOTH = {"group.initial.rebalance.delay.ms": 0, "connections.max.reauth.ms": 3_600_000}

_KAFKA_PACE = {
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "controller.quorum.append.linger.ms": 0,
    "group.coordinator.append.linger.ms": 0,
    "connection.failed.authentication.delay.ms": 0,
}
_MODULES = "org.apache.kafka.common.security"


class Kafka(KafkaCluster):
    """It talks to itself as the super user, by PLAIN, so that anonymous callers have no rights."""

    def __init__(self, folder: Path):
        sasl, plain, self._internal, controller = (ports.address() for _ in range(4))
        listeners = {"SASL": sasl, "PLAIN": plain, "SELF": self._internal, "CONTROLLER": controller}
        urls = [f"{name}://{address}" for name, address in listeners.items()]
        settings = {
            "listeners": ",".join(urls),
            "advertised.listeners": ",".join(urls),
            "listener.security.protocol.map": ",".join(
                f"{name}:{'PLAINTEXT' if name == 'PLAIN' else 'SASL_PLAINTEXT'}"
                for name in listeners
            ),
            "controller.quorum.voters": f"0@{controller}",
            "inter.broker.listener.name": "SELF",
            "sasl.enabled.mechanisms": "PLAIN",
            "sasl.mechanism.inter.broker.protocol": "PLAIN",
            "sasl.mechanism.controller.protocol": "PLAIN",
            "listener.name.sasl.sasl.enabled.mechanisms": ",".join(scram.CODES),
            "sasl.server.max.receive.size": 16_000,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:{SUPER_USER}",
        }
        for name in ("self", "controller"):
            settings[f"listener.name.{name}.plain.sasl.jaas.config"] = (
                f'{_MODULES}.plain.PlainLoginModule required username="{SUPER_USER}" '
                f'password="{scram.PASSWORD}" user_{SUPER_USER}="{scram.PASSWORD}";'
            )
        for mechanism in scram.CODES:
            settings[f"listener.name.sasl.{mechanism.lower()}.sasl.jaas.config"] = (
                f"{_MODULES}.scram.ScramLoginModule required;"
            )
        super().__init__(folder, 1, _BOTH | _KAFKA_PACE | settings)
        self.addresses = [sasl, plain]

    def start(self) -> None:
        super().start()
        with contextlib.closing(Cluster([self._internal], "", "", 0)) as c:
            c.ask("SaslHandshake", Mechanism="PLAIN")
            c.ask("SaslAuthenticate", AuthBytes=f"\0{SUPER_USER}\0{scram.PASSWORD}".encode())
            c.ask("AlterUserScramCredentials", Upsertions=[scram.upsertion(SUPER_USER)])
        _await_super_user(self.addresses)


class Millrace(ProcessCluster):
    def __init__(self, folder: Path):
        super().__init__(folder, 1, _BOTH)
        self._sasl = ports.address()
        self.coordinator.command.append(f"--super-user={SUPER_USER}")
        self.brokers[0].command.append(f"--listener=name=sasl,listen={self._sasl},auth=scram")

    def start(self) -> None:
        super().start()
        command = command_line("cluster", {})
        command += ["set-password", SUPER_USER, f"--coordinator={self.coordinator_address}"]
        programs.output(command, scram.PASSWORD)
        self.addresses = [self._sasl, *self.addresses]
        _await_super_user(self.addresses)


def _await_super_user(addresses: list[str]) -> None:
    with contextlib.closing(SecuredCluster(addresses, "", "", 0)) as c:
        c.wait("the super user", lambda: c.log_in(SUPER_USER))
