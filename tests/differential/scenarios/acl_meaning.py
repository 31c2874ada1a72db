"""What an ACL means: its patterns, principals, hosts and operations, and which of two wins."""

from differential.rig import acls, log, topics
from differential.rig.acls import Op, on_cluster, on_group, on_topic, on_transaction
from differential.rig.groups import Group
from differential.rig.log import FetchSession
from differential.rig.members import Classic, Consumer
from differential.rig.records import batch
from differential.rig.scenario import scenario
from differential.rig.secured import SUPER_USER
from differential.rig.transactions import TRANSACTION_KEY, Producer

NAMES = ["a", "ab", "abc", "abd", "ac", "AB", "b"]
EVERYONE, ANONYMOUS = "User:*", "User:ANONYMOUS"


def _probe(c, label="topics"):
    """None of the topics exists: the error tells whether the caller may know that."""
    asked = [{"Name": c.name(name)} for name in NAMES]
    c.step(label, "Metadata", Topics=asked, AllowAutoTopicCreation=False)


@scenario("Metadata", only=[-1], secured=True)
def patterns(c, version):
    Group(c)
    Producer(c)

    def literal(name):
        return [on(Op.DESCRIBE, name) for on in (on_topic, on_group, on_transaction)]

    def prefixed(name):
        return [grant.prefixed(name) for grant in literal(name)]

    def denied(grants):
        return [grant.denied() for grant in grants]

    users = {
        "literal": literal("{}ab"),
        "prefixed": prefixed("{}ab"),
        "wildcard": literal("*"),
        "star-as-a-prefix": prefixed("*"),
        "star-in-a-name": literal("{}a*") + prefixed("{}a*"),
        "one-kind": literal("*")[:1],
        "neighbours": prefixed("{}a") + prefixed("{}abb") + denied(prefixed("{}abca")),
        "deny-the-same": literal("{}ab") + denied(literal("{}ab")),
        "deny-a-name": prefixed("{}a") + denied(literal("{}ab")),
        "deny-a-longer-prefix": prefixed("{}a") + denied(prefixed("{}ab")),
        "deny-a-shorter-prefix": literal("{}abc") + literal("{}b") + denied(prefixed("{}a")),
        "deny-the-wildcard": literal("{}ab") + prefixed("{}a") + denied(literal("*")),
        "deny-within-the-wildcard": literal("*") + denied(prefixed("{}ab")),
        "only-a-denial": denied(literal("{}ab")),
    }
    c.admit(users)
    keys = [c.name(name) for name in NAMES] + ["*", ""]
    for user in users:
        with c.acting_as(user):
            _probe(c)
            c.step("groups", "FindCoordinator", CoordinatorKeys=keys)
            c.step("ids", "FindCoordinator", KeyType=TRANSACTION_KEY, CoordinatorKeys=keys[:-1])


@scenario("Metadata", only=[-1], secured=True)
def principals(c, version):
    def to(principal, name):
        return on_topic(Op.DESCRIBE, "{}" + name).but(principal=principal)

    grants = [
        to(EVERYONE, "a"),
        to(ANONYMOUS, "ab"),
        *(to(EVERYONE, "abc"), to("User:{}alice", "abc").denied()),
        *(to("User:{}alice", "abd"), to(EVERYONE, "abd").denied()),
        *(to(other, "ac") for other in ("Group:{}alice", "user:{}alice", "Group:*", "*:*")),
        *(to(other, "AB") for other in ("User:{}ali", "User:{}ali*", "User:{}ALICE", "User:")),
        *(to("User:{}a:b", "b"), to(f"User:{SUPER_USER}", "b").denied()),
    ]
    users = {"alice": grants, "bob": [], "a:b": []}
    c.admit(users)
    for user in users:
        with c.acting_as(user):
            _probe(c)
    with c.acting_as("anonymous", c.connect_anonymously()):
        _probe(c)
    _probe(c, "super-user")


@scenario("Metadata", only=[-1], secured=True)
def hosts(c, version):
    def at(host, name):
        return on_topic(Op.DESCRIBE, "{}" + name).but(host=host)

    grants = [
        at("*", "a"),
        at("127.0.0.2", "ab"),
        *(at("*", "abc"), at("127.0.0.2", "abc").denied()),
        *(at("127.0.0.2", "abd"), at("*", "abd").denied()),
        *(at("127.0.0.1", "ac"), at("127.0.0.20", "ac")),
        at("127.0.0.2", "AB").but(principal=ANONYMOUS),
        *(at(text, "b") for text in ("localhost", "127.0.0.*", "127.0.0.0/8", "/127.0.0.1", "")),
    ]
    c.admit({"alice": grants})
    for source in ("127.0.0.1", "127.0.0.2", "127.0.0.20"):
        with c.acting_as(f"alice-at-{source}", c.log_in(c.name("alice"), source)):
            _probe(c)
        with c.acting_as(f"anonymous-at-{source}", c.connect_anonymously(source)):
            _probe(c)


@scenario("Metadata", only=[10], secured=True)
def operations(c, version):
    """The authorized-operations fields show what each operation implies, and each denial."""
    t, g, h = topics.create(c), Classic(Group(c), "a").found().group, Group(c, "{}h")
    topics.settle(c)
    Consumer(h, "a").join(None, t)

    def on_all(operation):
        return [on_topic(operation), on_group(operation).prefixed(), on_cluster(operation)]

    def ask():
        asked = [{"Name": t.name}]
        cluster = {"IncludeClusterAuthorizedOperations": True}
        c.step(
            "metadata", "Metadata", Topics=asked, IncludeTopicAuthorizedOperations=True, **cluster
        )
        c.step("partitions", "DescribeTopicPartitions", Topics=asked)
        c.step("cluster", "DescribeCluster", **cluster)
        g.describe("group", IncludeAuthorizedOperations=True)
        h.describe_consumers("consumers", IncludeAuthorizedOperations=True)

    users = {}
    for op in Op:
        name = op.name.lower()
        users[f"only-{name}"] = on_all(op)
        users[f"describe-and-{name}"] = on_all(op) + on_all(Op.DESCRIBE)
        users[f"all-but-{name}"] = on_all(Op.ALL) + [grant.denied() for grant in on_all(op)]
    users["super-user-denied"] = [
        grant.denied().but(principal=f"User:{SUPER_USER}") for grant in on_all(Op.ALL)
    ]
    c.admit(users)
    for user in users:
        with c.acting_as(user):
            ask()
    ask()


@scenario("Fetch", only=[12, -1], secured=True)
def revocation(c, version):
    """A change holds for an open connection, and within a fetch session."""
    t, u = topics.create(c), topics.create(c, "u")
    c.admit({"alice": [on_topic(Op.READ), on_topic(Op.WRITE)]})
    with c.acting_as("alice"):
        log.produce(c, "writes", t, batch())
        session = FetchSession(c, "reads", log.reading(t), log.reading(u))
        session.next("caught-up", log.reading(t, 1))
        c.ask("DeleteAcls", Filters=[acls.matching()])
        acls.create(c, [on_topic(Op.READ, "{}u").creation(c, "alice")])
        for topic in (t, u):
            log.append(c, topic, batch())
        session.next("reads-the-other")
        log.produce(c, "writes-no-more", t, batch())
