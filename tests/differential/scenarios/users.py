"""DescribeUserScramCredentials and AlterUserScramCredentials (KIP-554)."""

from differential.rig.dialogue import Dialogue
from differential.rig.scenario import scenario
from differential.rig.scram import SHA_256, SHA_512, Exchange, deletion, upsertion

DESCRIBE, ALTER = "DescribeUserScramCredentials", "AlterUserScramCredentials"


def _alter(c, label, *changes):
    made = [change for change in changes if "Salt" in change]
    c.step(label, ALTER, Upsertions=made, Deletions=[it for it in changes if it not in made])


def _describe(c, label, names, **rest):
    def only_ours(answer):
        """Users outlive their runs."""
        if not names:
            answer["Results"] = [it for it in answer.Results if it.User.startswith(c.prefix)]

    users = names and [{"Name": name} for name in names]
    return c.step(label, DESCRIBE, Users=users, view=only_ours, **rest)


@scenario(DESCRIBE, secured=True)
def describe_users(c, version):
    a, b, missing = map(c.name, ("a", "b", "missing"))
    _alter(c, None, upsertion(a), upsertion(b, SHA_512, iterations=8192))
    _alter(c, None, upsertion(a, SHA_512, iterations=5000))
    c.settle()
    asked = {
        "null": None,
        "empty": [],
        "one": [a],
        "several": [b, missing, a],
        "twice": [a, b, a],
        "missing-twice": [missing] * 2,
        "odd-names": ["", "*", f"User:{a}"],
    }
    for label, names in asked.items():
        _describe(c, label, names)


@scenario(ALTER, secured=True)
def alter_users(c, version):
    a, b, d = map(c.name, "abd")
    _alter(c, "none")
    _alter(c, "made", upsertion(a), upsertion(b))
    _alter(c, "second-mechanism", upsertion(a, SHA_512))
    for count in (-1, 0, 4095, 4096, 16384, 16385):
        _alter(c, f"iterations-{count}", upsertion(c.name(f"i{count}")) | {"Iterations": count})
    for code in (-1, 0, 3):
        _alter(c, f"set-mechanism-{code}", upsertion(a) | {"Mechanism": code})
        _alter(c, f"delete-mechanism-{code}", deletion(a) | {"Mechanism": code})
    _alter(c, "set-no-name", upsertion(""))
    _alter(c, "delete-no-name", deletion(""))
    _alter(c, "odd-names", *(upsertion(c.name(name)) for name in ("a b", "a=b,c", "naïve", "*")))
    _alter(c, "no-salted-password", upsertion(d) | {"SaltedPassword": b""})
    _alter(c, "set-twice", upsertion(d), upsertion(d))
    _alter(c, "both-mechanisms", upsertion(d), upsertion(d, SHA_512))
    _alter(c, "delete-twice", deletion(a), deletion(a))
    _alter(c, "delete-both", deletion(a), deletion(a, SHA_512))
    _alter(c, "delete-and-set", deletion(b), upsertion(b, SHA_512))
    _alter(c, "delete-missing", deletion(d), deletion(b, SHA_512))
    _alter(c, "good-among-bad", upsertion(d) | {"Iterations": 1}, upsertion(c.name("e")))
    c.settle()
    _describe(c, "stored", None)
    _alter(c, "deleted", deletion(a, SHA_512), deletion(b))
    c.settle()
    _describe(c, "left", [a, b])
    _alter(c, "unusable-salt", upsertion(c.name("f")) | {"Salt": b""})
    _alter(c, "unusable-length", upsertion(c.name("g")) | {"SaltedPassword": b"short"})


@scenario(ALTER, secured=True)
def changed_credentials(c, version):
    a = c.name("a")
    c.admit({"a": []})
    old = Dialogue(c, "open", c.log_in(a))
    _alter(c, "new-password", upsertion(a, password="new"))
    _alter(c, "second-mechanism", upsertion(a, SHA_512))
    c.settle()
    old.probe("after-a-new-password")
    Dialogue(c, "old-password").authenticate(Exchange(a))
    Dialogue(c, "new-password").authenticate(Exchange(a, password="new"))
    _alter(c, "one-deleted", deletion(a, SHA_512))
    c.settle()
    old.probe("after-one-deletion")
    Dialogue(c, "deleted-mechanism").attempt(Exchange(a, SHA_512))
    _alter(c, "removed", deletion(a, SHA_256))
    c.settle()
    old.probe("after-removal")
    Dialogue(c, "removed").attempt(Exchange(a, password="new"))


@scenario(ALTER)
def users_without_sasl(c, version):
    """Users can be made before any listener asks for them, and every broker knows them."""
    a = c.name("a")
    _alter(c, "made", upsertion(a))
    c.wait_everywhere("the user", lambda b: not _describe(c, None, [a], to=b).Results[0].ErrorCode)
    _describe(c, "described", [a], to=2)
    _alter(c, "deleted", deletion(a))
