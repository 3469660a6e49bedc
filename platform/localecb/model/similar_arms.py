"""Starts a new arm from the arms that share its most predictive attributes."""

import math

import numpy as np

from localecb.core.jit import Floats, Ints
from localecb.core.tables import DEFAULT_ROW, Arrays, Tables
from localecb.core.values import Attributes, to_number
from localecb.model.model import Model

_MAX_NEIGHBOURS = 10
_IMPRESSIONS_PER_NEIGHBOUR = 2.0
_MAX_SAMPLE_SIZE = 256
_GROUP_PRIOR_SIZE = 8.0
"""Shrinks the agreement in a small group, which can be a coincidence."""
_RARITY_WEIGHT = 1e-3
"""Of a value's inverse document frequency, which decides only where outcomes give no evidence."""


class SimilarArms:
    """Finds and averages neighbours. It caches, so `model` must not change while it is in use."""

    def __init__(self, model: Model) -> None:
        self._model = model
        arrays = model.state.get_arrays()
        self._is_learned = arrays["features.impression_count"][: len(model.catalogue)] > 0
        """An arm that was never shown has only copied rows, which are no evidence."""
        self._behaviour = arrays["full-linucb.coefficients"]
        """What each arm's outcomes say about the users and contexts that click it."""
        sample = self._select_learned(np.arange(len(model.catalogue)))
        self._mean_behaviour = sample.sum(0) / max(len(sample), 1)
        self._relevance: dict[tuple[str, str], float] = {}
        self._rows: dict[bytes, Arrays] = {}

    def find_prior_row(self, attributes: Attributes) -> Arrays:
        """Return the arrays that an item with `attributes` copies: none, without a match."""
        catalogue = self._model.catalogue
        similarity = np.zeros(len(catalogue))
        for name, text, arms in catalogue.find_groups(attributes):
            # Two items with the same quantity, such as a price, are not alike for that reason.
            if to_number(text) % 1 > 0:
                continue
            if (name, text) not in self._relevance:
                rarity = _RARITY_WEIGHT * math.log(len(catalogue) / len(arms))
                self._relevance[name, text] = self._estimate_agreement(arms) + rarity
            similarity[arms] += self._relevance[name, text]
        if similarity[self._is_learned].any():
            similarity *= self._is_learned
        arms = np.flatnonzero(similarity > similarity.max() / 2)
        neighbours = arms[np.argsort(-similarity[arms], kind="stable")[:_MAX_NEIGHBOURS]]
        if len(neighbours) and (key := neighbours.tobytes()) not in self._rows:
            self._rows[key] = self._average_rows(neighbours.astype(np.int32))
        return self._rows.get(neighbours.tobytes(), {})

    def _select_learned(self, arms: Ints) -> Floats:
        arms = arms[self._is_learned[arms]]
        behaviour = self._behaviour[arms[:: len(arms) // _MAX_SAMPLE_SIZE + 1]]
        return behaviour[behaviour.any(1)]

    def _estimate_agreement(self, arms: Ints) -> float:
        """Return the mean cosine between the behaviours of two of `arms`, shrunk towards 0."""
        deviations = self._select_learned(arms) - self._mean_behaviour
        if (count := len(deviations)) < 2:
            return 0.0
        directions = deviations / (np.linalg.norm(deviations, axis=1, keepdims=True) + 1e-12)
        pair_sum = float(np.square(directions.sum(0)).sum()) - count
        return max(pair_sum / (count * (count + _GROUP_PRIOR_SIZE)), 0.0)

    def _average_rows(self, neighbours: Ints) -> Arrays:
        """Return the mean row of `neighbours`, capped so that real outcomes soon dominate."""
        state, layout = self._model.state, self._model.state.layout
        adapters = [each for each in layout.adapters.values() if each.ranker.copies_similar_arms]
        prefixes = ("features.item_embedding", "history.", *(f"{each.name}." for each in adapters))
        rows, tables = state.get_arm_rows(neighbours), Tables(layout.specs)
        names = [name for name in rows if name.startswith(prefixes)]
        tables.put(DEFAULT_ROW, {name: rows[name].mean(0) for name in names})
        max_count = _IMPRESSIONS_PER_NEIGHBOUR * len(neighbours)
        for adapter in adapters:
            adapter.cap_observation_count(tables.arrays, max_count)
        history = layout.build_component("history", tables.arrays)
        history.cap_observation_count(max_count)
        return {name: tables.arrays[name][DEFAULT_ROW] for name in names}
