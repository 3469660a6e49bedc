"""The entry point for `serve deploy` and KubeRay, which take its arguments from a config file."""

import logging
from pathlib import Path
from time import sleep
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict
from ray import serve

from localecb.errors import InputError
from localecb.filesystem.directories import get_home_directory
from localecb.journal.store import get_journal_url
from localecb.online.buckets import CHAMPION
from localecb.scenario import Scenario
from localecb.scenario.scenario import read_settings
from localecb.storage.registry import Registry, get_tracking_uri
from localecb_serve.application import build_application, check_shared_stores
from localecb_serve.config.routing_table import load_routing_table
from localecb_serve.config.service_config import ServiceConfig, create_service_config

logger = logging.getLogger("ray.serve")
_RETRY_SECONDS = 5.0


class Arguments(BaseModel):
    """The equivalents of `localecb serve`'s `--scenario`, `--set` and `--home`."""

    model_config = ConfigDict(extra="forbid")

    scenario: str | None = None
    set: dict[str, Any] = {}
    home: Path | None = None


def build(arguments: Arguments) -> serve.Application:
    """Return the Serve application, after waiting until its model has a champion."""
    settings = read_settings(arguments.scenario, changes=arguments.set)
    model_name, home = Scenario().with_settings(settings).name, get_home_directory(arguments.home)
    journal_url = get_journal_url(home, model_name)
    check_shared_stores(get_tracking_uri(home), journal_url, len(ray.nodes()))
    return build_application(_wait_for_config(home, model_name, settings, journal_url))


def _wait_for_config(
    home: Path, model_name: str, settings: dict[str, Any], journal_url: str
) -> ServiceConfig:
    """Wait for a champion, MLflow and the journal, since Serve never retries a failed build."""
    while True:
        try:
            saved_table = load_routing_table(home, model_name)
            if saved_table or CHAMPION in Registry(home, model_name).get_aliases():
                return create_service_config(home, model_name, settings, journal_url, host=None)
            logger.warning("Waiting for a version of %r: run `localecb train`.", model_name)
        except InputError:
            raise
        except Exception as error:  # MLflow's stores raise errors of many libraries.
            logger.warning("Waiting for MLflow and the journal: %s", type(error).__name__)
        sleep(_RETRY_SECONDS)
