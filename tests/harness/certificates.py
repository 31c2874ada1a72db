"""Folders for `--tls-dir`, made with `openssl` as an owner would."""

import shutil
import subprocess
from pathlib import Path


class Authority:
    def __init__(self, folder: Path):
        self._folder = folder
        folder.mkdir()
        _certificate(
            folder / "ca",
            *("-subj", f"/CN={folder.name}"),
            *("-addext", "basicConstraints=critical,CA:TRUE"),
            *("-addext", "keyUsage=critical,keyCertSign"),
        )

    def issue(self, role: str) -> Path:
        """A folder with `ca.crt`, and a `tls.crt` and `tls.key` that name the role."""
        folder = self._folder / role
        folder.mkdir()
        shutil.copy(self._folder / "ca.crt", folder)
        _certificate(
            folder / "tls",
            *("-subj", f"/CN={role}"),
            *("-CA", self._folder / "ca.crt", "-CAkey", self._folder / "ca.key"),
            *("-addext", "extendedKeyUsage=serverAuth,clientAuth"),
            *("-addext", f"subjectAltName=DNS:{role}.millrace"),
        )
        return folder


def _certificate(stem: Path, *arguments: str | Path) -> None:
    command = [
        *("openssl", "req", "-x509", "-config", "/dev/null", "-days", "1", "-nodes"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-keyout", f"{stem}.key", "-out", f"{stem}.crt", *arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
