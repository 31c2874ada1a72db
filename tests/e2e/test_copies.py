"""A backup of a cluster's objects is restored in another namespace, beside the original."""

import pytest

from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, EXAMPLES, ExampleCluster


@pytest.fixture
def copy(operator):
    kubectl = Kubectl(operator.kubeconfig, "millrace-copy")
    with kubectl.scratch_namespace():
        yield ExampleCluster(kubectl)


def test_a_copy_with_the_originals_state_and_certificates_leaves_its_brokers_alone(cluster, copy):
    """The copy's volumes are empty, so it has a leader only if it reaches the original's."""
    term, pods = cluster.head()["term"], cluster.pod_ids()
    for original in cluster.kubectl.items("secrets,streamstates"):
        metadata = {key: original["metadata"].get(key) for key in ("name", "labels", "annotations")}
        version = "v1" if original["kind"] == "Secret" else "millrace.dev/v1"
        copy.kubectl.apply(
            original | {"apiVersion": version, "metadata": metadata}, "--server-side"
        )
    copy.kubectl("apply", "-f", EXAMPLES / "cluster.yaml")

    copy.await_reason(CLUSTER, "DataLossNotAccepted")
    status = copy.kubectl.get(CLUSTER)["status"]
    assert status["clusterId"] == cluster.kubectl.get(CLUSTER)["status"]["clusterId"]
    # The original's brokers still obey their own coordinator, in its own term.
    with cluster.admin() as admin:
        admin.create_topic("beside-a-copy", 3)
        admin.await_in_sync("beside-a-copy")
        admin.delete_topic("beside-a-copy")
    assert (cluster.head()["term"], cluster.pod_ids()) == (term, pods)
