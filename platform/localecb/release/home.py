"""A home: the model registry and the journal of one scenario, and the settings of a job."""

import os
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localecb.errors import InputError
from localecb.filesystem.directories import create_home_directory, get_home_directory
from localecb.release.hooks import Hooks
from localecb.scenario import Scenario
from localecb.scenario.scenario import read_settings

if TYPE_CHECKING:
    from localecb.journal.store import Journal
    from localecb.storage.registry import Registry


@dataclass(eq=False, repr=False)
class Home:
    """Access to one scenario's stores. Each is opened, and its library imported, on first use."""

    directory: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """Values by dotted setting name, as `--scenario` and `--set` give them."""
    hooks: Hooks = field(default_factory=Hooks)
    journal_url: str | None = None
    """Overrides both `$LOCALECB_JOURNAL_URL` and the journal in `directory`."""

    @cached_property
    def scenario(self) -> Scenario:
        """The default scenario with `settings`. An invalid setting raises `InputError`."""
        return Scenario().with_settings(self.settings)

    @cached_property
    def registry(self) -> Registry:
        """The MLflow registry at `$MLFLOW_TRACKING_URI`, or else in `directory`."""
        from localecb.storage.registry import Registry

        self._check_store_is_persistent("MLFLOW_TRACKING_URI")
        return Registry(self.directory, self.scenario.name)

    def with_hooks(self, hooks: Hooks) -> Home:
        """Return a copy that calls `hooks`, and shares the registry if that is already open."""
        home = copy(self)
        home.hooks = hooks
        return home

    def find_only_model_name(self) -> str | None:
        """Return the name of the only registered model, if it should replace the default name.

        It should not if `settings` has a name, if a service has run under the default name, or if
        the registry is external, since other homes may share that.
        """
        has_snapshots = (self.directory / "snapshots" / self.scenario.name).exists()
        if "name" in self.settings or has_snapshots or os.environ.get("MLFLOW_TRACKING_URI"):
            return None
        names = [model.name for model in self.registry.client.search_registered_models()]
        return names[0] if len(names) == 1 else None

    def get_journal_url(self) -> str:
        """Return the journal's database URL."""
        from localecb.journal.store import get_journal_url

        if self.journal_url:
            return self.journal_url
        self._check_store_is_persistent("LOCALECB_JOURNAL_URL")
        return get_journal_url(self.directory, self.scenario.name)

    def has_journal(self) -> bool:
        """Return whether an external journal is configured, or `directory` has a journal file."""
        path = self.directory / f"{self.scenario.name}.journal.db"
        return bool(os.environ.get("LOCALECB_JOURNAL_URL")) or path.exists()

    def open_journal(self) -> Journal:
        """Open the journal, and create `directory` and the journal's tables if they are missing."""
        from localecb.journal.store import Journal

        create_home_directory(self.directory)
        journal = Journal(self.get_journal_url(), self.scenario.name)
        journal.create_tables()
        return journal

    def _check_store_is_persistent(self, variable: str) -> None:
        """A Ray job starts in a temporary directory, where a relative home would be lost."""
        is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        if is_ray_job and not (os.environ.get(variable) or self.directory.is_absolute()):
            raise InputError(f"a Ray job needs {variable}, or an absolute --home", variable)


def open_home(
    directory: str | Path | None = None,
    *,
    scenario: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    hooks: Hooks | None = None,
) -> Home:
    """Open a home as the commands do with `--home`, `--scenario` and `--set`.

    `directory` defaults to `$LOCALECB_HOME`, or else `.localecb`. `scenario` is a YAML file or a
    preset, and `settings` overrides its values by dotted name. If neither has a `name` and the home
    has one registered model, that model is used. Raises `InputError` for an invalid setting.
    """
    merged_settings = read_settings(scenario, changes=settings or {})
    home = Home(get_home_directory(directory), merged_settings, hooks or Hooks())
    name = home.find_only_model_name()
    return home if name is None else replace(home, settings=merged_settings | {"name": name})
