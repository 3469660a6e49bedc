"""The manifests, against a real API server that has KubeRay's definitions. No pod is started."""

import gzip
import os
import subprocess

import pytest
import yaml

from support.data import DATA_DIRECTORY
from support.processes import require_programs, reserve_port, run_server, wait_until
from support.reference import DOCS
from support.serve_config import check_serve_config

K8S = DOCS.parent / "k8s"
OVERLAY_NAMESPACES = {"development": "localecb-dev", "production": "localecb"}
pytestmark = require_programs("kustomize", "kubectl", "kube-apiserver", "etcd", "openssl")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A function that runs kubectl against a new API server on loopback."""
    directory = tmp_path_factory.mktemp("k8s")
    port, etcd_port, peer_port = (reserve_port() for _ in range(3))
    key, tokens, etcd = directory / "key", directory / "tokens", f"http://127.0.0.1:{etcd_port}"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    tokens.write_text("secret,admin,1,system:masters\n")
    os.environ["KUBECONFIG"] = str(directory / "config")

    def run_kubectl(*arguments, stdin=None, check=True):
        process = subprocess.run(
            ["kubectl", *arguments], input=stdin, capture_output=True, text=True
        )
        # The namespace's security profile only warns about a workload's pods.
        if check:
            assert process.returncode == 0, process.stderr
            assert "Warning" not in process.stderr
        return process

    server = f"--server=https://127.0.0.1:{port}"
    run_kubectl("config", "set-cluster", "test", server, "--insecure-skip-tls-verify")
    run_kubectl("config", "set-credentials", "admin", "--token=secret")
    run_kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
    run_kubectl("config", "use-context", "test")
    with (
        run_server(
            f"etcd --data-dir {directory}/etcd --listen-client-urls {etcd} "
            f"--advertise-client-urls {etcd} --listen-peer-urls http://127.0.0.1:{peer_port}"
        ),
        run_server(
            f"kube-apiserver --etcd-servers {etcd} --cert-dir {directory} --bind-address 127.0.0.1 "
            f"--secure-port {port} --advertise-address 10.0.0.1 --endpoint-reconciler-type none "
            f"--token-auth-file {tokens} --authorization-mode RBAC --service-account-issuer test "
            f"--service-account-key-file {key} --service-account-signing-key-file {key} "
            "--service-cluster-ip-range 10.96.0.0/16 --disable-admission-plugins ServiceAccount"
        ),
    ):
        wait_until(lambda: not run_kubectl("get", "--raw", "/readyz", check=False).returncode)
        for path in (DATA_DIRECTORY / "kuberay").glob("*.yaml.gz"):
            run_kubectl("create", "-f", "-", stdin=gzip.decompress(path.read_bytes()).decode())
        wait_arguments = "wait", "--for=condition=Established", "crd", "--all"
        wait_until(lambda: not run_kubectl(*wait_arguments, check=False).returncode)
        yield run_kubectl
    del os.environ["KUBECONFIG"]


def build_overlay(overlay):
    return subprocess.check_output(["kustomize", "build", K8S / "overlays" / overlay], text=True)


def apply_manifests(kubectl, manifests, **options):
    return kubectl("apply", "--validate=strict", "-f", "-", stdin=manifests, **options)


def get_pod_specs(resource):
    spec = resource["spec"]
    cluster = spec.get("rayClusterConfig") or spec["rayClusterSpec"]
    groups = cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", ())
    return [group["template"]["spec"] for group in groups]


@pytest.mark.parametrize("overlay", OVERLAY_NAMESPACES)
def test_api_server_accepts_the_overlay_and_admits_its_pods(kubectl, overlay):
    manifests = build_overlay(overlay)
    apply_manifests(kubectl, manifests)
    invalid_manifests = manifests.replace("enableInTreeAutoscaling", "enableAutoscaling")
    assert "unknown field" in apply_manifests(kubectl, invalid_manifests, check=False).stderr

    resources = yaml.safe_load_all(manifests)
    specs = [pod for r in resources if r["apiVersion"] == "ray.io/v1" for pod in get_pod_specs(r)]
    assert len(specs) == 4
    for spec in specs:
        metadata = {"name": "ray", "namespace": OVERLAY_NAMESPACES[overlay]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump(pod))
        assert spec["containers"][0]["image"].endswith("localecb:0.1.0")


@pytest.mark.parametrize("overlay", OVERLAY_NAMESPACES)
def test_ray_accepts_the_embedded_serve_config(overlay):
    resources = yaml.safe_load_all(build_overlay(overlay))
    (service,) = (resource for resource in resources if resource["kind"] == "RayService")
    assert "menu" in check_serve_config(service["spec"]["serveConfigV2"])


def test_schedule_starts_its_job_only_after_the_last_run_ended(kubectl):
    apply_manifests(kubectl, build_overlay("production"))
    token = kubectl("create", "token", "schedules", "-n", "localecb").stdout
    kubectl("config", "set-credentials", "schedules", f"--token={token}")

    def start_job():
        kubectl("config", "set-context", "test", "--user=schedules", "--namespace=localecb")
        subprocess.run([K8S / "start-job", "hourly"], check=True)
        kubectl("config", "set-context", "test", "--user=admin")
        fields = "jsonpath={.metadata.uid} {.spec.entrypoint} {.spec.suspend}"
        return kubectl("get", "rayjob", "hourly-run", "-o", fields).stdout.split(" ", 1)

    def set_job_status(state):
        status = f'{{"status": {{"jobDeploymentStatus": "{state}"}}}}'
        kubectl("patch", "rayjob/hourly-run", "--subresource=status", "--type=merge", "-p", status)

    first_uid, entrypoint_and_suspend = start_job()
    assert entrypoint_and_suspend == "each-scenario snapshot false"
    set_job_status("Running")
    assert start_job()[0] == first_uid
    set_job_status("Complete")
    assert start_job()[0] != first_uid
