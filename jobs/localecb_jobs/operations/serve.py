"""`serve`: run the champion as an HTTP service, in the foreground."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from localecb_jobs.runtime.context import Job, Result
from localecb_jobs.runtime.ray_cluster import connect_to_ray, is_embedded
from localecb_serve.http.server import reserve_port

if TYPE_CHECKING:
    from localecb_serve.config.service_config import ServiceConfig


def run_serve(job: Job, host: str, port: int) -> Result:
    """Serve on `host` and `port` until SIGINT or SIGTERM."""
    job = job.resolve_model_name()
    with reserve_port(host, port) if is_embedded() else nullcontext():
        return _serve_until_interrupted(job, host, port)


def _serve_until_interrupted(job: Job, host: str, port: int) -> Result:
    url, config = f"http://{host}:{port}", create_service_config(job, host)
    _warn_of_ignored_settings(job, config)
    try:
        with connect_to_ray(), start_service(job, config, host, port):
            job.service_url_path.write_text(url.replace("0.0.0.0", "127.0.0.1"))
            job.print_result(f"Serving {job.scenario.name} at {url}. Press Ctrl-C to stop.")
            threading.Event().wait()
    except KeyboardInterrupt:
        job.print_log("Stopped.")
    finally:
        job.service_url_path.unlink(missing_ok=True)
    return {"url": url}


def create_service_config(job: Job, host: str) -> ServiceConfig:
    """Return the configuration of the job's service, and compile its kernels if Ray is embedded."""
    from localecb_jobs.runtime.compilation import compile_for_serving
    from localecb_serve.config import service_config

    config = service_config.create_service_config(
        job.home, job.scenario.name, job.settings, job.journal_url, host if is_embedded() else None
    )
    if is_embedded():
        compile_for_serving(job)
    return config


@contextmanager
def start_service(job: Job, config: ServiceConfig, host: str, port: int) -> Iterator[None]:
    """Deploy the service, and enter the block once it is ready. Ray must be running.

    On a joined cluster, the application and its actors are removed on exit.
    """
    import ray
    from ray import serve

    from localecb_serve import application
    from localecb_serve.runtime.named_actors import kill_actors

    logging.getLogger("ray.serve").disabled = True
    name, is_on_cluster = config.scenario.name, not is_embedded()
    store_urls = config.tracking_uri.redacted, config.journal_url.redacted
    application.check_shared_stores(*store_urls, len(ray.nodes()))
    job.print_log("Starting the learner, the shards and the deployments.")
    serve.start(
        proxy_location="EveryNode" if is_on_cluster else "Disabled",
        http_options={"host": host, "port": port},
        logging_config={"log_level": "ERROR"},
    )
    if is_on_cluster:
        application.check_cluster_is_available(name, port)
    try:
        app = application.build_application(config, None if is_on_cluster else (host, port))
        serve.run_many([serve.RunTarget(app, name)], wait_for_applications_running=False)
        application.wait_until_ready(config)
        yield
    finally:
        # An embedded cluster is killed outright: every acknowledged write is in the journal.
        if is_on_cluster:
            serve.delete(name)
            kill_actors(config)


def _warn_of_ignored_settings(job: Job, config: ServiceConfig) -> None:
    requested, served = job.scenario.to_flat_dict(), config.scenario.to_flat_dict()
    # A plug-in's settings are absent from a scenario that does not use the plug-in.
    if ignored_keys := [key for key in job.settings if requested.get(key) != served.get(key)]:
        job.print_log(
            f"These are fixed by training, and keep the version's values: {', '.join(ignored_keys)}"
        )
