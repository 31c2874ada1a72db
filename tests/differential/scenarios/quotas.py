"""DescribeClientQuotas and AlterClientQuotas (KIP-546), and which quota holds."""

import contextlib

from differential.rig import log, topics
from differential.rig.acls import Op, on_topic
from differential.rig.connection import CLIENT_ID
from differential.rig.quotas import (
    CLIENT,
    DEFAULT,
    EXACT,
    FETCH,
    PRODUCE,
    SPECIFIED,
    USER,
    alter,
    change,
    describe,
)
from differential.rig.records import Record, batch
from differential.rig.scenario import scenario

PLENTY = 1e9


def _by_precedence(user: str, client: str) -> list[dict]:
    return [
        {USER: user, CLIENT: client},
        {USER: user, CLIENT: None},
        {USER: user},
        {USER: None, CLIENT: client},
        {USER: None, CLIENT: None},
        {USER: None},
        {CLIENT: client},
        {CLIENT: None},
    ]


def _throttled(answer):
    slowed = answer.ThrottleTimeMs > 0
    answer.clear()
    answer["Throttled"] = slowed


@contextlib.contextmanager
def _removing_all(c):
    """Default quotas would reach into other runs."""
    try:
        yield
    finally:
        c.settle()
        entries = describe(c, None).Entries
        entities = ({part.EntityType: part.EntityName for part in it.Entity} for it in entries)
        alter(c, None, *(change(entity, {PRODUCE: None, FETCH: None}) for entity in entities))


@scenario("DescribeClientQuotas", secured=True)
def describe_quotas(c, version):
    user, client = c.name("u"), c.name("c")
    entities = [*_by_precedence(user, client), {USER: c.name("other")}]
    matches = {
        "exact": lambda name: (EXACT, name),
        "default": lambda name: (DEFAULT, None),
        "any": lambda name: (SPECIFIED, None),
    }
    users = {f"{label}-user": [(USER, *match(user))] for label, match in matches.items()}
    clients = {f"{label}-client": [(CLIENT, *match(client))] for label, match in matches.items()}
    both = {f"{a}-{b}": users[a] + clients[b] for a in users for b in clients}
    odd = {
        "missing": [(USER, EXACT, c.name("missing"))],
        "empty-name": [(USER, EXACT, "")],
        "default-by-name": [(USER, EXACT, "<default>")],
        "exact-null": [(USER, EXACT, None)],
        "default-with-a-name": [(USER, DEFAULT, user)],
        "any-with-a-name": [(USER, SPECIFIED, user)],
        "unknown-match": [(USER, 3, None)],
        "type-twice": users["exact-user"] + users["any-user"],
        "empty-type": [("", SPECIFIED, None)],
        "unknown-type": [("group", SPECIFIED, None)],
        "ip": [("ip", SPECIFIED, None)],
        "ip-and-user": [("ip", SPECIFIED, None), *users["any-user"]],
    }
    with _removing_all(c):
        alter(c, None, *(change(it, {PRODUCE: PLENTY + n}) for n, it in enumerate(entities)))
        alter(c, None, change({USER: user}, {FETCH: 5}))
        c.settle()
        for label, components in ({"all": []} | users | clients | both).items():
            describe(c, label, *components)
            describe(c, f"strict-{label}", *components, Strict=True)
        for label, components in odd.items():
            describe(c, label, *components)


