"""Upgrading and removing the operator, and its other modes."""

import shutil

import pytest

from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, stream_topic
from harness.release import CHART
from harness.waiting import eventually
from harness.workload import RECORDS


def test_an_upgrade_brings_new_fields_and_restarts_no_pinned_cluster(cluster, release, tmp_path):
    kubectl, before = cluster.kubectl, cluster.pod_ids()
    older = shutil.copytree(CHART, tmp_path / "older")
    definition = older / "templates" / "crds" / "streamtopics.yaml"
    text = definition.read_text()
    assert text.count(" config:\n") == 1
    definition.write_text(text.replace(" config:\n", " earlier:\n"))

    def is_accepted() -> bool:
        try:
            return bool(cluster.declare_topic("upgraded", config={"retention.ms": 1}))
        except AssertionError as error:
            if 'unknown field "spec.config"' not in str(error):
                raise
            kubectl("delete", "streamtopic/upgraded", "--ignore-not-found")
            return False

    kubectl.patch(CLUSTER, {"image": release.image})
    cluster.await_condition(CLUSTER, "Ready")
    try:
        # This operator would build other pods.
        release.apply("image.pullPolicy=Never", chart=older)
        eventually("the field to be unknown", lambda: not is_accepted())
        kubectl.patch(CLUSTER, {"config": {"num.partitions": 1}})
        cluster.await_condition(CLUSTER, "Ready")
        assert cluster.pod_ids() == before
    finally:
        release.apply()
        kubectl.patch(CLUSTER, {"image": None, "config": None})
    eventually("the field to be known", is_accepted)
    cluster.await_condition("streamtopic/upgraded", "Ready")
    assert cluster.pod_ids() == before


def test_clusters_serve_after_an_uninstall(cluster, release):
    cluster.kubectl.await_ready(cluster.declare_topic("abandoned", partitions=3))
    before = cluster.pod_ids()
    with cluster.workload("abandoned") as workload:
        try:
            release.kubectl.helm("uninstall", "millrace")
            eventually("the operator to go", lambda: not release.pods())
            assert workload.finish() == RECORDS
            assert cluster.kubectl.get(CLUSTER)["spec"]["replicas"] == 3
        finally:
            release.apply()
    assert cluster.pod_ids() == before


def test_two_operators_confined_to_one_namespace(cluster, release):
    kubectl = cluster.kubectl
    elsewhere = Kubectl(kubectl.kubeconfig, "default")
    account = f"--as=system:serviceaccount:{release.kubectl.namespace}:millrace-operator"
    with release.changed("replicas=2", f"namespaces={{{kubectl.namespace}}}", "readNodes=false"):
        release.kubectl.helm("test", "millrace")
        elsewhere.apply(stream_topic("ignored"))
        cluster.await_condition(cluster.declare_topic("confined"), "Ready")
        cluster.await_warning("may not read nodes")
        cluster.await_warning("may be deleted with their claims")
        with pytest.raises(AssertionError, match="Forbidden"):
            elsewhere(account, "get", "secret", "any")

        names = {pod["metadata"]["name"] for pod in release.pods()}
        holder = eventually("one of them to hold the Lease", lambda: {release.holder()} & names)
        at_work = {name for name in names if "reconciling" in release.kubectl("logs", name)}
        assert at_work == holder
        release.kubectl("delete", "pod", *holder)
        cluster.await_condition(cluster.declare_topic("inherited"), "Ready")

        assert elsewhere.get("streamtopic/ignored")["status"] == {"observedGeneration": -1}
        elsewhere("delete", "streamtopic/ignored")


def test_a_pod_monitor_needs_the_namespace_of_prometheus(release):
    rendering = ("template", "millrace", CHART, "--kube-version=1.34.0")
    with pytest.raises(AssertionError, match=r"needs monitoring\.prometheusNamespace"):
        release.kubectl.helm(*rendering, "--set=monitoring.podMonitor=true")


def test_the_role_for_tenants_grants_only_topics_and_users(cluster):
    kubectl = cluster.kubectl
    kubectl("create", "rolebinding", "tenant", "--clusterrole=millrace-tenant", "--user=tenant")
    rights = kubectl("auth", "can-i", "--list", "--as=tenant").splitlines()
    granted = {line.split()[0] for line in rights if "millrace" in line or "secret" in line}
    assert granted == {"streamtopics.millrace.dev", "streamusers.millrace.dev"}
