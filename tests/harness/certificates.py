"""Certificates for `--tls-dir`, listeners and clients, made with `openssl` as an owner would."""

import shutil
from pathlib import Path

from harness import ports, programs


class Authority:
    """Each leaf is a directory of `ca.crt`, `tls.crt`, `tls.key`, and the last two in `tls.pem`."""

    def __init__(self, folder: Path):
        self._folder = folder
        self.certificate = folder / "ca.crt"
        folder.mkdir()
        _certificate(
            folder / "ca",
            *("-subj", f"/CN={folder.name}"),
            *("-addext", "basicConstraints=critical,CA:TRUE"),
            *("-addext", "keyUsage=critical,keyCertSign"),
        )

    def issue(self, role: str) -> Path:
        return self._leaf(role, "serverAuth,clientAuth", f"DNS:{role}.millrace")

    def issue_listener(self, name: str = "listener") -> Path:
        return self._leaf(name, "serverAuth,clientAuth", f"IP:{ports.HOST}")

    def issue_user(self, name: str) -> Path:
        return self._leaf(name, "clientAuth")

    def _leaf(self, name: str, usage: str, alternative_name: str | None = None) -> Path:
        folder = self._folder / name
        folder.mkdir()
        shutil.copy(self.certificate, folder)
        _certificate(
            folder / "tls",
            *("-subj", f"/CN={name}"),
            *("-CA", self.certificate, "-CAkey", self._folder / "ca.key"),
            *("-addext", f"extendedKeyUsage={usage}"),
            *(("-addext", f"subjectAltName={alternative_name}") if alternative_name else ()),
        )
        join(folder / "tls.pem", folder / "tls.key", folder / "tls.crt")
        return folder


def join(target: Path, *sources: Path) -> Path:
    target.write_bytes(b"".join(source.read_bytes() for source in sources))
    return target


def _certificate(stem: Path, *arguments: str | Path) -> None:
    command = [
        *("openssl", "req", "-x509", "-config", "/dev/null", "-days", "2", "-nodes"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", f"{stem}.key", "-out", f"{stem}.crt", *arguments),
    ]
    programs.output(command)
