"""The learner's hourly maintenance: erasure, and retention of the journal and of local files."""

from collections.abc import Collection

from localecb.journal.compaction import compact_journal
from localecb.storage.erasure import erase_from_home
from localecb.storage.version_store import VersionStore
from localecb_serve.config.routing_table import VersionSpec
from localecb_serve.config.service_config import ServiceConfig


def run_maintenance(
    config: ServiceConfig,
    store: VersionStore,
    served_specs: Collection[VersionSpec],
    protected_specs: Collection[VersionSpec],
) -> None:
    """Remove erased users from the journal and the home, and then enforce retention.

    The batches and snapshots that `served_specs` and `protected_specs` need are retained.
    """
    compact_journal(store.journal)
    erase_from_home(store, config.scenario)
    config.create_retention(store).enforce_retention(
        [spec.version for spec in served_specs if spec.learns],
        [spec.version for spec in protected_specs],
        [spec.version for spec in served_specs if not spec.learns],
    )
