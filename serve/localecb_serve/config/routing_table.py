"""The versions that a service runs, and the copy of the last working table in its home.

`served.json` stores these tuples as JSON arrays, so the order of their fields must not change.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from localecb.core.coverage import TimeInterval
from localecb.journal.records import ExperimentBucket
from localecb.storage.version_store import StoredVersion


class VersionSpec(NamedTuple):
    """A version and how it reads the journal. Equal specs share one version worker."""

    version: StoredVersion
    learns: bool = True
    """If false, the version applies catalogue and profile changes, but no feedback."""
    exclusions: tuple[TimeInterval, ...] = ()
    """The intervals whose traffic it does not learn."""


class RoutingTable(NamedTuple):
    """The registry's aliases and traffic buckets, resolved to versions."""

    champion: VersionSpec
    buckets: list[tuple[ExperimentBucket, VersionSpec | None]]
    """The buckets that get traffic, each with its version, which is None for a holdout."""
    protected: list[VersionSpec]
    """The versions for which the journal is retained, whether or not they get traffic."""

    @property
    def served_specs(self) -> set[VersionSpec]:
        """The versions that must be loaded to serve this table."""
        return {self.champion, *(spec for _, spec in self.buckets if spec)}

    def map_directories(self, transform: Callable[[Path], Path]) -> RoutingTable:
        """Return a copy with `transform` applied to the directory of every version."""

        def map_spec(spec: VersionSpec) -> VersionSpec:
            directory = str(transform(Path(spec.version.directory)))
            return spec._replace(version=spec.version._replace(directory=directory))

        buckets = [(bucket, spec and map_spec(spec)) for bucket, spec in self.buckets]
        return RoutingTable(map_spec(self.champion), buckets, list(map(map_spec, self.protected)))


def save_routing_table(table: RoutingTable, home: Path, model_name: str) -> None:
    """Write `table` atomically. Directories inside `home` are relative, so that it can be moved."""
    path = _get_table_path(home, model_name)
    table = table.map_directories(lambda d: d.relative_to(home) if d.is_relative_to(home) else d)
    # A full disk must not stop the service.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_bytes(msgspec.json.encode(table))
        path.with_suffix(".new").replace(path)


def load_routing_table(home: Path, model_name: str) -> RoutingTable | None:
    """Return the saved table with absolute directories, or None if it is missing or invalid."""
    path = _get_table_path(home, model_name)
    try:
        table = msgspec.json.decode(path.read_bytes(), type=RoutingTable)
    except OSError, msgspec.DecodeError:
        return None
    return table.map_directories(home.absolute().joinpath)


def _get_table_path(home: Path, model_name: str) -> Path:
    return home / "snapshots" / model_name / "served.json"
