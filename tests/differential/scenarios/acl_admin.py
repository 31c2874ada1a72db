"""DescribeAcls, CreateAcls and DeleteAcls."""

from differential.rig import acls
from differential.rig.acls import (
    ALLOW,
    ANY,
    DENY,
    LITERAL,
    MATCH,
    PREFIXED,
    UNKNOWN,
    Kind,
    Op,
    matching,
    on_cluster,
    on_group,
    on_topic,
    on_transaction,
)
from differential.rig.scenario import scenario

READ = on_topic(Op.READ, "{}ab")
STOCK = [
    READ,
    READ.denied(),
    READ.but(operation=Op.ALL),
    READ.but(host="127.0.0.2"),
    READ.but(principal="User:*"),
    READ.but(principal="User:{}other"),
    READ.but(name="*"),
    READ.but(name="{}abc"),
    *(READ.prefixed(name) for name in ("{}a", "{}ab", "{}abc", "*")),
    on_group(Op.DESCRIBE, "{}ab"),
    on_group(Op.READ, "*"),
    on_transaction(Op.WRITE).prefixed(),
    on_cluster(Op.ALTER),
]
NO_SUCH_CODE = 99


def _filters(c) -> dict[str, dict]:
    ab = c.name("ab")
    patterns = {"any": ANY, "match": MATCH, "literal": LITERAL, "prefixed": PREFIXED}
    names = {"null": None, "ab": ab, "abcd": c.name("abcd"), "star": "*", "empty": ""}
    found = {
        f"{label}-{which}": matching(PatternTypeFilter=pattern, ResourceNameFilter=name)
        for label, pattern in patterns.items()
        for which, name in names.items()
    }
    found |= {kind.name.lower(): matching(ResourceTypeFilter=kind) for kind in Kind}
    found |= {op.name.lower(): matching(Operation=op) for op in (Op.ALL, Op.READ, Op.DESCRIBE)}
    return found | {
        "match-a-group": matching(
            ResourceTypeFilter=Kind.GROUP, PatternTypeFilter=MATCH, ResourceNameFilter=ab
        ),
        "principal": matching(PrincipalFilter=f"User:{c.name('other')}"),
        "wildcard-principal": matching(PrincipalFilter="User:*"),
        "no-principal": matching(PrincipalFilter="no colon"),
        "empty-principal": matching(PrincipalFilter=""),
        "host": matching(HostFilter="127.0.0.2"),
        "wildcard-host": matching(HostFilter="*"),
        "empty-host": matching(HostFilter=""),
        "allowing": matching(PermissionType=ALLOW),
        "denying": matching(PermissionType=DENY),
        "tokens": matching(ResourceTypeFilter=6),
        "users": matching(ResourceTypeFilter=7),
        "two-phase-commit": matching(Operation=15),
        "exact": matching(
            ResourceTypeFilter=Kind.TOPIC,
            ResourceNameFilter=ab,
            PatternTypeFilter=LITERAL,
            PrincipalFilter=f"User:{c.name('holder')}",
            HostFilter="*",
            Operation=Op.READ,
            PermissionType=ALLOW,
        ),
    }


def _unknown_filters() -> dict[str, dict]:
    fields = ("ResourceTypeFilter", "PatternTypeFilter", "Operation", "PermissionType")
    return {
        f"unknown-{field}-{code}": matching(**{field: code})
        for field in fields
        for code in (UNKNOWN, NO_SUCH_CODE)
    }


def _stock(c):
    acls.create(c, [grant.creation(c) for grant in STOCK])


def _describe(c, label, **fields):
    c.step(label, "DescribeAcls", view=acls.view, **fields or matching())


@scenario("DescribeAcls", secured=True)
def describe_acls(c, version):
    _stock(c)
    for label, fields in (_filters(c) | _unknown_filters()).items():
        _describe(c, label, **fields)


@scenario("DeleteAcls", secured=True)
def delete_acls(c, version):
    def delete(label, *filters):
        c.step(label, "DeleteAcls", Filters=filters, view=acls.view)

    _stock(c)
    filters = _filters(c)
    delete("none")
    for label, fields in _unknown_filters().items():
        delete(label, fields)
    delete("exact", filters["exact"])
    delete("again", filters["exact"])
    delete("overlapping", filters["denying"], filters["match-a-group"], filters["group"])
    delete("match", filters["match-ab"])
    c.settle()
    _describe(c, "left")
    _stock(c)
    delete("every-filter", *filters.values())
    c.settle()
    _describe(c, "nothing-left")


@scenario("CreateAcls", secured=True)
def create_acls(c, version):
    def create(label, *grants):
        c.step(label, "CreateAcls", Creations=[it.creation(c) for it in grants], view=acls.view)

    create("none")
    create("stock", *STOCK)
    create("again", READ)
    create("twice", *[on_topic(Op.WRITE)] * 2)
    faulty = {
        "empty-name": READ.but(name=""),
        "empty-prefix": READ.prefixed(""),
        "other-cluster": on_cluster(Op.ALTER).but(name="other"),
        "no-colon": READ.but(principal="alice"),
        "star-principal": READ.but(principal="*"),
        "empty-principal": READ.but(principal=""),
    }
    odd = {
        "prefixed-cluster": on_cluster(Op.ALTER).but(pattern=PREFIXED),
        "no-topic-name": READ.but(name="a/b é"),
        "other-principal-type": READ.but(principal="Group:{}g"),
        "empty-user": READ.but(principal="User:"),
        "no-address": READ.but(host="not an address"),
        "empty-host": READ.but(host=""),
        "meaningless-operation": on_group(Op.IDEMPOTENT_WRITE),
    }
    for label, grant in (faulty | odd).items():
        create(label, grant)
    create("good-among-bad", faulty["empty-name"], on_topic(Op.ALTER), faulty["no-colon"])
    for field in ("kind", "pattern", "operation", "permission"):
        for code in (UNKNOWN, ANY, NO_SUCH_CODE):
            create(f"vague-{field}-{code}", READ.but(**{field: code}))
    create("vague-match", READ.but(pattern=MATCH))
    c.settle()
    _describe(c, "stored")
    for kind in (6, 7):
        create(f"unserved-kind-{kind}", READ.but(kind=kind))
    for operation in (13, 14, 15):
        create(f"unserved-operation-{operation}", READ.but(operation=operation))


@scenario("DescribeAcls")
@scenario("CreateAcls")
@scenario("DeleteAcls")
def no_authorizer(c, version):
    fields = {
        "DescribeAcls": matching(),
        "CreateAcls": {"Creations": [READ.creation(c), READ.but(name="").creation(c)]},
        "DeleteAcls": {"Filters": [matching(), matching(HostFilter="*")]},
    }
    c.step("disabled", c.api, view=acls.view, **fields[c.api])
