"""A service's operations on a home directory, run in this process and without Ray.

A `target` is a version number or an alias.
"""

from localecb.journal.store import Journal, get_default_journal_url
from localecb.model.state import ModelState
from localecb.storage.home import migrate_home
from localecb.storage.registry import Registry
from localecb.storage.retention import Retention
from localecb.storage.version_store import VersionStore


def open_store(home):
    """Return the `VersionStore` of `home`, after creating its journal and migrating it."""
    journal = Journal(get_default_journal_url(home, "localecb"), "localecb")
    journal.create_tables()
    store = VersionStore(home, "localecb", journal, lambda: Registry(home, "localecb"))
    migrate_home(store)
    return store


def get_version(store, target="champion"):
    """Resolve `target`, and fetch that version from the registry."""
    return store.registry.fetch_version(store.registry.resolve_version(str(target)))


def load_current_learner(home, target="champion"):
    """Return the learner of `target` after it has replayed the journal, as in a service."""
    store = open_store(home)
    version = get_version(store, target)
    state = ModelState(store.get_scenario(version))
    learner = store.load_learner(version, state, store.journal.get_exclusions())
    learner.replay_journal(store.journal)
    return learner


def save_snapshot(home, target="champion"):
    """Save a snapshot of `target` at the end of the journal, and return its learner."""
    store, learner = open_store(home), load_current_learner(home, target)
    Retention(store, 30, is_local=True).save_snapshot(get_version(store, target), learner)
    return learner


def enforce_retention(home, *, is_local=True):
    """Run the hourly retention step of a service that serves the champion."""
    store = open_store(home)
    protected_versions = [get_version(store, alias) for alias in store.registry.get_aliases()]
    retention = Retention(store, 30, is_local=is_local)
    retention.enforce_retention([get_version(store)], protected_versions)
