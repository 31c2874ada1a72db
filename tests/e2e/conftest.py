"""One installation, and in it the example cluster, which each test leaves whole."""

import os

import pytest

from harness import paths
from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, EXAMPLES, ExampleCluster
from harness.needs import need
from harness.release import CHART, Release
from harness.rig import Rig
from harness.shared_cluster import GUEST, HOME

KINDS = [f"{it.stem}.millrace.dev" for it in sorted((paths.ROOT / "crds").glob("*.yaml"))]
SYSTEM, WORK = "millrace-system", "millrace-e2e"
OTHERS = (
    "millrace-arrival",
    "events-staging",
    "millrace-connect",
    "millrace-upgrade",
    "millrace-copy",
    "millrace-slips",
    "millrace-canary",
    "millrace-released",
    "millrace-restore",
    "millrace-strangers",
    HOME,
    GUEST,
)


def setting(name: str) -> str:
    if not (value := os.environ.get(name)):
        pytest.exit(
            f"{name} is not set: use tests/run e2e, or see docs/internals/testing.md", returncode=1
        )
    return value


@pytest.fixture(scope="session")
def client_image():
    return setting("MILLRACE_E2E_CLIENT_IMAGE")


@pytest.fixture(scope="session")
def old_image():
    image = os.environ.get("MILLRACE_E2E_OLD_IMAGE", "")
    need(bool(image), "an image of the last release: a rig, or MILLRACE_E2E_OLD_IMAGE")
    return image


@pytest.fixture(scope="session")
def bare(client_image, tmp_path_factory):
    """The chart's archive, not yet installed."""
    kubectl = Kubectl(setting("MILLRACE_E2E_KUBECONFIG"), SYSTEM)
    # Our operator would take over somebody's clusters, and the cleaning up would delete them.
    if kubectl("get", "crd", "--ignore-not-found", *KINDS):
        pytest.exit("this Kubernetes cluster already has Millrace's CRDs", returncode=1)
    folder = tmp_path_factory.mktemp("chart")
    kubectl.helm("package", CHART, f"--destination={folder}")
    return Release(kubectl, setting("MILLRACE_E2E_IMAGE"), *folder.iterdir())


@pytest.fixture(scope="session")
def release(bare):
    kubectl = bare.kubectl
    kubectl.create_namespace()
    try:
        bare.apply()
        yield bare
    finally:
        kubectl.helm("uninstall", "millrace", "--ignore-not-found")
        kubectl("delete", "crd", "--ignore-not-found", "--timeout=120s", *KINDS)
        kubectl.delete_namespace()


@pytest.fixture(scope="session")
def operator(release):
    """kubectl in the operator's namespace."""
    return release.kubectl


@pytest.fixture(scope="session")
def applied(operator):
    kubectl = Kubectl(operator.kubeconfig, WORK)
    kubectl.create_namespace()
    try:
        kubectl("wait", "--for=condition=Established", *(f"crd/{kind}" for kind in KINDS))
        kubectl("apply", "-f", EXAMPLES / "cluster.yaml", "-f", EXAMPLES / "topic.yaml")
        yield ExampleCluster(kubectl)
    finally:
        kubectl("delete", CLUSTER, "--ignore-not-found", "--cascade=foreground", "--timeout=180s")
        kubectl("delete", "statefulsets,deployments", "--all", "--timeout=180s")
        kubectl.delete_pods()
        # This hangs if a topic's finalizer outlives its cluster.
        kubectl.delete_namespace()


@pytest.fixture(scope="session")
def ready(applied, client_image):
    applied.kubectl.await_ready(CLUSTER, "streamtopic/orders")
    applied.start_client(client_image)
    return applied


@pytest.fixture
def cluster(ready):
    ready.await_whole()
    yield ready
    ready.await_whole()


@pytest.fixture
def admin(cluster):
    with cluster.admin() as admin:
        yield admin


@pytest.fixture(scope="session")
def rig():
    script = os.environ.get("MILLRACE_E2E_RIG_SCRIPT")
    need(bool(script), "a rig: it would disturb a node or the API server of your own cluster")
    return Rig(script)


def pytest_collection_modifyitems(items):
    """The tests that make an installation of their own come before the shared one exists."""
    items.sort(key=lambda item: "release" in item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and (kubeconfig := os.environ.get("MILLRACE_E2E_KUBECONFIG")):
        for namespace in (SYSTEM, WORK, *OTHERS):
            diagnosis = Kubectl(kubeconfig, namespace).diagnosis()
            report.sections.append((f"namespace {namespace}", diagnosis))
    return report
