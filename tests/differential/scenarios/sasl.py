"""SaslHandshake and SaslAuthenticate: SCRAM, the order of requests, and KIP-368."""

from differential.rig import scram
from differential.rig.acls import Op, on_cluster
from differential.rig.dialogue import AUTHENTICATE, HANDSHAKE, Dialogue
from differential.rig.scenario import scenario
from differential.rig.scram import SHA_256, SHA_512, Exchange
from differential.rig.versions import SOFTWARE, only_the_error


def _users(c):
    """Alice has both mechanisms, and the others only SHA-256."""
    made = [scram.upsertion(c.name("alice"), SHA_512, iterations=4097)]
    c.ask("AlterUserScramCredentials", Upsertions=made)
    odd = [on_cluster(Op.ALTER)]
    c.admit({"alice": [on_cluster(Op.DESCRIBE)], "bob": [], "a=b,c": odd})
    return c.name("alice"), c.name("bob")


@scenario(HANDSHAKE, only=[0], secured=True)
@scenario(AUTHENTICATE, secured=True)
def scram_exchange(c, version):
    alice, bob = _users(c)
    exchanges = {
        "sha-256": Exchange(alice),
        "sha-512": Exchange(alice, SHA_512),
        "escaped-name": Exchange(c.name("a=b,c")),
        "wrong-password": Exchange(alice, password="wrong"),
        "wrong-password-512": Exchange(alice, SHA_512, password="wrong"),
        "as-itself": Exchange(alice, header=f"n,a={alice},"),
        "extension": Exchange(alice, extensions=",unknown=1"),
    }
    for label, exchange in exchanges.items():
        Dialogue(c, label).authenticate(exchange)
    attempts = {
        "unknown-user": Exchange(c.name("missing")),
        "other-mechanism": Exchange(bob, SHA_512),
        "as-another": Exchange(bob, header=f"n,a={alice},"),
        "channel-binding": Exchange(alice, header="p=tls-unique,,"),
        "delegation-token": Exchange(alice, extensions=",tokenauth=true"),
    }
    for label, exchange in attempts.items():
        Dialogue(c, label).attempt(exchange)
    for label, nonce in {"own-nonce": "{client}", "longer-nonce": "{server}x"}.items():
        Dialogue(c, label).authenticate(Exchange(alice), nonce=nonce)

    def challenge_of(label, exchange):
        dialogue = Dialogue(c, label).shake()
        return dialogue, dialogue.send("first", exchange.first(), exchange)

    challenge_of("decoy", Exchange(c.name("missing")))
    exchange = Exchange(alice)
    recorded = exchange.final(challenge_of("overheard", exchange)[1])
    finals = {"replayed": recorded, "empty-final": b"", "first-twice": exchange.first()}
    for label, token in finals.items():
        dialogue, _ = challenge_of(label, exchange)
        dialogue.send("final", token)
        dialogue.probe()
    firsts = {
        "empty": b"",
        "no-text": b"\xff\xfe",
        "plain": f"\0{alice}\0{scram.PASSWORD}".encode(),
        "no-nonce": f"n,,n={alice}".encode(),
        "no-name": b"n,,n=,r=abc",
        "bad-escape": b"n,,n=a=b,r=abc",
        "final-first": recorded,
        "too-long": f"n,,n={alice},r={'x' * 16_000}".encode(),
    }
    for label, token in firsts.items():
        dialogue = Dialogue(c, label).shake()
        dialogue.send("first", token)
        dialogue.probe()


@scenario(HANDSHAKE, secured=True)
def mechanisms(c, version):
    for mechanism in ("PLAIN", "GSSAPI", "OAUTHBEARER", "SCRAM-SHA-1", "scram-sha-256", ""):
        dialogue = Dialogue(c, f"named-{mechanism}").shake(mechanism)
        dialogue.shake(label="another")


@scenario(HANDSHAKE, only=[1], secured=True)
def before_authentication(c, version):
    alice, _ = _users(c)

    def versions(dialogue, label="versions", **rest):
        dialogue.step(label, "ApiVersions", view=only_the_error, **SOFTWARE | rest)
        return dialogue

    versions(Dialogue(c, "as-clients-do")).authenticate(Exchange(alice))
    too_new = versions(Dialogue(c, "too-new"), version=c.version("ApiVersions") + 1)
    versions(too_new, "again", version=0).authenticate(Exchange(alice))
    versions(versions(Dialogue(c, "versions-twice")), "again")
    Dialogue(c, "at-once").probe()
    versions(Dialogue(c, "after-versions")).probe()
    Dialogue(c, "no-handshake").send("first", Exchange(alice).first())
    twice = Dialogue(c, "handshake-twice").shake().shake(label="again")
    twice.probe()
    early = Dialogue(c, "after-handshake").shake()
    early.probe()
    early.probe("again")
    halfway = Dialogue(c, "halfway").shake()
    halfway.send(None, Exchange(alice).first())
    halfway.probe()
    halfway.probe("again")
    Dialogue(c, "unserved").step("handshake", HANDSHAKE, version=2, Mechanism=SHA_256)


@scenario(AUTHENTICATE, since=1, secured=True)
def reauthentication(c, version):
    alice, bob = _users(c)
    exchanges = {
        "same": Exchange(alice),
        "wrong-password": Exchange(alice, password="wrong"),
        "other-user": Exchange(bob),
    }
    for label, exchange in exchanges.items():
        Dialogue(c, label, c.log_in(alice)).authenticate(exchange)
    Dialogue(c, "other-mechanism", c.log_in(alice)).attempt(Exchange(alice, SHA_512))
    Dialogue(c, "unknown-mechanism", c.log_in(alice)).shake("PLAIN").probe()
    Dialogue(c, "abandoned", c.log_in(alice)).shake().probe()


@scenario(HANDSHAKE)
@scenario(AUTHENTICATE)
def listener_without_sasl(c, version):
    dialogue = Dialogue(c, "plain", c.connect(0)).shake()
    dialogue.step("token", AUTHENTICATE, AuthBytes=Exchange("alice").first())
    dialogue.probe()
