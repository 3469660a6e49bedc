"""The configuration with which every actor and replica of one service starts.

Serve stores it in its checkpoint, so it holds no secret. Each process reads keys and passwords
from its own environment at start-up.
"""

import hashlib
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from localecb.errors import InputError
from localecb.filesystem.directories import create_home_directory
from localecb.journal.records import ServingSettings
from localecb.journal.store import Journal
from localecb.model.serialization import read_scenario
from localecb.online.buckets import CHAMPION
from localecb.scenario import Scenario
from localecb.scenario.reference import select_changeable_settings
from localecb.scenario.scenario import redact_url
from localecb.storage.home import migrate_home
from localecb.storage.retention import Retention
from localecb.storage.version_store import VersionStore
from localecb_serve.config.api_keys import ApiKeys
from localecb_serve.config.routing_table import load_routing_table

if TYPE_CHECKING:
    from localecb.storage.registry import Registry

REGISTRY_TIMEOUT_SECONDS = 15.0
"""How long to wait for MLflow before falling back to the saved routing table."""


class StoreUrl(NamedTuple):
    """A store's URL without its credentials, and the environment variable that has them."""

    variable_name: str
    redacted: str
    has_credentials: bool

    @classmethod
    def from_url(cls, variable_name: str, url: str) -> Self:
        """Redact `url`, which other processes will read from `variable_name`."""
        return cls(variable_name, redact_url(url), redact_url(url) != url)

    def resolve_url(self) -> str:
        """Return the full URL. Raises `InputError` if this process lacks its credentials."""
        name = self.variable_name
        url = os.environ.get(name, "")
        if redact_url(url) == self.redacted:
            return url
        if self.has_credentials:
            message = f"set {name} on every node, with the credentials for {self.redacted}"
            raise InputError(message, name)
        return self.redacted


@dataclass(frozen=True)
class ServiceConfig:
    """The settings and stores of one service."""

    scenario: Scenario
    """The champion's scenario at start-up. It fixes the shards, limits and deployments."""
    overrides: dict[str, Any]
    """Settings that are applied to the scenario of every served version."""
    home: Path
    tracking_uri: StoreUrl
    journal_url: StoreUrl
    host: str | None
    """The address on which to listen, or None on a cluster."""

    @property
    def is_on_cluster(self) -> bool:
        """On a cluster the learner may move to another node, so its home is only a cache."""
        return self.host is None

    @property
    def api_keys(self) -> ApiKeys:
        """The keys in this process's environment."""
        return ApiKeys.from_environment(self.host)

    @property
    def actor_prefix(self) -> str:
        """The prefix of actor names. A service with other settings gets separate actors."""
        stores = self.home, self.tracking_uri, self.journal_url
        identity = repr((self.overrides, self.scenario.shards, self.scenario.serving, stores))
        return f"{self.scenario.name}:{hashlib.sha256(identity.encode()).hexdigest()[:8]}:"

    def open_journal(self) -> Journal:
        """Open the journal with this process's credentials."""
        return Journal(self.journal_url.resolve_url(), self.scenario.name)

    def open_registry(self) -> Registry:
        """Open the MLflow registry with this process's credentials."""
        # Replicas import this module, and must not pay for importing MLflow.
        from localecb.storage.registry import Registry

        return Registry(self.home, self.scenario.name, self.tracking_uri.resolve_url())

    def create_retention(self, store: VersionStore) -> Retention:
        """Return the retention policy for the journal and the snapshots of `store`."""
        retention_days = self.scenario.serving.retention_days
        return Retention(store, retention_days, is_local=not self.is_on_cluster)


def create_service_config(
    home: Path, model_name: str, settings: dict[str, Any], journal_url: str, host: str | None
) -> ServiceConfig:
    """Check the API keys, the champion and the journal, and return the service's configuration.

    Those of `settings` that may differ from training become the overrides, and are recorded in
    the journal. `host` is the address on which to listen, or None on a cluster.
    """
    from localecb.storage.registry import get_tracking_uri

    ApiKeys.from_environment(host)
    create_home_directory(home)
    overrides, journal = select_changeable_settings(settings), Journal(journal_url, model_name)
    journal.create_tables()
    scenario = _read_champion_scenario(home, model_name, journal).with_settings(overrides)
    flat_settings = scenario.to_flat_dict()
    validated_overrides = {key: flat_settings[key] for key in overrides}
    if validated_overrides != journal.get_serving_settings():
        journal.append([ServingSettings(validated_overrides)])
    return ServiceConfig(
        scenario,
        overrides,
        home.absolute(),
        StoreUrl.from_url("MLFLOW_TRACKING_URI", get_tracking_uri(home)),
        StoreUrl.from_url("LOCALECB_JOURNAL_URL", journal_url),
        host,
    )


def _read_champion_scenario(home: Path, model_name: str, journal: Journal) -> Scenario:
    """Read the champion's scenario from the registry, and migrate the home.

    If MLflow is down, or the champion is damaged or lacks a ranker plug-in, this returns the
    scenario of the champion that was last served. If none was, it raises the registry's error.
    """
    from localecb.storage.registry import Registry

    champion_scenario: Future[Scenario] = Future()

    def query_registry() -> None:
        try:
            store = VersionStore(home, model_name, journal, lambda: Registry(home, model_name))
            scenario = store.registry.read_scenario(CHAMPION)
            migrate_home(store)
            champion_scenario.set_result(scenario)
        except Exception as error:
            champion_scenario.set_exception(error)

    threading.Thread(target=query_registry, daemon=True).start()
    saved_table = load_routing_table(home, model_name)
    try:
        return champion_scenario.result(REGISTRY_TIMEOUT_SECONDS if saved_table else None)
    except Exception:
        if not saved_table:
            raise
        return read_scenario(Path(saved_table.champion.version.directory))
