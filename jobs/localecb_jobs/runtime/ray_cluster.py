"""The only module that starts Ray: embedded on this machine, or joined at `RAY_ADDRESS`."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import psutil

from localecb.errors import InputError

_QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DEDUP_LOGS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_SERVE_TUNING_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # Learning runs at a lower priority than requests, and the default, 15, leaves few lower ones.
    "RAY_worker_niceness": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
}
_AUTH_TOKEN = secrets.token_hex(32)
"""Protects the gRPC ports of an embedded cluster. Ray reads it only once per process."""


def is_embedded() -> bool:
    """Whether Ray is started on this machine, and not joined at `RAY_ADDRESS`."""
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


@contextlib.contextmanager
def connect_to_ray(*, relay_output: bool = True) -> Iterator[None]:
    """Start or join a Ray cluster for the duration of the block. An open connection is reused.

    Import `ray` only inside the block, because it reads its environment variables on import.
    With `relay_output`, the workers' output is printed by this process. Raises `InputError` if
    `RAY_ADDRESS` is unreachable.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
    elif is_embedded():
        with (
            tempfile.TemporaryDirectory(prefix="localecb-") as temp_home,
            _start_embedded_cluster(Path(temp_home), relay_output),
        ):
            yield
    else:
        os.environ.update(_QUIET_ENVIRONMENT)
        import ray

        try:
            _initialize_ray(relay_output)
        except ConnectionError as error:
            raise InputError(f"cannot reach RAY_ADDRESS: {error}", "RAY_ADDRESS") from None
        try:
            yield
        finally:
            ray.shutdown()


def _initialize_ray(relay_output: bool, **options: Any) -> None:
    import ray

    # Restore the SIGTERM handler, because Ray's ends the command as if it had crashed.
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, log_to_driver=relay_output, **options)
    signal.signal(signal.SIGTERM, sigterm_handler)


@contextlib.contextmanager
def _start_embedded_cluster(temp_home: Path, relay_output: bool) -> Iterator[None]:
    """Run a loopback-only cluster with `temp_home` as `$HOME`, and kill its processes on exit."""
    # Ray queries the cloud metadata addresses at every start unless this file is in $HOME.
    # `temp_home` links to all entries of the real $HOME, so credentials and caches are still found.
    (temp_home / "ray_bootstrap_config.yaml").write_text("{}")
    for entry in Path.home().glob("*"):
        with contextlib.suppress(FileExistsError):
            (temp_home / entry.name).symlink_to(entry)
    original_environment = os.environ.copy()
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(
        _SERVE_TUNING_ENVIRONMENT | dict(os.environ) | _QUIET_ENVIRONMENT,
        HOME=str(temp_home),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this keeps the node on 127.0.0.1.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=original_environment.get("RAY_AUTH_TOKEN") or _AUTH_TOKEN,
    )
    import ray

    # If a library's lock started the resource tracker later, it would be killed as a Ray process.
    resource_tracker.ensure_running()
    existing_children = set(psutil.Process().children(recursive=True))
    try:
        _initialize_ray(relay_output, address="local", include_dashboard=False)
        yield
    finally:
        # A second Ctrl-C must not interrupt the clean-up.
        sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray_processes = set(psutil.Process().children(recursive=True)) - existing_children
        ray.shutdown()
        for process in ray_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ray_processes, timeout=1)
        os.environ.clear()
        os.environ.update(original_environment)
        signal.signal(signal.SIGINT, sigint_handler)
