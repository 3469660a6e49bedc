"""`ui`: the MLflow web interface for a home's runs and versions."""

import os
import sys

from localecb_jobs.runtime.context import Job, Result


def run_ui(job: Job, port: int) -> Result:
    """Replace this process with an MLflow server on loopback `port`.

    If the tracking URI is already that of a server, only print it.
    """
    tracking_uri = job.registry.uri
    if tracking_uri.startswith("http"):
        job.print_result(f"MLflow is at {tracking_uri}")
        return {"url": tracking_uri}
    job.print_log(f"MLflow is starting at http://127.0.0.1:{port}. Press Ctrl-C to stop.")
    command = [
        *(sys.executable, "-m", "mlflow", "server"),
        *("--backend-store-uri", tracking_uri, "--host", "127.0.0.1", "--port", str(port)),
        *("--workers", "1", "--no-serve-artifacts"),
        *("--default-artifact-root", str(job.registry.home / "artifacts")),
    ]
    return os.execve(
        sys.executable, command, os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )
