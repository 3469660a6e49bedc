"""Subprocesses for tests: the `localecb` command, a service, PostgreSQL and other servers."""

import contextlib
import glob
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from localecb_serve.client import Client
from localecb_serve.http import server as http_server

LOCALECB_COMMAND = [sys.executable, "-m", "localecb_jobs"]

_reserved_sockets = []


def reserve_port():
    """Return an unused loopback port, which stays reserved until this process exits.

    Otherwise another test's Ray could be assigned the port before the server listens on it.
    """
    _reserved_sockets.append(http_server.reserve_port("127.0.0.1", 0))
    return _reserved_sockets[-1].getsockname()[1]


def wait_until(condition, timeout_seconds=60, description="a condition", poll_seconds=0.05):
    """Poll `condition` and return its first truthy value. Fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_seconds} s for {description}"
        time.sleep(poll_seconds)
    return value


def run_localecb(*arguments, expected_exit_code=0, env=None):
    """Run `localecb --json` in a new process, with `env` added, and return its parsed output."""
    command = [*LOCALECB_COMMAND, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert result.returncode == expected_exit_code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return json.loads(result.stdout)


def require_programs(*programs):
    """Return a mark that skips a test unless all of `programs` are on the PATH."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {', '.join(missing)}")


@contextlib.contextmanager
def run_server(command, env=None, **variables):
    """Yield a process that runs `command`, and kill it and its descendants on exit.

    `env` and `variables` are added to its environment. If the block raises, the end of the
    process's output is printed.
    """
    with tempfile.TemporaryFile("a+") as log_file:
        environment = os.environ | (env or {}) | variables
        process = psutil.Popen(
            shlex.split(command), stdout=log_file, stderr=log_file, env=environment
        )
        try:
            yield process
        except Exception:
            log_file.seek(0)
            print(command, log_file.read()[-3000:], sep="\n")
            raise
        finally:
            _kill_process_tree(process)


def _kill_process_tree(root):
    if root.poll() is None:
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()
        wait_until(lambda: not any(map(is_alive, processes)), description="the processes to exit")


def find_child_processes(root, title):
    """Return the descendants of the process `root` whose command line contains `title`."""
    matches = []
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                matches.append(process)
    return matches


def is_alive(process):
    """Return whether `process` is running and is not a zombie."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Service:
    """`localecb serve` in a subprocess. Each of `settings` is a `NAME=VALUE` for `--set`.

    As a context manager, it starts the service, waits until it is ready, and kills it on exit.
    """

    def __init__(self, home, *settings, env=None):
        self.home, self.port = Path(home), reserve_port()
        self.url, self.env = f"http://127.0.0.1:{self.port}", env or {}
        self.setting_arguments = [word for setting in settings for word in ("--set", setting)]
        self.log_file = tempfile.NamedTemporaryFile("a+", prefix="localecb-service-")  # noqa: SIM115
        self.client = Client(self.url, self.env.get("LOCALECB_ADMIN_KEY"), retries=0)

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.push(self.start().__exit__)
            self.wait_until_ready()
            cleanup.pop_all()
        return self

    def __exit__(self, exception_type, *_):
        if exception_type:
            print(self.output[-6000:])
        self.kill()

    @property
    def output(self):
        """The standard output and standard error of all runs so far."""
        return Path(self.log_file.name).read_text()

    def start(self):
        """Start the process in a new session, and return `self` without waiting."""
        arguments = ["--home", self.home, "--port", str(self.port), *self.setting_arguments]
        self.process = psutil.Popen(
            [*LOCALECB_COMMAND, "serve", *arguments],
            stdout=self.log_file,
            stderr=self.log_file,
            env=os.environ | self.env,
            start_new_session=True,
        )
        return self

    def wait_until_ready(self):
        """Wait until `/readyz` succeeds and the service is not degraded, and return `self`."""

        def is_ready():
            assert self.process.poll() is None, self.output
            with contextlib.suppress(httpx.TransportError):
                return (
                    httpx.get(f"{self.url}/readyz").is_success
                    and not self.client.status()["degraded"]
                )

        wait_until(is_ready, 240, "the service")
        return self

    def find_processes(self, title=""):
        """Return the service's descendant processes whose command line contains `title`."""
        return find_child_processes(self.process, title)

    def wait_until_learned(self, timeout_seconds=60):
        """Wait until every decision has been learned, and return the service's status."""

        def get_status_if_idle():
            status = self.client.status()
            is_busy = status["degraded"] or status["pending"] or status["lag"]["batches"]
            return None if is_busy else status

        return wait_until(get_status_if_idle, timeout_seconds, "the learner")

    def interrupt(self):
        """Send SIGINT, as Ctrl-C does. Returns the exit code and the processes still alive."""
        descendants = self.find_processes()
        os.killpg(self.process.pid, signal.SIGINT)
        exit_code = self.process.wait(60)
        return exit_code, [process for process in descendants if is_alive(process)]

    def kill(self):
        """Kill the process and all its descendants."""
        _kill_process_tree(self.process)


class Postgres:
    """A temporary PostgreSQL server, which runs inside a `with` block.

    `bin_directory` is None if PostgreSQL is not installed. PostgreSQL does not run as root, so
    root runs it as the user `postgres`.
    """

    def __init__(self, host="127.0.0.1"):
        initdb_paths = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))  # noqa: PTH207
        initdb_path = initdb_paths[-1] if initdb_paths else shutil.which("initdb")
        self.bin_directory = initdb_path and Path(initdb_path).parent
        self.user = "postgres" if os.geteuid() == 0 else None
        self.host, self.port = host, reserve_port()
        self.url = f"postgresql://localecb@{host}:{self.port}/postgres"

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="localecb-postgres-"))
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run_program("initdb", "-U", "localecb", "-A", "trust", "--no-sync")
        (self.directory / "data/pg_hba.conf").write_text("host all all samenet trust\n")
        self.start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self.directory)

    def start(self):
        """Start the server, and wait until it accepts connections."""
        options = f"-p {self.port} -h {self.host} -k {self.directory}"
        self._run_program("pg_ctl", "start", "-w", "-o", options, "-l", self.directory / "log")

    def crash(self):
        """Stop the server without a clean shutdown, so that `start` runs crash recovery."""
        self._run_program("pg_ctl", "stop", "-w", "-m", "immediate")

    def _run_program(self, program, *arguments):
        command = [self.bin_directory / program, "-D", self.directory / "data", *arguments]
        subprocess.run(command, check=True, capture_output=True, user=self.user, cwd=self.directory)
