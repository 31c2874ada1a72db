"""The table of callers: ACLs, users, quotas and SASL."""

from differential.rig import acls, quotas, scram
from differential.rig.acls import Op, on_cluster, on_topic
from differential.rig.quotas import EXACT, PRODUCE, USER
from differential.rig.table import callers, row

OWNER = {"topic_owner": [on_topic(Op.ALL)]}


def _held(c):
    return acls.matching(PrincipalFilter=f"User:{c.name('holder')}")


def _describe_acls(c, label):
    c.step(label, "DescribeAcls", view=acls.view, **_held(c))


@row("DescribeAcls")
def may_describe_acls(c, version):
    acls.create(c, [on_topic(Op.READ).creation(c)])
    for _ in callers(c, on_cluster(Op.DESCRIBE), **OWNER):
        _describe_acls(c, "some")


@row("CreateAcls")
def may_create_acls(c, version):
    creations = [grant.creation(c) for grant in (on_topic(Op.READ), on_topic(Op.READ, ""))]
    for _ in callers(c, on_cluster(Op.ALTER), witness=lambda: _describe_acls(c, "none"), **OWNER):
        c.step("good-and-bad", "CreateAcls", Creations=creations, view=acls.view)


@row("DeleteAcls")
def may_delete_acls(c, version):
    acls.create(c, [on_topic(Op.READ).creation(c)])
    filters = [_held(c), acls.matching(PrincipalFilter="User:nobody")]
    for _ in callers(c, on_cluster(Op.ALTER), **OWNER):
        c.step("some", "DeleteAcls", Filters=filters, view=acls.view)


@row("DescribeUserScramCredentials")
def may_describe_users(c, version):
    users = [{"Name": c.name(name)} for name in ("denied", "allowed", "missing")]
    for _ in callers(c, on_cluster(Op.DESCRIBE)):
        c.step("some", "DescribeUserScramCredentials", Users=users)


@row("AlterUserScramCredentials")
def may_alter_users(c, version):
    # Not even a user's own credentials are its to change.
    own, new = c.name("denied"), c.name("new")
    changes = {
        "Upsertions": [scram.upsertion(new), scram.upsertion(own, scram.SHA_512)],
        "Deletions": [scram.deletion(c.name("missing"))],
    }

    def witness():
        c.step("unaltered", "DescribeUserScramCredentials", Users=[{"Name": own}, {"Name": new}])

    for _ in callers(c, on_cluster(Op.ALTER), witness=witness):
        c.step("some", "AlterUserScramCredentials", **changes)


@row("DescribeClientQuotas")
def may_describe_quotas(c, version):
    user = {USER: c.name("denied")}
    quotas.alter(c, None, quotas.change(user, {PRODUCE: 1e9}))
    for _ in callers(c, on_cluster(Op.DESCRIBE_CONFIGS)):
        quotas.describe(c, "some", (USER, EXACT, user[USER]))
    quotas.alter(c, None, quotas.change(user, {PRODUCE: None}))


@row("AlterClientQuotas")
def may_alter_quotas(c, version):
    user = {USER: c.name("denied")}

    def witness():
        quotas.describe(c, "unaltered", (USER, EXACT, user[USER]))

    for _ in callers(c, on_cluster(Op.ALTER_CONFIGS), witness=witness):
        quotas.alter(c, "set", quotas.change(user, {PRODUCE: 1e9}))
        quotas.alter(c, "validating", quotas.change(user, {PRODUCE: 1e8}), ValidateOnly=True)
    quotas.alter(c, None, quotas.change(user, {PRODUCE: None}))


@row("SaslHandshake")
def may_shake_hands_again(c, version):
    for _ in callers(c):
        c.step("again", "SaslHandshake", Mechanism=scram.SHA_256)


@row("SaslAuthenticate")
def may_not_authenticate_unasked(c, version):
    for _ in callers(c):
        c.step("unasked", "SaslAuthenticate", AuthBytes=scram.Exchange(c.name("allowed")).first())
        c.step("afterwards", "DescribeCluster")
