"""The secured example on Kubernetes, its users, and a namespace that is its guest."""

import json
import re
import tempfile
from pathlib import Path

from harness import programs
from harness.kubectl import Kubectl
from harness.kubernetes import ExampleCluster
from harness.manifests import manifest
from harness.mounted import Mounted
from harness.waiting import eventually

HOME, GUEST = "millrace-shared", "shop"
SHARED = "streamcluster/shared"


def acl(kind: str, name: str | None, *operations: str, pattern: str = "Literal") -> dict:
    resource = {"type": kind, "name": name, "patternType": pattern}
    return {"resource": resource, "operations": list(operations)}


class Namespace(ExampleCluster):
    """One whose resources attach to the cluster `shared`."""

    def __init__(self, kubectl: Kubectl, folder: Path, home: str = HOME):
        super().__init__(kubectl)
        self._folder = folder
        self._home = Kubectl(kubectl.kubeconfig, home)
        # Every password and key that a test has come across.
        self.secrets: set[str] = set()

    def declare(self, kind: str, name: str, **spec) -> str:
        """Returns how kubectl names it."""
        spec = {"clusterRef": {"name": "shared", "namespace": self._home.namespace}, **spec}
        self.kubectl.apply(manifest(f"Stream{kind}", name, spec))
        return f"stream{kind.lower()}/{name}"

    def topic(self, name: str, **spec) -> str:
        resource = self.declare("Topic", name, partitions=3, **spec)
        self.await_condition(resource, "Ready")
        return resource

    def user(self, name: str, **spec) -> str:
        resource = self.declare("User", name, **spec)
        self.await_condition(resource, "Ready")
        return resource

    def status(self) -> dict:
        return self._home.get(SHARED)["status"]

    def bootstrap(self, listener: str) -> str:
        return {it["name"]: it["bootstrapServers"] for it in self.status()["listeners"]}[listener]

    def client(self, user: str, listener: str = "external") -> Mounted:
        """In this process, with a copy of the user's Secret and the address in the status."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        files = self.kubectl.secret(user)
        self._note(files)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        client = Mounted(folder, self.bootstrap(listener))
        # Stands for running the command in that directory.
        for key in [it for it in client.settings if it.endswith(".location")]:
            client.settings[key] = str(folder / client.settings[key])
        return client

    def rotate(self, user: str) -> None:
        before = self.kubectl.secret(user)
        self.kubectl.annotate(f"streamuser/{user}", "millrace.dev/rotate", "once")
        eventually("a new Secret", lambda: self.kubectl.secret(user) != before)

    def processes(self) -> dict[str, int]:
        """By the pod's uid, how often its container has restarted."""
        pods = self.kubectl.items("pods", "millrace.dev/cluster")
        return {
            pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"]
            for pod in pods
        }

    def public_text(self) -> str:
        """What somebody sees who may not read Secrets. Also notes what those hold now."""
        for found in self.kubectl.items("secrets"):
            # An authority's next key is empty until a rotation.
            found["data"] = {key: value for key, value in found["data"].items() if value}
            self.secrets |= {
                value
                for key, value in found["data"].items()
                if value and re.search(r"password|\.key$", key)
            }
            self._note(Kubectl.decoded(found))
        kinds = "millrace,events,pods,statefulsets,services"
        return json.dumps(self.kubectl.items(kinds), ensure_ascii=False) + logs(self.kubectl)

    def _note(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            if name.endswith(".key") and text:
                # This line holds the start of the private part.
                self.secrets.add(text.splitlines()[1])
            elif name == "password":
                self.secrets.add(text)


def logs(kubectl: Kubectl) -> str:
    return kubectl("logs", "--selector=app.kubernetes.io/name=millrace", "--tail=-1")


def expired(files: dict[str, str], authority: dict[str, str], folder: Path) -> dict[str, str]:
    """The `tls.crt` of a Secret as that authority would have signed it years ago."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, text in [*files.items(), *((f"by-{k}", v) for k, v in authority.items())]:
        (folder / name).write_text(text)
    (folder / "index").touch()
    (folder / "config").write_text(
        "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\n"
        "default_md=sha256\ncopy_extensions=copy\npreserve=yes\npolicy=any\n"
        "[any]\ncommonName=supplied\norganizationName=optional\n"
    )
    _openssl(folder, "x509 -x509toreq -in tls.crt -key tls.key -copy_extensions copy -out request")
    _openssl(
        folder,
        "ca -batch -notext -config config -cert by-tls.crt -keyfile by-tls.key -in request "
        "-startdate 20200101000000Z -enddate 20210101000000Z -out expired",
    )
    return {"tls.crt": (folder / "expired").read_text()}


def self_signed(names: str, folder: Path) -> dict[str, str]:
    """A Secret's files in cert-manager's shape, with its default kind of key."""
    _openssl(folder, "genrsa -traditional -out key 2048")
    subject = f"-subj /CN=own -addext subjectAltName={names}"
    _openssl(folder, f"req -x509 -config /dev/null -key key {subject} -out crt")
    certificate, key = ((folder / it).read_text() for it in ("crt", "key"))
    return {"ca.crt": certificate, "tls.crt": certificate, "tls.key": key}


def _openssl(folder: Path, words: str) -> None:
    programs.output(["openssl", *words.split()], cwd=folder)
