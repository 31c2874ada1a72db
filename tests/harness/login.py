"""How a client reaches a listener, and who it says it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SHA_256, SHA_512, PLAIN = "SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"


@dataclass(frozen=True)
class Login:
    addresses: Sequence[str]
    # With one, the client speaks TLS.
    ca: Path | None = None
    # A directory that `Authority` issued.
    certificate: Path | None = None
    mechanism: str | None = None
    user: str = ""
    password: str = ""

    @property
    def bootstrap(self) -> str:
        return ",".join(self.addresses)

    def librdkafka(self) -> dict[str, str]:
        settings = self._settings()
        if self.ca:
            settings["ssl.ca.location"] = str(self.ca)
        if self.certificate:
            settings["ssl.certificate.location"] = str(self.certificate / "tls.crt")
            settings["ssl.key.location"] = str(self.certificate / "tls.key")
        if self.mechanism:
            settings |= {"sasl.username": self.user, "sasl.password": self.password}
        return settings

    def java(self) -> dict[str, str]:
        settings = self._settings() | java_stores(self.ca, self.certificate)
        if self.mechanism:
            module = "plain.Plain" if self.mechanism == PLAIN else "scram.Scram"
            settings["sasl.jaas.config"] = (
                f"org.apache.kafka.common.security.{module}LoginModule required "
                f'username="{self.user}" password="{self.password}";'
            )
        return settings

    def _settings(self) -> dict[str, str]:
        protocol = ("SASL_" if self.mechanism else "") + ("SSL" if self.ca else "PLAINTEXT")
        settings = {"bootstrap.servers": self.bootstrap, "security.protocol": protocol}
        return settings | ({"sasl.mechanism": self.mechanism} if self.mechanism else {})


def java_stores(ca: Path | None, certificate: Path | None) -> dict[str, str]:
    """For Kafka's clients and brokers alike."""
    settings = {}
    for store, path in (("truststore", ca), ("keystore", certificate and certificate / "tls.pem")):
        if path:
            settings |= {f"ssl.{store}.type": "PEM", f"ssl.{store}.location": str(path)}
    return settings