@scenario("AlterClientQuotas", secured=True)
def alter_quotas(c, version):
    def user(name):
        return {USER: c.name(name)}

    rate = {PRODUCE: PLENTY}
    with _removing_all(c):
        alter(c, "none")
        alter(c, "every-entity", *(change(e, rate) for e in _by_precedence(*map(c.name, "uc"))))
        alter(c, "both-rates", change(user("both"), {PRODUCE: 1, FETCH: 2}))
        alter(c, "one-replaced", change(user("both"), {FETCH: 3}))
        alter(c, "no-operations", change(user("idle"), {}))
        alter(c, "validating", change(user("validated"), rate), ValidateOnly=True)
        alter(c, "validating-bad", change(user("validated"), {PRODUCE: -1}), ValidateOnly=True)
        for value in (-1, 0, 0.5, 1.5, 2.0**53, 1e19, float("inf")):
            alter(c, f"rate-{value}", change(user(f"rate{value}"), {PRODUCE: value}))
        alter(c, "unknown-key", change(user("key"), {"no_such_rate": 1}))
        alter(c, "one-bad-key", change(user("key"), rate | {FETCH: -1}))
        alter(c, "good-among-bad", change(user("bad"), {FETCH: 0}), change(user("good"), rate))
        twice = change(user("twice"), rate)
        alter(c, "key-twice", twice | {"Ops": twice["Ops"] * 2})
        alter(c, "entity-twice", twice, twice, ValidateOnly=True)
        entities = {
            "no-entity": {},
            "empty-user": {USER: ""},
            "empty-client": {CLIENT: ""},
            "odd-name": user("a b/é=*"),
            "unknown-type": {"group": "g"},
            "ip-with-a-byte-rate": {"ip": "127.0.0.9"},
            "ip-and-user": {"ip": "127.0.0.9"} | user("u"),
        }
        for label, entity in entities.items():
            alter(c, label, change(entity, rate))
        unserved = {
            "requests": change(user("u"), {"request_percentage": 50}),
            "mutations": change(user("u"), {"controller_mutation_rate": 5}),
            "connections": change({"ip": "127.0.0.9"}, {"connection_creation_rate": 5}),
        }
        for label, entry in unserved.items():
            alter(c, f"unserved-{label}", entry, ValidateOnly=True)
        c.settle()
        describe(c, "stored")
        alter(
            c, "removed", change(user("both"), {PRODUCE: None}), change(user("u"), {PRODUCE: None})
        )
        alter(c, "removed-unset", change(user("never"), {FETCH: None}))
        c.settle()
        describe(c, "left")


@scenario("Produce", only=[-1], secured=True)
def quota_precedence(c, version):
    """Tight and loose quotas alternate, and are removed from the top: only the topmost counts."""
    t, records = topics.create(c), batch([Record(b"x" * 20_000)])
    c.admit({"alice": [on_topic(Op.WRITE)]})
    entities = _by_precedence(c.name("alice"), CLIENT_ID)
    rates = [1000, PLENTY] * 4
    with _removing_all(c):
        alter(c, None, *(change(e, {PRODUCE: r}) for e, r in zip(entities, rates, strict=True)))
        for n, entity in enumerate(entities):
            c.settle()
            # A new connection, since a throttled one is not heard for a while.
            with c.acting_as(f"level-{n}", c.log_in(c.name("alice"))):
                log.produce(c, "written", t, records, view=_throttled)
            alter(c, None, change(entity, {PRODUCE: None}))


@scenario("Fetch", only=[-1], secured=True)
def each_quota_holds_one_user_and_one_direction(c, version):
    t, records = topics.create(c), batch([Record(b"x" * 20_000)])
    log.append(c, t, records)
    rates = {"reader": {FETCH: 1000}, "writer": {PRODUCE: 1000}, "free": {}}
    c.admit({user: [on_topic(Op.ALL)] for user in rates})
    with _removing_all(c):
        alter(c, None, *(change({USER: c.name(user)}, rates[user]) for user in rates))
        c.settle()
        for user in rates:
            with c.acting_as(user):
                c.step("reads", "Fetch", Topics=[log.reading(t)], view=_throttled)
            with c.acting_as(user):
                log.produce(c, "writes", t, records, view=_throttled)


@scenario("AlterClientQuotas", only=[-1])
def quotas_without_sasl(c, version):
    client = {CLIENT: c.name("c")}
    only = (CLIENT, EXACT, client[CLIENT])
    alter(c, "set", change(client, {FETCH: 1024}))
    c.wait_everywhere("the quota", lambda broker: describe(c, None, only, to=broker).Entries)
    describe(c, "described", only, to=2)
    alter(c, "removed", change(client, {FETCH: None}))
