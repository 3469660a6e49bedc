"""Training the version that retraining proposes: the champion refitted, or a rebuilt model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from localecb.core.types import ItemStatus
from localecb.filesystem.directories import create_temp_directory
from localecb.filesystem.paths import find_files, parse_location
from localecb.logs.side_tables import read_item_table, read_user_table
from localecb.model.model import Model
from localecb.online.buckets import CHAMPION
from localecb.online.learner import Learner
from localecb.online.reconciliation import (
    JournalChanges,
    read_journal_changes,
    set_item_attributes,
    set_profiles,
)
from localecb.pipeline import refitting
from localecb.release.export import write_parquet_log
from localecb.release.loading import load_log
from localecb.release.training import fit_model, register_model
from localecb.release.versions import ModelVersions
from localecb.scenario import Scenario
from localecb.scenario.reference import select_changeable_settings
from localecb.storage.version_store import SNAPSHOT_OF_TAG

_INPUT_SETTING_PREFIXES = (
    *("name", "files.", "columns.", "items.path", "items.id", "users.", "interfaces."),
    *("replay.", "augment."),
)
"""Settings that, like the serving settings, can change without invalidating the learned state."""
_ENCODING_SETTINGS = ("columns.context", "columns.numeric")
"""The exceptions to `_INPUT_SETTING_PREFIXES`: they change how a context is encoded."""


def train_candidate(
    versions: ModelVersions,
    log: str | None,
    log_digest: str | None,
    end_offset: int,
    tags: Mapping[str, str],
) -> str | None:
    """Register a version with `tags` that has learned the journal up to `end_offset`.

    The champion is refitted, unless `log` is new to it or a setting invalidates its state. A model
    is then rebuilt from `log` and the journal. Returns the version number, or None if a rebuild has
    no rows to train on.
    """
    home, registry, journal = versions.home, versions.home.registry, versions.journal
    champion_version = registry.resolve_version(CHAMPION)
    base_version = registry.get_version_tags(champion_version).get(SNAPSHOT_OF_TAG)
    champion_tags = registry.get_version_tags(base_version or champion_version)
    champion_scenario = registry.read_scenario(champion_version)
    scenario = _apply_settings(champion_scenario, home.settings, has_log=bool(log))
    champion = versions.load_learner(champion_version, end_offset)
    changes = read_journal_changes(journal, versions.end_position)
    champion.learn_block()
    erased_user_ids = {
        user_id for user_id, position in changes.erasures.items() if position.offset > end_offset
    }
    for user_id in erased_user_ids:
        champion.model.state.erase_user(user_id)

    is_log_new = log_digest not in (None, champion_tags.get("data digest"))
    with registry.start_run("train on the journal"):
        if not is_log_new and not _requires_rebuild(champion_scenario, scenario):
            champion.record_coverage(journal)
            model = champion.model
            model.scenario = scenario
            _apply_side_tables(model, changes, log)
            refitting.refit_embeddings(model)
            data_tags = {name: champion_tags.get(name, "") for name in ("data", "data digest")}
            description = f"Version {champion_version}, refitted on the journal"
        else:
            with create_temp_directory(home.directory) as temp_directory:
                export_path, end = (
                    temp_directory / "journal.parquet",
                    journal.get_position(end_offset),
                )
                if not (log or write_parquet_log(versions, end, export_path)):
                    return None
                rebuild_home = replace(home, settings=scenario.to_flat_dict())
                data = load_log(rebuild_home, log or str(export_path), changes)
            model = fit_model(home, data, champion.model)
            refitting.copy_catalogue(champion.model, model)
            if log:
                _learn_journal(model, versions, end_offset)
            refitting.copy_histories(champion.model, model, erased_user_ids, champion.join.now)
            if log:
                refitting.refit_embeddings(model)
            else:
                refitting.copy_ensemble(champion.model, model, champion.join.now)
            data_tags = {"data": data.name, "data digest": data.digest}
            source = f"{data.name}, and on the journal" if log else "the journal"
            description = f"Trained on {len(data.log):,} rows of {source}"
        description += f" up to offset {end_offset:,}."
        return register_model(home, model, description, data_tags | dict(tags))


def _apply_settings(
    champion_scenario: Scenario, settings: Mapping[str, Any], *, has_log: bool
) -> Scenario:
    """Return `champion_scenario` with `settings`, except null values and the `release` section.

    A null in a scenario file keeps the inferred value. The `release` settings apply to this run's
    gate, and must not be inherited by the next run's.
    """
    overrides = {
        key: value
        for key, value in settings.items()
        if value is not None and not key.startswith("release.")
    }
    scenario = champion_scenario.with_settings(overrides)
    if has_log:
        return scenario
    # The champion's side tables may be relative to a log, which this run does not have.
    table_paths = {"items.path": scenario.items.path, "users.path": scenario.users.path}
    champion_settings = champion_scenario.to_flat_dict()
    missing_keys = [
        key
        for key, path in table_paths.items()
        if path and path == champion_settings[key] and not parse_location(path).exists()
    ]
    return scenario.with_settings(dict.fromkeys(missing_keys))


def _requires_rebuild(champion_scenario: Scenario, scenario: Scenario) -> bool:
    """Return whether `scenario` changes a setting on which the champion's learned state depends."""
    if scenario.plugin_names != champion_scenario.plugin_names:
        return True
    champion_settings = champion_scenario.to_flat_dict()
    changed_settings = {
        key: value
        for key, value in scenario.to_flat_dict().items()
        if key not in champion_settings or value != champion_settings[key]
    }
    return any(
        key in _ENCODING_SETTINGS or not key.startswith(_INPUT_SETTING_PREFIXES)
        for key in changed_settings.keys() - select_changeable_settings(changed_settings).keys()
    )


def _apply_side_tables(model: Model, changes: JournalChanges, log: str | None) -> None:
    """Apply each row of `items.path` and `users.path`, unless `changes` has a newer update."""
    scenario, log_file = model.scenario, find_files(log)[0] if log else None
    if scenario.items.path and not scenario.items.arm:
        rows, modified_at = read_item_table(scenario, log_file)
        entries, arm_indices = model.catalogue.entries, model.catalogue.arms.rows
        attributes = {
            item_id: entries[arm_indices.get(item_id, 0)].attributes | row
            for item_id, row in rows.items()
            if item_id not in changes.items or changes.items[item_id].time <= modified_at
        }
        set_item_attributes(model, attributes, ItemStatus.LISTED)
    if scenario.users.path:
        rows, modified_at = read_user_table(scenario, log_file)
        profiles = {
            user_id: row
            for user_id, row in rows.items()
            if user_id not in changes.erasures
            and (user_id not in changes.profiles or changes.profiles[user_id].time <= modified_at)
        }
        set_profiles(model, profiles)


def _learn_journal(model: Model, versions: ModelVersions, end_offset: int) -> None:
    """Replay the journal up to `end_offset`, joining rewards with the service's settings."""
    scenario = model.scenario
    model.scenario = scenario.with_settings(versions.journal.get_serving_settings())
    learner = Learner.from_model(model, versions.journal, versions.exclusions)
    learner.replay_journal(versions.journal, end_offset)
    learner.learn_block()
    learner.record_coverage(versions.journal)
    model.scenario = scenario
