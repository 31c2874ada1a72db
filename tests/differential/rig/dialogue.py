"""A SASL exchange, step by step."""

from differential.rig.codec import Struct
from differential.rig.compare import Step
from differential.rig.connection import CLOSED
from differential.rig.scram import SHA_256

HANDSHAKE, AUTHENTICATE = "SaslHandshake", "SaslAuthenticate"


class Dialogue:
    """One connection. After version 0 of the handshake, tokens go with no request around them."""

    def __init__(self, c, label, connection=None):
        self.c, self.label = c, label
        self.connection = connection or c.connect_unauthenticated()
        self._last: Step | None = None

    def step(self, label, api, **rest):
        return self.c.step(f"{self.label}-{label}", api, self.connection, **rest)

    def shake(self, mechanism=SHA_256, label="handshake"):
        self.step(label, HANDSHAKE, Mechanism=mechanism)
        return self

    def send(self, label, token, exchange=None):
        """Returns the server's token, or None on an error. Only a labelled step is recorded."""
        if self.c.version(HANDSHAKE) == 0:
            api, answer = HANDSHAKE, self.connection.exchange(token)
        else:
            api = AUTHENTICATE
            answer = self.c.step(None, api, self.connection, AuthBytes=token)
        shown = Struct(answer)
        if exchange and answer is not CLOSED:
            shown["AuthBytes"] = exchange.shape(answer.AuthBytes)
        self._last = Step(api, self.c.version(api), shown)
        if label:
            self.c.record(f"{self.label}-{label}", self._last)
        return None if answer is CLOSED or answer.get("ErrorCode") else answer.AuthBytes

    def authenticate(self, exchange, **final):
        self.shake(exchange.mechanism)
        if challenge := self.send("first", exchange.first(), exchange):
            self.send("final", exchange.final(challenge, **final), exchange)
        self.probe()

    def attempt(self, exchange):
        """Records how it ends, but not at which token."""
        self.shake(exchange.mechanism)
        if challenge := self.send(None, exchange.first()):
            self.send(None, exchange.final(challenge), exchange)
        self.c.record(f"{self.label}-end", self._last)
        self.probe()

    def probe(self, label="then"):
        """Shows whether the connection is open, and by its operations whose it is."""
        self.step(label, "DescribeCluster", IncludeClusterAuthorizedOperations=True)
