"""An installation without Helm, and then the manual's commands as they are written.

It needs a Kubernetes cluster that has nothing of ours yet.
"""

import json

import pytest
import yaml

from harness import manual
from harness.kubectl import Kubectl
from harness.kubernetes import ExampleCluster
from harness.terminal import Terminal
from harness.waiting import eventually

NAMESPACE = "millrace-arrival"


@pytest.fixture(scope="module")
def terminal(bare, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrival")
    kubeconfig = folder / "kubeconfig"
    kubeconfig.write_text(bare.kubectl("config", "view", "--minify", "--flatten"))
    kubectl = Kubectl(str(kubeconfig), NAMESPACE)
    kubectl("config", "set-context", "--current", f"--namespace={NAMESPACE}")
    name, _, tag = bare.image.rpartition(":")
    overlay = {
        "resources": ["deploy"],
        "images": [{"name": "millrace", "newName": name, "newTag": tag}],
    }
    (folder / "kustomization.yaml").write_text(json.dumps(overlay))
    kubectl.create_namespace()
    with Terminal(folder, {"KUBECONFIG": str(kubeconfig)}) as terminal:
        try:
            terminal("kubectl apply -k .")
            yield terminal
        finally:
            kubectl.delete_namespace()
            terminal("kubectl delete -k deploy --timeout=180s")


@pytest.fixture(scope="module")
def cluster(bare, terminal):
    return ExampleCluster(Kubectl(bare.kubectl.kubeconfig, NAMESPACE))


def test_getting_started(terminal, cluster, client_image):
    assert terminal(*manual.scripts("docs/start/getting-started.md", "Make a cluster")).endswith(
        "\nhello\n"
    )
    cluster.start_client(client_image)
    cluster.kubectl.await_ready(cluster.declare_topic("first", partitions=3))
    with cluster.workload("first", 1000) as workload:
        assert workload.finish() == 1000
    cluster.kubectl("delete", "pod/client")


def test_the_runbooks_first_steps(terminal):
    resources, pods, *inside = manual.lines("docs/runbook.md", "Runbook")
    assert "3 of 3 brokers are ready" in terminal(resources)
    assert len(terminal(pods).splitlines()) == 1 + 5
    assert "events-broker2" in terminal(
        "\n".join(f"kubectl exec events-broker-0 -- {command}" for command in inside)
    )


def test_the_steps_of_a_migration(terminal, cluster):
    """The mirror has no source to copy from here. The interop tier tests a real migration."""
    steps = manual.lines("docs/tasks/migrating.md", "Migrating from Apache Kafka")
    secret, apply, watch, promote, wait = steps
    (terminal.folder / "password").write_text("secret")
    authority = cluster.kubectl.secret("events-listeners-ca")["ca.crt"]
    (terminal.folder / "ca.crt").write_text(authority)
    example = terminal.folder / "deploy" / "examples" / "mirror" / "mirror.yaml"
    mirror = yaml.safe_load(example.read_text())
    mirror["spec"] |= {"promotionTimeoutSeconds": 0}
    mirror["spec"]["source"]["bootstrapServers"] = "127.0.0.1:1"
    example.write_text(yaml.safe_dump(mirror))
    terminal(f"{secret}\n{apply}")
    terminal.start(watch)("Mirroring")
    terminal(f"{promote}\n{wait}")
    cluster.await_reason("streammirror/legacy", "Promoted")


def test_uninstalling_leaves_the_cluster_and_its_definitions(terminal, cluster):
    before = cluster.pod_ids()
    terminal("kubectl delete -k deploy/operator")
    assert terminal("kubectl get deployments --namespace=millrace-system --output=name") == ""
    assert "deletionTimestamp" not in cluster.kubectl.get("streamcluster/events")["metadata"]
    terminal("kubectl apply -k .")
    assert cluster.pod_ids() == before
    for definition in json.loads(terminal("kubectl get -f deploy/crds.yaml --output=json"))[
        "items"
    ]:
        annotations = definition["metadata"]["annotations"]
        assert annotations["kustomize.toolkit.fluxcd.io/prune"] == "disabled"


def test_removing_it(terminal, cluster):
    resources, *data = manual.lines("docs/start/getting-started.md", "Remove it")
    terminal(resources)
    assert len(cluster.kubectl.items("persistentvolumeclaims")) == 3
    terminal("\n".join(data))
    kept = "persistentvolumeclaims,secrets"
    assert cluster.kubectl.items(kept, "millrace.dev/cluster") == []
    eventually("the volumes to go", lambda: not cluster.kubectl.volumes())
