"""The desired routing table, polled from the registry, and the routes that replicas receive."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from localecb.core.coverage import TimeInterval
from localecb.journal.store import JournalError
from localecb.online.buckets import CHALLENGER, CHAMPION, PREVIOUS
from localecb.online.experiments import resolve_buckets
from localecb.storage.version_store import StoredVersion, VersionStore
from localecb_serve.config.routing_table import (
    RoutingTable,
    VersionSpec,
    load_routing_table,
    save_routing_table,
)
from localecb_serve.config.service_config import REGISTRY_TIMEOUT_SECONDS, ServiceConfig

logger = logging.getLogger(__name__)


class Route(NamedTuple):
    """A bucket's share of traffic, and the version worker whose model serves it.

    A holdout uses the champion's model, but only to find the eligible items.
    """

    bucket: str
    share: float
    instance_id: str
    version: str
    is_holdout: bool
    learns: bool
    experiment_id: str | None = None
    salt: str = ""
    """The experiment's salt for hashing users into buckets."""

    @property
    def ranking_version(self) -> str | None:
        """The version that orders the items, or None for a holdout."""
        return None if self.is_holdout else self.version


def describe_routes(routes: list[Route]) -> dict[str, Any]:
    """Return the status fields `model_version` and `versions`. The champion's route is first."""
    champion_route, *bucket_routes = routes
    versions = [
        {"bucket": r.bucket, "share": r.share, "version": r.ranking_version, "learns": r.learns}
        for r in bucket_routes
    ]
    return {"model_version": champion_route.version, "versions": versions}


class RegistryWatcher:
    """Polls the registry. While it is down, the last table stays in effect, even after a restart.

    It reads no version's scenario, so a missing ranker plug-in fails only that version's worker.
    """

    def __init__(self, config: ServiceConfig, store: VersionStore) -> None:
        self._config, self._store = config, store
        self._fetched_versions: dict[str, StoredVersion] = {}
        self._exclusions: tuple[TimeInterval, ...] = ()
        self.last_working_table = load_routing_table(config.home, config.scenario.name)
        self._registry_table: RoutingTable | None = None
        self._reachable_until = time.monotonic() + REGISTRY_TIMEOUT_SECONDS

    @property
    def is_reachable(self) -> bool:
        """False after an error, and also after a timeout, since MLflow retries for minutes."""
        return time.monotonic() < self._reachable_until

    @property
    def desired_table(self) -> RoutingTable | None:
        """The table last read from the registry or, if no read has succeeded, the saved one.

        It is None while the first read is in progress and has not timed out.
        """
        return self._registry_table or (None if self.is_reachable else self.last_working_table)

    def refresh(self) -> None:
        """Read the registry once. An error marks it as unreachable, and is not raised."""
        try:
            self._registry_table = self._read_table()
            self._reachable_until = time.monotonic() + REGISTRY_TIMEOUT_SECONDS
        except Exception as error:  # MLflow's stores raise errors of many libraries.
            if self.is_reachable:
                logger.warning("MLflow is unavailable: %s", type(error).__name__)
            self._reachable_until = 0.0

    def record_working_table(self, table: RoutingTable) -> None:
        """Save `table`, whose versions have all loaded, as the fallback."""
        if table != self.last_working_table:
            self.last_working_table = table
            save_routing_table(table, self._config.home, self._config.scenario.name)

    def _read_table(self) -> RoutingTable:
        registry, versions = self._store.registry, self._fetched_versions
        aliases, traffic_buckets = registry.get_routing()
        # Read after the aliases: a rollback records its exclusion before it moves the alias.
        with suppress(JournalError):
            self._exclusions = self._store.journal.get_exclusions()

        def get_spec(number: str, learns: bool = True) -> VersionSpec:
            if number not in versions or not Path(versions[number].directory).exists():
                versions[number] = registry.fetch_version(number)
            return VersionSpec(versions[number], learns, self._exclusions if learns else ())

        buckets = [
            (bucket, get_spec(bucket.version, bucket.learns) if bucket.version else None)
            for bucket in resolve_buckets(traffic_buckets, aliases)
        ]
        protected = [get_spec(aliases[a]) for a in (CHAMPION, CHALLENGER, PREVIOUS) if a in aliases]
        return RoutingTable(get_spec(aliases[CHAMPION]), buckets, protected)
