"""A Ray cluster whose nodes have separate networks, processes and disks, with real stores.

Run it inside a private network namespace: the bridge that joins the nodes has no other route.
"""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
from pyarrow import fs

from support.processes import Postgres, run_server, wait_until
from support.reference import DOCS

STORES, HEAD, *WORKERS = (f"10.77.0.{number}" for number in range(1, 5))
API_KEY = "ranking-secret"
_POD_SETTINGS = (DOCS.parent / "k8s/base/settings.env").read_text()


def is_reachable(url):
    """Whether a GET request to `url` succeeds."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url).is_success


def _run_ip(command, pid=None):
    """Run `ip` in the network namespace of process `pid`, by default that of this process."""
    prefix = ["nsenter", "--net", "--target", str(pid)] if pid else []
    subprocess.run([*prefix, "ip", *command.split()], check=True)


class Cluster(contextlib.ExitStack):
    """A head and two workers, with PostgreSQL, MLflow and an S3 server at `STORES`."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.push(self)
            self.local_directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="n")))
            """Each node mounts a separate tmpfs at this path."""
            for command in ("link add nodes type bridge", "link set nodes up"):
                _run_ip(command)
            self.callback(_run_ip, "link delete nodes")
            _run_ip(f"address add {STORES}/24 dev nodes")
            self._start_stores()
            self._nodes = {}
            self._start_node(HEAD, "--head --num-cpus 0 --dashboard-host 0.0.0.0")
            wait_until(lambda: is_reachable(f"http://{HEAD}:52365/api/healthz"), 120, "the head")
            for address in WORKERS:
                self._start_node(address, f"--address {HEAD}:6379 --num-cpus 2")
            wait_until(lambda: len(self.list_alive("nodes")) == 3, 120, "the workers")
            cleanup.pop_all()
        return self

    @property
    def client_environment(self):
        """The only environment variables that a client needs to submit jobs."""
        auth = {name: self.environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        return auth | {"RAY_ADDRESS": f"http://{HEAD}:8265"}

    def query_dashboard(self, path):
        """Return the JSON response of Ray's dashboard to a GET request for `path`."""
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        return httpx.get(f"http://{HEAD}:8265{path}", headers=headers, timeout=60).json()

    def list_alive(self, resource):
        """Return the live entries of a `resource` of Ray's state API, such as "nodes"."""
        entries = self.query_dashboard(f"/api/v0/{resource}?limit=1000")["data"]["result"]["result"]
        return [entry for entry in entries if entry["state"] == "ALIVE"]

    def get_actor_addresses(self):
        """Return the IP address of each named actor's node, by actor name."""
        addresses = {node["node_id"]: node["node_ip"] for node in self.list_alive("nodes")}
        return {
            actor["name"]: addresses.get(actor["node_id"]) for actor in self.list_alive("actors")
        }

    def kill_node(self, address):
        """Simulate a power failure: drop the node's packets, then kill its processes."""
        _run_ip(f"link set node{address[-1]} down")
        self._nodes[address].kill()

    def _start_stores(self):
        postgres = self.enter_context(Postgres(STORES))
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        secret = secrets.token_hex()
        self.environment = dict(line.split("=") for line in _POD_SETTINGS.splitlines()) | {
            "MLFLOW_TRACKING_URI": f"http://{STORES}:5000",
            "LOCALECB_JOURNAL_URL": postgres.url,
            "LOCALECB_HOME": str(self.local_directory / "home"),
            "LOCALECB_API_KEY": API_KEY,
            "AWS_ENDPOINT_URL": f"http://{STORES}:8333",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": secret}]}
        identities = {"identities": [user | {"actions": ["Admin"]}]}
        (directory / "s3.json").write_text(json.dumps(identities))
        self.enter_context(
            run_server(
                f"weed server -dir {directory} -ip {STORES} -s3 -s3.config {directory}/s3.json "
                "-master.volumeSizeLimitMB 64 -volume.max 50"
            )
        )
        self.enter_context(
            run_server(
                f"{sys.executable} -m mlflow server --host {STORES} --workers 1 "
                f"--allowed-hosts {STORES}:5000 --artifacts-destination s3://bucket/mlflow",
                self.environment,
                MLFLOW_BACKEND_STORE_URI=postgres.url.replace(":", "+psycopg:", 1),
                MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
            )
        )
        wait_until(lambda: is_reachable(f"http://{STORES}:8333/status"), 120, "the object store")
        self.object_store = fs.S3FileSystem(
            access_key="test",
            secret_key=secret,
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )
        self.object_store.create_dir("bucket")
        wait_until(lambda: is_reachable(f"http://{STORES}:5000/health"), 120, "MLflow")

    def _start_node(self, address, options):
        script = (
            f"mount -t tmpfs tmpfs {self.local_directory} && cd {self.local_directory} && "
            "echo {} > ray_bootstrap_config.yaml && "
            "until ip link show eth0 up | grep -q UP; do sleep 0.1; done && "
            f"ray start --block --node-ip-address {address} --metrics-export-port 8080 "
            f"--object-store-memory 500000000 {options}"
        )
        node = self._nodes[address] = self.enter_context(
            run_server(
                f"unshare --net --pid --mount-proc --kill-child sh -c {shlex.quote(script)}",
                self.environment,
                HOME=str(self.local_directory),
                TMPDIR=str(self.local_directory),
                PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
            )
        )
        wait_until(psutil.Process(node.pid).children)
        host_interface = f"node{address[-1]}"
        _run_ip(f"link add {host_interface} type veth peer name eth0 netns {node.pid}")
        _run_ip(f"link set {host_interface} master nodes up")
        for command in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            _run_ip(command, node.pid)
