"""The `localecb` entry point: parses the command line, runs the job and reports its outcome."""

import contextlib
import gc
import json
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

from typer import TyperException
from typer.main import get_command

from localecb.errors import InputError, PromotionRejectedError
from localecb_jobs.cli.commands import app
from localecb_jobs.cli.parsing import Invocation

EXIT_FAILURE, EXIT_BAD_INPUT, EXIT_REJECTED, EXIT_INTERRUPTED = 1, 2, 3, 130
_STORE_ERROR_MODULES = ("mlflow.exceptions", "sqlalchemy.exc")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (default `sys.argv[1:]`), and return its exit code.

    Raises `SystemExit` after printing help or a usage error.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    invocation = parse_arguments(arguments)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    # At the default threshold, importing MLflow and PyTorch costs a second of full collections.
    gc.set_threshold(50_000)
    warnings.simplefilter("ignore", FutureWarning)
    prints_json = invocation.common.prints_json
    text_output = sys.stderr if prints_json else sys.stdout
    try:
        # Output that libraries print must not mix with the JSON document.
        with contextlib.redirect_stdout(sys.stderr):
            result, exit_code = _run_invocation(invocation, arguments, text_output)
    except PromotionRejectedError as rejection:
        print(f"Refused: {rejection}", file=sys.stderr)
        result, exit_code = rejection.result, EXIT_REJECTED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if not _is_expected_error(error):
            raise
        print(f"Error: {error}", file=sys.stderr)
        field = getattr(error, "field", None)
        result = {"error": {"code": "invalid", "field": field, "message": str(error)}}
        exit_code = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE
    if prints_json:
        print(json.dumps(result, indent=2))
    return exit_code


def parse_arguments(arguments: Sequence[str]) -> Invocation:
    """Parse a command line. Raises `SystemExit`, with 0 after help and 2 after a usage error."""
    try:
        parsed = get_command(app).main(arguments, "localecb", standalone_mode=False)
    except TyperException as error:
        error.show()  # type: ignore[attr-defined]  # Defined by Typer's private subclasses.
        raise SystemExit(error.exit_code) from None
    if not isinstance(parsed, Invocation):
        raise SystemExit(parsed)
    return parsed


def _run_invocation(
    invocation: Invocation, arguments: Sequence[str], text_output: TextIO
) -> tuple[Any, int]:
    """Run the command in this process or as a Ray job. Return its JSON document and exit code."""
    common = invocation.common
    if common.submits:
        from localecb_jobs.cli.submit import submit_job

        return submit_job(invocation, arguments, text_output)

    from localecb.filesystem.directories import get_home_directory
    from localecb.scenario.scenario import read_settings
    from localecb_jobs.runtime.context import Job, create_plain_console

    job = Job(
        get_home_directory(common.home),
        read_settings(common.scenario, common.overrides or []),
        create_plain_console(text_output),
    )
    job.scenario  # noqa: B018 - Validates the settings before any work begins.
    return invocation.handler(job, **invocation.options), 0


def _is_expected_error(error: Exception) -> bool:
    """Whether `error` is bad input or an unreachable file, database or server, and not a bug."""
    return isinstance(error, InputError | OSError) or type(error).__module__ in _STORE_ERROR_MODULES
