"""`--submit`: run a command as a Ray job, stream its log, and return its exit code."""

import asyncio
import json
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlsplit

from localecb.errors import InputError
from localecb.scenario.scenario import read_settings
from localecb_jobs.cli.parsing import Invocation

_MAX_UPLOAD_BYTES = 100 * 10**6
_PATH_OPTIONS = ("log", "other_interfaces", "scenario", "space")
_PATH_SETTINGS = (
    *("items.path", "users.path", "interfaces.links"),
    *("embeddings.items", "embeddings.users", "augment.warm_start"),
)
_STORE_VARIABLES = ("MLFLOW_TRACKING_URI", "LOCALECB_JOURNAL_URL")


def submit_job(
    invocation: Invocation, arguments: Sequence[str], text_output: TextIO
) -> tuple[Any, int]:
    """Run the command line `arguments` as a Ray job, and stream its log to `text_output`.

    Returns the job's JSON document, or None if it printed none, and its exit code. Raises
    `InputError` if the output would be written to the job's temporary working directory, and
    `ConnectionError` if Ray rejects the job or does not run it to completion.
    """
    output = invocation.options.get("output")
    if "://" not in (output or "") and (output or invocation.command_name == "augment"):
        raise InputError(
            "a Ray job cannot write to this machine's disk; "
            f"--output must be an object-store URI, not {output or 'the home'}",
            "output",
        )
    with tempfile.TemporaryDirectory() as working_directory:
        job_arguments = _stage_local_files(
            [token for token in arguments if token != "--submit"],
            invocation,
            Path(working_directory),
        )
        entrypoint = " ".join([*_format_store_defaults(), "localecb", shlex.join(job_arguments)])
        client = _create_client()
        try:
            job_id = client.submit_job(
                entrypoint=entrypoint, runtime_env={"working_dir": working_directory}
            )
        except RuntimeError as error:
            raise ConnectionError(f"Ray rejected the job: {error}") from None
    print(f"Submitted {job_id} to {client.get_address()}", file=sys.stderr)
    try:
        asyncio.run(_stream_logs(client, job_id, text_output))
    except KeyboardInterrupt:
        client.stop_job(job_id)
        raise
    job_info = client.get_job_info(job_id)
    if job_info.driver_exit_code is None:
        raise ConnectionError(f"job {job_id} did not run to completion: {job_info.message}")
    documents = re.findall(r"^\{$.*?^\}$", client.get_job_logs(job_id), re.MULTILINE | re.DOTALL)
    return json.loads(documents[-1]) if documents else None, job_info.driver_exit_code


def _create_client() -> Any:
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    try:
        return JobSubmissionClient(os.environ.get("RAY_ADDRESS") or "http://127.0.0.1:8265")
    except (OSError, AuthenticationError) as error:
        advice = "set RAY_ADDRESS to the dashboard's URL, and any RAY_AUTH_MODE and RAY_AUTH_TOKEN"
        raise InputError(f"cannot submit ({advice}): {error}", "RAY_ADDRESS") from None


async def _stream_logs(client: Any, job_id: str, text_output: TextIO) -> None:
    """Copy the job's log to `text_output`, and wait until the job has ended."""
    async for text in client.tail_job_logs(job_id):
        print(text, end="", file=text_output, flush=True)
    while not client.get_job_status(job_id).is_terminal():
        await asyncio.sleep(0.5)


def _format_store_defaults() -> list[str]:
    """Return shell assignments that default the cluster's store URLs to this process's.

    A job's command line is public, so a URL with a password or a query string is omitted.
    """
    urls = {name: urlsplit(os.environ.get(name, "")) for name in _STORE_VARIABLES}
    return [
        f"{name}=${{{name}:-{shlex.quote(url.geturl())}}}"
        for name, url in urls.items()
        if url.hostname and not (url.password or url.query)
    ]


def _stage_local_files(
    arguments: list[str], invocation: Invocation, working_directory: Path
) -> list[str]:
    """Copy the local files that the options and settings refer to into `working_directory`.

    Returns `arguments`, rewritten to refer to the copies.
    """
    common = invocation.common
    options = invocation.options | {"scenario": common.scenario}
    for option in _PATH_OPTIONS:
        if (location := options.get(option)) and _is_local_path(option, location):
            staged_path = _copy_for_upload(Path(location), working_directory / option)
            flag = f"--{option.replace('_', '-')}="
            replacements = {location: staged_path, flag + location: flag + staged_path}
            arguments = [replacements.get(token, token) for token in arguments]
    is_remote = "://" in (common.scenario or "")
    settings = read_settings(None if is_remote else common.scenario, common.overrides or [])
    log_directory = Path(options.get("log") or "").parent
    for key in _PATH_SETTINGS:
        location = settings.get(key)
        paths = (Path(location), log_directory / location) if location else ()
        if path := next(filter(Path.exists, paths), None):
            staged_path = _copy_for_upload(path, working_directory / key)
            arguments += ["--set", f"{key}={json.dumps(staged_path)}"]
    return arguments


def _is_local_path(option: str, location: str) -> bool:
    """Whether `location`, the value of `option`, is a path on this machine.

    A log may be a directory. A scenario or a space may not, so that a directory with the name of
    a preset does not shadow the preset.
    """
    path = Path(location)
    return path.is_file() if option in ("scenario", "space") else path.exists()


def _copy_for_upload(path: Path, directory: Path) -> str:
    """Copy `path` into the new `directory`, and return its path from that directory's parent."""
    if sum(file.stat().st_size for file in (path, *path.rglob("*"))) > _MAX_UPLOAD_BYTES:
        raise InputError(f"{path} is over 100 MB; put it in object storage, and give its URI")
    directory.mkdir()
    destination = directory / path.resolve().name
    if path.is_dir():
        shutil.copytree(path, destination)
    else:
        shutil.copy(path, destination)
    return str(destination.relative_to(directory.parent))
