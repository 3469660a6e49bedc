"""Changes to the catalogue and to profiles, and the initial state of a new arm."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from localecb.core.jit import Ints
from localecb.core.tables import DEFAULT_ROW, Arrays
from localecb.core.types import ItemStatus
from localecb.core.values import Attributes
from localecb.ensemble.ranker_adapter import name_ranker_errors
from localecb.errors import InputError
from localecb.features.embeddings import make_default_embeddings
from localecb.features.entries import STORED_WIDTH, encode_field_rows
from localecb.features.scaler import update_scaler_with_rows
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.model.similar_arms import SimilarArms

_PROFILE_ENCODING_SETTINGS = (
    *("features.profile", "features.context_dimensions"),
    *("semi_ts.segment_by", "full_linucb.context"),
)


def put_item(model: Model, item_id: str, attributes: Attributes) -> None:
    """List a new or retired item, or replace its `attributes`. Its learned state is kept."""
    entry = CatalogueEntry(item_id, ItemStatus.LISTED, attributes)
    if item_id in model.catalogue.arms.rows:
        replace_entries(model, [entry])
    else:
        initialize_new_arms(model, [entry])


def retire_item(model: Model, item_id: str) -> None:
    """Stop showing `item_id`, even if the model has not seen it yet."""
    arm = model.catalogue.arms.rows.get(item_id, DEFAULT_ROW)
    entry = CatalogueEntry(item_id, ItemStatus.RETIRED, model.catalogue.entries[arm].attributes)
    if arm == DEFAULT_ROW:
        initialize_new_arms(model, [entry])
    else:
        model.put_entries([entry])


def end_trials(model: Model, item_ids: Iterable[str]) -> None:
    """Take those of `item_ids` that have an arm off their trial."""
    arms = model.catalogue.arms.find(item_ids)
    arms = arms[arms != DEFAULT_ROW]
    model.state.put_rows("arm", arms, {"features.trial_impressions": np.zeros(len(arms))})


def put_profile(model: Model, user_id: str, attributes: Attributes) -> None:
    """Replace the profile of `user_id` with `attributes`."""
    model.state.set_user_rows([user_id], model.encoder.encode_profiles([attributes]))


def copy_profiles(source: Model, target: Model, skipped_user_ids: Container[str]) -> None:
    """Copy users' profiles from `source` to `target`.

    Profiles are stored only in encoded form, so this raises `InputError` if there is one to copy
    and the two models encode them differently.
    """
    source_settings, target_settings = (
        source.scenario.to_flat_dict(),
        target.scenario.to_flat_dict(),
    )
    array_names = list(source.encoder.encode_profiles([]))
    for user_ids, packed in source.state.iterate_users():
        rows = source.state.packer.unpack(packed)
        has_profile = np.column_stack([rows[name] != 0 for name in array_names]).any(1)
        indices = [
            i for i in np.flatnonzero(has_profile).tolist() if user_ids[i] not in skipped_user_ids
        ]
        if not indices:
            continue
        for key in () if _has_same_profile_encoding(source, target) else _PROFILE_ENCODING_SETTINGS:
            if source_settings[key] != target_settings[key]:
                advice = "give them in `users.path`, or use `localecb train`"
                raise InputError(
                    f"with another {key}, users' profiles would be lost; {advice}", key
                )
        profiles = {name: rows[name][indices] for name in array_names}
        target.state.set_user_rows([user_ids[i] for i in indices], profiles)


def _has_same_profile_encoding(source: Model, target: Model) -> bool:
    """Compare encodings, since `semi_ts.segment_by` can differ in fields that no profile has."""
    profile: Attributes = dict.fromkeys(source.scenario.features.demographic_fields, "a value")
    first, second = (model.encoder.encode_profiles([profile]) for model in (source, target))
    return all(np.array_equal(first[name], second[name]) for name in first)


def initialize_new_arms(model: Model, entries: Sequence[CatalogueEntry]) -> None:
    """Add `entries` to the catalogue. Each starts from the arms whose attributes are most similar.

    Unlisted items are added only up to `limits.arms`.
    """
    if entries and entries[0].status == ItemStatus.UNLISTED:
        entries = entries[: max(model.scenario.limits.arms + 1 - len(model.catalogue), 0)]
    if not entries:
        return
    rows = model.state.get_arm_rows(np.full(len(entries), DEFAULT_ROW, np.int32))
    item_ids, dimensions = (
        [entry.item_id for entry in entries],
        model.scenario.embeddings.dimensions,
    )
    rows["features.item_embedding"][:] = make_default_embeddings(item_ids, dimensions)
    for name, adapter in model.state.layout.adapters.items():
        with name_ranker_errors(name, "initialize_arms"):
            adapter.ranker.initialize_arms(adapter.get_state(rows, "arm"), item_ids)
    if any(entry.attributes for entry in entries):
        similar_arms = SimilarArms(model)
        for index, entry in enumerate(entries):
            for name, row in similar_arms.find_prior_row(entry.attributes).items():
                rows[name][index] = row
        rows |= encode_attributes(model, entries)
    model.state.put_rows("arm", model.put_entries(entries), rows)


def replace_entries(model: Model, entries: Sequence[CatalogueEntry]) -> Ints:
    """Add or replace `entries` with their encoded attributes, and return their arms."""
    arms = model.put_entries(entries)
    model.state.put_rows("arm", arms, encode_attributes(model, entries))
    return arms


def encode_attributes(model: Model, entries: Sequence[CatalogueEntry]) -> Arrays:
    """Return the arm arrays that store the attributes of `entries`, and learn their scales."""
    item_entries = encode_field_rows((entry.attributes for entry in entries), STORED_WIDTH)
    scaler = model.state.get_arrays()["features.item_scaler"]
    update_scaler_with_rows(scaler, item_entries)
    model.state.put_rows("model", slice(None), {"features.item_scaler": scaler})
    return {"features.item_entries": item_entries}
