"""Estimates of the CPU time that a ranking takes, which bound the work in one micro-batch.

The constants are microseconds, measured on a catalogue of 32,000 items. They cover planning,
scoring, sampling the slate, the journal record and the response. Only batch sizes depend on them.
"""

import numpy as np

from localecb.core.messages import RankRequest
from localecb.core.values import count_values
from localecb.model.model import Model
from localecb.pipeline.explanations import MAX_EXPLAINED_ATTRIBUTES
from localecb.scenario.scenario import ENSEMBLE

_PER_REQUEST = 20.0
_PER_SLOT, _PER_EXPLAINED_SLOT, _PER_PIN = 1.5, 4.0, 3.0
_PER_ITEM_ID = 0.4
_PER_CONTEXT_DIMENSION = 2.5
"""For a context value that is not cached yet."""
_PER_FEATURE_VALUE = 1.0
"""For each value of a context or of candidate features, counting list elements. An estimate."""
_PER_EXPLAINED_CALL = 500.0
"""For each call of all rankers that `feature_contributions` takes. An estimate."""
_PER_FILTER_NAME, _PER_FILTER_VALUE, _PER_POSTING = 10.0, 1.5, 0.003
_PER_ELIGIBLE_ARM, _PER_SCORED_ARM = 0.012, 0.3
_PER_SLOT_AND_ARM = 0.003
"""For each arm that the draw of a slot visits."""


class CostModel:
    """The cost estimates for one version. They are valid until `model` next changes."""

    def __init__(self, model: Model) -> None:
        self._scenario = scenario = model.scenario
        self._catalogue = model.catalogue
        self._listed_count = len(model.catalogue.listed_arms)
        trial_impressions = model.state.get_arrays()["features.trial_impressions"]
        self._trial_count = int(np.count_nonzero(trial_impressions[1 : len(model.catalogue)]))
        self._has_shortlist = scenario.ensemble.kind == "learned" or len(scenario.ranker_names) > 1
        self._base_cost = _PER_REQUEST + _PER_ITEM_ID * len(scenario.rules.exclude)
        self._field_cost = _PER_CONTEXT_DIMENSION * scenario.features.context_dimensions

    def estimate_cost(self, request: RankRequest, ranker_name: str) -> float:
        """Return the CPU microseconds for `request`. `ranker_name` is `localecb` or one ranker."""
        scenario, k = self._scenario, request.k
        cost = self._base_cost + k * (_PER_EXPLAINED_SLOT if request.explain else _PER_SLOT)
        if request.candidates is None:
            eligible_count, trial_count = self._listed_count, self._trial_count
        else:
            eligible_count = trial_count = len(request.candidates)
            cost += _PER_ITEM_ID * eligible_count
        scored_count = eligible_count
        if request.candidate_features:
            cost += _PER_FEATURE_VALUE * count_values(request.candidate_features.values())
        elif self._has_shortlist and ranker_name == ENSEMBLE:
            scored_count = min(eligible_count, max(scenario.ensemble.shortlist, 2 * k))
        visited_count = 2 * scored_count + trial_count
        if request.max_per_category or scenario.rules.max_per_category:
            visited_count += eligible_count
        cost += _PER_ELIGIBLE_ARM * eligible_count + _PER_SCORED_ARM * scored_count
        cost += _PER_SLOT_AND_ARM * k * visited_count
        if request.context:
            cost += self._field_cost * len(request.context)
            cost += _PER_FEATURE_VALUE * count_values([request.context])
        if request.explain:
            cost += self._estimate_explanation_cost(request)
        if request.exclude:
            cost += _PER_ITEM_ID * len(request.exclude) + _PER_ELIGIBLE_ARM * eligible_count
        if request.pinned:
            cost += _PER_PIN * len(request.pinned) + _PER_ELIGIBLE_ARM * eligible_count
        if request.filter:
            value_count = sum(len(v) if type(v) is list else 1 for v in request.filter.values())
            cost += _PER_FILTER_NAME * len(request.filter) + _PER_FILTER_VALUE * value_count
            cost += _PER_POSTING * self._catalogue.count_postings(request.filter)
        return cost

    def _estimate_explanation_cost(self, request: RankRequest) -> float:
        """The slate is scored again without each field, with all the other fields."""
        features = max((request.candidate_features or {}).values(), key=len, default={})
        context = request.context or {}
        call_count = 1 + min(len(self._catalogue.entries[-1].attributes), MAX_EXPLAINED_ATTRIBUTES)
        variant_count = call_count + len(context) + len(features)
        value_count = request.k * (count_values([context, features]) + 1)
        return _PER_EXPLAINED_CALL * call_count + _PER_FEATURE_VALUE * variant_count * value_count
