"""SeaweedFS, as an S3 server that checks signatures and honours conditional writes."""

import hashlib
import hmac
import http.client
import json
import time
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from harness import ports
from harness.needs import need_program
from harness.process import Process

ACCESS_KEY_ID, SECRET_ACCESS_KEY = "millrace-test", "not-a-real-secret"
REGION = "us-east-1"
# SeaweedFS creates its first volume at once, and then stalls for 15 s before it creates another.
_PROBE_BUCKETS = ("readiness-probe-1", "readiness-probe-2")


class SeaweedFS(Process):
    """Its S3 gateway listens on `host`, and its other servers on loopback.

    It keeps its objects and its port across `kill` and `start`. `freeze` and `thaw` pause it.
    """

    def __init__(self, folder: Path, host: str = ports.HOST):
        need_program("weed")
        data = folder / "seaweedfs"
        data.mkdir(parents=True, exist_ok=True)
        keys = {"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (data / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.host, self.port = host, ports.reserve()
        settings = {
            "dir": data,
            "ip": ports.HOST,
            "ip.bind": ports.HOST,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            # Each bucket takes several volumes, which use no space while they are empty.
            "volume.max": 1000,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "s3": "true",
            "s3.config": data / "s3.json",
            "s3.ip.bind": host,
            "s3.port": self.port,
            "s3.port.grpc": ports.reserve(),
            "s3.port.iceberg": 0,
        }
        for server in ("master", "volume", "filer"):
            settings |= {f"{server}.port": ports.reserve(), f"{server}.port.grpc": ports.reserve()}
        self._ports = [value for key, value in settings.items() if ".port" in key]
        flags = [f"-{key}={value}" for key, value in settings.items()]
        super().__init__(["weed", "-logtostderr", "server", *flags], folder / "seaweedfs.log")

    @property
    def endpoint(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def credentials(self) -> dict[str, str]:
        """The contents of a Secret, or of a credentials file."""
        return {"AWS_ACCESS_KEY_ID": ACCESS_KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY}

    @property
    def aws_environment(self) -> dict[str, str]:
        """The variables with which a process finds the server, and logs in."""
        return self.credentials | {"AWS_ENDPOINT_URL": self.endpoint, "AWS_REGION": REGION}

    def start(self) -> None:
        """Returns once it stores objects, which takes about 17 s."""
        super().start()
        self.wait_until("SeaweedFS stored an object", self._stores_objects, timeout_s=120)

    def close(self) -> None:
        """Also removes the Unix sockets that it always makes in /tmp, and names after its ports."""
        super().close()
        for port in self._ports:
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink(missing_ok=True)

    def create_bucket(self, bucket: str) -> str:
        """Returns the bucket's URL."""
        self._request("PUT", bucket)
        return f"s3://{bucket}"

    def delete_bucket(self, bucket: str) -> None:
        """Deletes its objects too."""
        self._request("DELETE", bucket)

    def objects(self, bucket: str, prefix: str = "") -> dict[str, int]:
        """Returns the size of each object whose key starts with `prefix`, by key."""
        sizes, query = {}, {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self._request("GET", bucket, query=query))
            for entry in page.iterfind("{*}Contents"):
                sizes[entry.findtext("{*}Key", "")] = int(entry.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return dict(sorted(sizes.items()))
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")

    def get(self, bucket: str, key: str) -> bytes:
        return self._request("GET", f"{bucket}/{key}")

    def put(self, bucket: str, key: str, contents: bytes) -> None:
        self._request("PUT", f"{bucket}/{key}", contents)

    def delete(self, bucket: str, key: str) -> None:
        self._request("DELETE", f"{bucket}/{key}")

    def _stores_objects(self) -> bool:
        if not ports.accepts(f"{self.host}:{self.port}"):
            return False
        # SeaweedFS creates the bucket of an administrator's first write.
        for bucket in _PROBE_BUCKETS:
            self.put(bucket, "probe", bytes(1 << 16))
        return True

    def _request(
        self, method: str, path: str, body: bytes = b"", query: dict[str, str] | None = None
    ) -> bytes:
        path = quote(f"/{path}")
        encoded_query = urlencode(sorted((query or {}).items()), quote_via=quote)
        headers = _sign(method, f"{self.host}:{self.port}", path, encoded_query, body)
        connection = http.client.HTTPConnection(self.host, self.port, timeout=60)
        try:
            connection.request(method, f"{path}?{encoded_query}".rstrip("?"), body, headers)
            response = connection.getresponse()
            contents = response.read()
        finally:
            connection.close()
        assert response.status < 300, f"{method} {path}: {response.status} {contents!r}"
        return contents


def _sign(method: str, address: str, path: str, query: str, body: bytes) -> dict[str, str]:
    """Returns a request's headers, with AWS Signature Version 4."""
    now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
    headers = {"host": address, "x-amz-content-sha256": digest, "x-amz-date": now}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, path, query, *lines, "", names, digest])
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{SECRET_ACCESS_KEY}".encode()
    for part in [*scope.split("/"), text]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    fields = f"Credential={ACCESS_KEY_ID}/{scope},SignedHeaders={names},Signature={signature.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}
