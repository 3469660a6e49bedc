"""Installs ranker plug-ins with pip, outside the environment that runs the tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from localecb.scenario import ranker_registry, scenario

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
EXAMPLE_PACKAGES = [EXAMPLES_DIRECTORY / "affinity", EXAMPLES_DIRECTORY / "two-tower"]
FAULTY_PACKAGE = Path(__file__).parent / "faulty_plugin"


def get_pip_environment(target_directory):
    """Return variables under which pip installs into `target_directory` without a network."""
    return {
        "PIP_TARGET": str(target_directory),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads 0 as "no isolation".
    }


def install_packages(target_directory, packages):
    """Install the source directories `packages` into `target_directory`, and return that."""
    command = [sys.executable, "-m", "pip", "install", "-q", *packages]
    subprocess.run(command, check=True, env=os.environ | get_pip_environment(target_directory))
    return target_directory


@contextlib.contextmanager
def use_plugins(directory):
    """Make the plug-ins in `directory` visible to this process and to those that it starts."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(directory)
            patch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
            _clear_registry_caches()
            yield
    finally:
        _clear_registry_caches()


def _clear_registry_caches():
    ranker_registry._find_entry_points.cache_clear()
    ranker_registry.load_ranker_class.cache_clear()
    scenario._create_sections_model.cache_clear()
