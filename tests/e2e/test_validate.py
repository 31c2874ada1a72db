"""`millrace validate` and the API server accept and reject the same manifests."""

import subprocess

from harness import paths

HEAD = "apiVersion: millrace.dev/v1\nkind: Stream{}\nmetadata: {{name: {}}}\nspec: {{{}}}\n"


def cluster(spec: str = "", name: str = "x") -> str:
    return HEAD.format("Cluster", name, spec)


def topic(spec: str = "", name: str = "x") -> str:
    return HEAD.format("Topic", name, f"clusterRef: {{name: x}}, {spec}")


def user(spec: str = "", name: str = "x") -> str:
    return HEAD.format("User", name, f"clusterRef: {{name: x}}, {spec}")


def connect(spec: str = "", name: str = "x") -> str:
    return HEAD.format("Connect", name, f"clusterRef: {{name: x}}, {spec}")


def connector(spec: str = "class: A", name: str = "x") -> str:
    return HEAD.format("Connector", name, f"connectRef: {{name: x}}, {spec}")


def mirror(spec: str = "", source: str = "bootstrapServers: a", name: str = "x") -> str:
    return HEAD.format("Mirror", name, f"clusterRef: {{name: x}}, source: {{{source}}}, {spec}")


def listeners(*items: str) -> str:
    return cluster(f"listeners: [{', '.join(f'{{{item}}}' for item in items)}]")


def bucket(fields: str = "", url: str = "s3://a/b") -> str:
    return cluster(f"objectStorage: {{url: '{url}', {fields}}}")


VALID = [
    "\ufeff# saved on Windows\n---\n---\n".replace("\n", "\r\n") + topic().replace("\n", "\r\n"),
    "apiVersion: v1\nkind: List\nitems:\n- " + topic().replace("\n", "\n  "),
    topic() + "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: x}\n",
    topic("config: {retention.ms: '5', segment.ms: 6.048e+08, preallocate: no}"),
    topic("partitions: 1e+1, replicationFactor: 03, deletionPolicy: null"),
    topic("partitions: 1_000, topicName: 'no'"),
    topic(name="a.b, labels: {a.b/c: '', D: 'on'}, annotations: {A.b/c: a b}"),
    topic("<<: {partitions: 0}, partitions: 1"),
    topic("partitions: 0, <<: {partitions: 1}"),
    topic(name="x, labels: {version: 1.2.3, commit: 123e456, day: 2026-01-31, on: a}"),
    cluster("balancing: {mode: Off, throttle: 5}, storage: {size: 1.5Ti}"),
    cluster(name="a" * 40),
    bucket("ambientCredentials: true, endpoint: 'http://[::1]:9000', backupInterval: 1h"),
    bucket("credentialsSecretRef: {name: a}, ambientCredentials: false", url="az://a/"),
    listeners("name: a, port: 1, tls: {}, authentication: {type: MutualTls}"),
    user("acls: [{resource: {type: Cluster}, operations: [Alter]}]"),
    connect("replicas: 0, secrets: [{name: a.b}], config: {a.b: 1}, jvmOptions: [-Xmx1g]"),
    connector("class: A, state: Stopped, secretConfig: {a: {name: b, key: c}}", name="a.b"),
    mirror("throttle: 1Mi, state: Paused, groups: {include: []}", name="a" * 63),
]
INVALID = [
    connect(name="a.b"),
    connect("secrets: [{name: a}, {name: a}]"),
    connect("jvmOptions: [Xmx1g]"),
    connector(""),
    connector(name="A"),
    connector("class: A, tasksMax: 0"),
    connector("class: A, state: running"),
    connector("class: A, secretConfig: {a: {name: b}}"),
    topic("partitons: 1"),
    mirror(source=""),
    mirror(name="a" * 64),
    mirror("state: promoted"),
    topic("partitions: '1'"),
    topic("partitions: 1.5"),
    topic("partitions: 0"),
    topic("partitions: 2147483648"),
    topic("topicName: no"),
    topic("topicName: 2024"),
    topic("topicName: 0755"),
    topic("topicName: 1_000"),
    topic("partitions: 1, <<: {partitions: 0}"),
    topic(name="x, labels: {version: 1.10}"),
    topic("topicName: a/b"),
    topic("deletionPolicy: delete"),
    topic(name="A_b"),
    topic(name="7"),
    topic(name="a" * 250),
    topic(name="x, lables: {}"),
    topic(name="x, labels: {a: yes}"),
    topic(name="x, labels: {a: b c}"),
    topic(name="x, annotations: {a b: c}"),
    topic() + "partitions: 1\n",
    topic().replace("/v1", "/v2"),
    topic().replace("StreamTopic", "StreamTopics"),
    topic().partition("spec")[0],
    HEAD.format("Topic", "x", ""),
    cluster(name="a" * 41),
    cluster("replicas: 0"),
    cluster("restore: {mode: TakeOver}"),
    bucket(),
    bucket("ambientCredentials: true, credentialsSecretRef: {name: a}"),
    bucket("ambientCredentials: true", url="file:///a"),
    bucket("ambientCredentials: true, endpoint: 'https://key:secret@a'"),
    bucket("ambientCredentials: true, backupInterval: 0s"),
    cluster("storage: {size: 10GB}"),
    cluster("superUsers: [null]"),
    cluster("clientQuotas: [{clientId: ''}]"),
    cluster("allowedNamespaces: [{name: a, prefixes: [a]}]"),
    listeners("name: a, port: 1, type: NodePort"),
    listeners("name: a, port: 1, authentication: {type: MutualTls}"),
    listeners("name: a, port: 1", "name: a, port: 2"),
    listeners("name: a, port: 1", "name: b, port: 1"),
    user("acls: [{resource: {type: Topic}, operations: [Read]}]"),
    user("acls: [{resource: {type: Cluster}, operations: []}]"),
    user("authentication: {type: MutualTls, passwordSecretRef: {name: a}}"),
]


def test_both_accept_and_reject_the_same_manifests(applied):
    commands = (
        [paths.binary(), "validate", "--file=-"],
        applied.kubectl.command("apply", "--dry-run=server", "--filename=-"),
    )
    for text in VALID + INVALID:
        for command in commands:
            done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=60)
            assert done.returncode == (text in INVALID), (text, command[0], done.stderr)
