"""The client's side of SCRAM (RFC 5802), and the credentials that the admin API takes (KIP-554)."""

import functools
import hashlib
import hmac
import secrets
from base64 import b64decode, b64encode

SHA_256, SHA_512 = "SCRAM-SHA-256", "SCRAM-SHA-512"
CODES = {SHA_256: 1, SHA_512: 2}
PASSWORD = "differential"
_HASHES = {SHA_256: "sha256", SHA_512: "sha512"}
_SALT = b"sixteen bytes .."


@functools.cache
def _salted(mechanism: str, password: str, salt: bytes, iterations: int) -> bytes:
    return hashlib.pbkdf2_hmac(_HASHES[mechanism], password.encode(), salt, iterations)


def upsertion(
    name: str, mechanism: str = SHA_256, password: str = PASSWORD, iterations: int = 4096
) -> dict:
    return deletion(name, mechanism) | {
        "Iterations": iterations,
        "Salt": _SALT,
        "SaltedPassword": _salted(mechanism, password, _SALT, iterations),
    }


def deletion(name: str, mechanism: str = SHA_256) -> dict:
    return {"Name": name, "Mechanism": CODES[mechanism]}


class Exchange:
    """One attempt. `header` and `extensions` go before and after the name and the nonce."""

    def __init__(
        self,
        user: str,
        mechanism: str = SHA_256,
        password: str = PASSWORD,
        header: str = "n,,",
        extensions: str = "",
    ):
        self.mechanism, self._password, self._header = mechanism, password, header
        self._nonce = secrets.token_hex(12)
        name = user.replace("=", "=3D").replace(",", "=2C")
        self._bare = f"n={name},r={self._nonce}{extensions}"
        self._signature: bytes | None = None

    def first(self) -> bytes:
        return (self._header + self._bare).encode()

    def final(self, challenge: bytes, nonce: str = "{server}") -> bytes:
        """In `nonce`, `{client}` is the client's own and `{server}` the challenge's."""
        given = dict(part.split("=", 1) for part in challenge.decode().split(","))
        nonce = nonce.format(client=self._nonce, server=given["r"])
        unproven = f"c={b64encode(self._header.encode()).decode()},r={nonce}"
        signed = f"{self._bare},{challenge.decode()},{unproven}".encode()
        salted = _salted(self.mechanism, self._password, b64decode(given["s"]), int(given["i"]))
        digest = _HASHES[self.mechanism]
        key = hmac.digest(salted, b"Client Key", digest)
        mask = hmac.digest(hashlib.new(digest, key).digest(), signed, digest)
        self._signature = hmac.digest(hmac.digest(salted, b"Server Key", digest), signed, digest)
        proof = bytes(a ^ b for a, b in zip(key, mask, strict=True))
        return f"{unproven},p=".encode() + b64encode(proof)

    def shape(self, token: bytes) -> bytes:
        """A server's token without what is random in it, if that part is right."""
        if self._signature and token == b"v=" + b64encode(self._signature):
            return b"v=<the right signature>"
        nonce, _, rest = token.partition(b",")
        own = f"r={self._nonce}".encode()
        return b"r=<a longer nonce>," + rest if nonce.startswith(own) and nonce != own else token
