"""Names the features behind a score, by scoring the slate again without each field.

A field's contribution is the score with it minus the score without it, apart from exploration.
This needs nothing from a ranker, so it covers plug-ins. Fields interact, so the contributions need
not add up to the score.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.messages import RankedItem
from localecb.core.types import ArmLists
from localecb.core.values import COORDINATE_BOUNDS, MAX_FIELDS, Attributes
from localecb.ensemble.kernels import compute_list_signals
from localecb.features.entries import STORED_WIDTH, encode_field_rows
from localecb.model.model import Model
from localecb.pipeline.ranking import RankingPlan
from localecb.rankers import Batch

MAX_EXPLAINED_ATTRIBUTES = 16
"""Each attribute takes a call of every ranker, so further ones are not listed."""
_PROFILE_ARRAYS = ("features.profile_key", "features.profile_vector", "features.profile_entries")


class _Variant(NamedTuple):
    """A request's fields, without the one that `label` names."""

    label: str
    context: Attributes
    features: list[Attributes]
    """By slot."""
    has_profile: bool = True


def add_feature_contributions(
    model: Model, plan: RankingPlan, slates: Sequence[list[RankedItem]], rng: Generator
) -> None:
    """Set `feature_contributions` in each of `slates` whose request has `explain`.

    They are in the unit of the learned ensemble's score, or else in that of a click rate.
    """
    for index, slate in enumerate(slates):
        if plan.requests[index].explain and slate:
            item_ids = [item["item_id"] for item in slate]
            differences = _SlateScorer(model, plan, index, item_ids, rng).compute_differences()
            for slot, item in enumerate(slate):
                pairs = [(label, round(float(row[slot]), 5)) for label, row in differences.items()]
                pairs.sort(key=lambda pair: -abs(pair[1]))
                item["feature_contributions"] = {label: value for label, value in pairs if value}


class _SlateScorer:
    """Scores variants of the request at `index` of `plan`, for the items `item_ids`."""

    def __init__(
        self, model: Model, plan: RankingPlan, index: int, item_ids: list[str], rng: Generator
    ) -> None:
        self._model, self._plan, self._index, self._rng = model, plan, index, rng
        self._arms: Ints = model.catalogue.arms.find(item_ids)
        request, user_rows = plan.requests[index], plan.scoring_request.user_rows
        features = [(request.candidate_features or {}).get(item_id, {}) for item_id in item_ids]
        self._whole_request = _Variant("", request.context or {}, features)
        # Row 0 is the user, and row 1 the same user without a profile.
        self._user_rows = {name: rows[[index, index]] for name, rows in user_rows.items()}
        for name in _PROFILE_ARRAYS:
            self._user_rows[name][1] = 0

    def compute_differences(self) -> dict[str, Floats]:
        """Return, by field, each item's score minus its score without that field."""
        variants = list(self._iterate_variants())
        attributes = [self._model.catalogue.entries[arm].attributes for arm in self._arms.tolist()]
        names = list(dict.fromkeys(name for fields in attributes for name in fields))
        if not (variants or names):
            return {}
        whole_scores, *rows = self._score([self._whole_request, *variants])
        scores = {variant.label: row for variant, row in zip(variants, rows, strict=True)}
        item_entries = np.zeros((self._arms.max() + 1, STORED_WIDTH), np.float32)
        for name in names[:MAX_EXPLAINED_ATTRIBUTES]:
            remaining = (_omit_field(fields, name) for fields in attributes)
            item_entries[self._arms] = encode_field_rows(remaining, STORED_WIDTH)
            scores[f"attributes.{name}"] = self._score([self._whole_request], item_entries)[0]
        return {label: whole_scores - row for label, row in scores.items()}

    def _iterate_variants(self) -> Iterator[_Variant]:
        _, context, features, _ = self._whole_request
        if any(self._user_rows[name][0].any() for name in _PROFILE_ARRAYS):
            yield _Variant("profile", context, features, has_profile=False)
        for name in list(dict.fromkeys(name for fields in features for name in fields))[
            :MAX_FIELDS
        ]:
            yield _Variant(f"features.{name}", context, [_omit_field(f, name) for f in features])
        for name in context:
            # The latitude stands for the area, which needs both coordinates.
            if name != "longitude" or not COORDINATE_BOUNDS.keys() <= context.keys():
                yield _Variant(f"context.{name}", _omit_field(context, name), features)

    def _score(self, variants: list[_Variant], item_entries: Floats | None = None) -> Floats:
        """Return scores of shape (len(variants), slate_length), with `item_entries` if given."""
        model, plan, count = self._model, self._plan, len(variants)
        requests = model.encode_requests(
            model.encoder.encode_contexts(variant.context for variant in variants),
            np.full(count, plan.timestamps[self._index]),
            np.full(count, plan.utc_offset_minutes[self._index]),
            np.array([not variant.has_profile for variant in variants], np.int32),
            self._user_rows,
        )
        entries = encode_field_rows(fields for variant in variants for fields in variant.features)
        starts = np.arange(count + 1) * len(self._arms)
        lists = ArmLists(np.tile(self._arms, count), starts, entries)
        arrays, layout = dict(model.state.get_arrays(self._user_rows)), plan.layout
        if item_entries is not None:
            arrays["features.item_entries"] = item_entries
        batch = Batch(requests, lists)
        if plan.policy.is_learned:
            policy = layout.build_policy(arrays)
            predictions = layout.predict_all(policy, arrays, batch, self._rng)
            signals = compute_list_signals(policy, requests, lists, predictions)
            scores = signals @ policy.stacking.weights
        else:
            indices = [layout.ranker_indices[name] for name in plan.ranker_names]
            means = [layout.adapters[name].predict(arrays, batch)[0] for name in plan.ranker_names]
            scores = plan.policy.ranker_weights[indices] @ np.array(means)
        return np.reshape(scores, (count, len(self._arms)))


def _omit_field(fields: Attributes, omitted_name: str) -> Attributes:
    return {name: value for name, value in fields.items() if name != omitted_name}
