"""A home's registered versions together with its journal."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from localecb.core.coverage import JournalPosition, TimeInterval
from localecb.errors import RankerError
from localecb.journal.store import Journal
from localecb.model.model import Model
from localecb.model.serialization import load_model
from localecb.model.state import ModelState
from localecb.online.buckets import CHAMPION
from localecb.online.learner import Learner
from localecb.pipeline.health import check_rankers
from localecb.release.home import Home
from localecb.scenario import Scenario
from localecb.scenario.reference import select_changeable_settings
from localecb.scenario.scenario import read_settings
from localecb.storage.home import migrate_home
from localecb.storage.version_store import StoredVersion, VersionStore


class ModelVersions:
    """Loads versions for one operation. A `target` is a version number or an alias.

    `end_position` and `exclusions` are read once, so that all steps of the operation see the same
    journal while a service appends to it. Create a new instance for each operation.
    """

    def __init__(self, home: Home) -> None:
        self.home = home

    @cached_property
    def store(self) -> VersionStore:
        """The version store, after migrating a home that an earlier release wrote."""
        home = self.home
        store = VersionStore(
            home.directory, home.scenario.name, home.open_journal(), lambda: home.registry
        )
        migrate_home(store)
        return store

    @property
    def journal(self) -> Journal:
        """The home's journal."""
        return self.store.journal

    @cached_property
    def end_position(self) -> JournalPosition:
        """The journal's last offset, and the timestamp up to which reward windows have expired."""
        now = self.journal.get_time()
        offset = self.journal.get_totals().offset
        return JournalPosition(offset, max(now, self.journal.get_position(offset).timestamp or 0.0))

    @cached_property
    def exclusions(self) -> tuple[TimeInterval, ...]:
        """The intervals that `rollback --leave-out` has excluded."""
        return self.journal.get_exclusions()

    def fetch_version(self, target: str) -> StoredVersion:
        """Return the stored version, and download its files if the registry is remote."""
        registry = self.home.registry
        return registry.fetch_version(registry.resolve_version(target))

    def get_scenario(self, target: str = CHAMPION) -> Scenario:
        """Return a version's scenario as it is served, with the home's changeable settings."""
        return self.home.registry.read_scenario(target).with_settings(self._get_overrides())

    def get_journal_scenario(self) -> Scenario:
        """Return the champion's scenario for reading the journal, even if a plug-in is missing.

        In that case the rankers' settings, which a journal reader does not use, are the defaults.
        """
        try:
            return self.get_scenario()
        except RankerError:
            registry = self.home.registry
            manifest = registry.read_manifest(registry.resolve_version(CHAMPION))
            settings = read_settings(None, changes=manifest["scenario"]) | self._get_overrides()
            return Scenario().with_settings(
                {key: value for key, value in settings.items() if not _is_ranker_setting(key)}
            )

    def load_trained_model(self, target: str) -> Model:
        """Load a version as it was registered, without replaying the journal."""
        directory = Path(self.fetch_version(target).directory)
        return load_model(directory, ModelState(self.get_scenario(target)))

    def load_learner(self, target: str, end_offset: float = math.inf) -> Learner:
        """Load the state that a service would have for a version at journal offset `end_offset`."""
        state = ModelState(self.get_scenario(target))
        version = self.fetch_version(target)
        learner = self.store.load_learner(version, state, self.exclusions, end_offset)
        learner.replay_journal(self.journal, end_offset)
        return learner

    def check_plugins(self, version: str) -> None:
        """Raise `RankerError` if a ranker plug-in of `version` is not installed or raises.

        For a version with only built-in rankers, this reads the manifest and nothing else.
        """
        try:
            if self.home.registry.read_scenario(version).plugin_names:
                check_rankers(self.load_trained_model(version))
        except RankerError as error:
            raise RankerError(
                f"version {version} cannot be served: {error}", error.field
            ) from error

    def _get_overrides(self) -> dict[str, Any]:
        return self.journal.get_serving_settings() | select_changeable_settings(self.home.settings)


def _is_ranker_setting(key: str) -> bool:
    is_in_ranker_section = key.partition(".")[0] not in Scenario.model_fields
    return is_in_ranker_section or key.startswith(("ensemble.weights.", "serving.replicas."))
