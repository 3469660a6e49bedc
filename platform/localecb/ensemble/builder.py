"""Derives a model's arrays from a scenario, and builds its policy on those arrays."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.random import Generator

from localecb.core.component import ComponentBuilder, create_component_builder
from localecb.core.jit import Flags, Floats
from localecb.core.tables import ArraySelection, ArraySpec
from localecb.core.types import Outcomes, Requests
from localecb.ensemble import learner_state
from localecb.ensemble.kernels import apply_outcomes, compute_policy_inputs, compute_ranker_signals
from localecb.ensemble.policy import EXTRA_CONTRIBUTIONS, Policy
from localecb.ensemble.ranker_adapter import RankerAdapter, name_ranker_errors
from localecb.ensemble.slate import SlateRule
from localecb.ensemble.stacking import PRIOR_VARIANCE, StackingModel, get_own_priors
from localecb.features import id_fields
from localecb.features.user_features import SHARED_FIELDS, SharedFeatures
from localecb.rankers import Batch, OutcomeBatch, Ranker
from localecb.rankers.history import UserHistoryFeatures
from localecb.scenario import Scenario


class ModelLayout:
    """The rankers and components of a scenario. Their arrays are named `{owner}.{field}`."""

    def __init__(self, scenario: Scenario) -> None:
        adapters = [RankerAdapter(name, scenario) for name in scenario.stored_ranker_names]
        adapters.sort(key=lambda adapter: not adapter.is_compiled)
        self.adapters = {adapter.name: adapter for adapter in adapters}
        """In the order of the policy's arrays by ranker."""
        self.rankers: dict[str, Ranker] = {adapter.name: adapter.ranker for adapter in adapters}
        self.batch_rankers = {i: each for i, each in enumerate(adapters) if not each.is_compiled}
        """The rankers that run in Python, by their index in the policy's arrays."""
        self.ranker_indices = {name: index for index, name in enumerate(self.adapters)}
        self.explanation_keys = [*self.adapters, *EXTRA_CONTRIBUTIONS]
        self.specs: dict[str, ArraySpec] = {}
        self._builders: dict[str, ComponentBuilder] = {}
        self._kernel_builders: list[ComponentBuilder] = []
        for adapter in adapters:
            self._add_ranker(adapter)

        weights = np.array([scenario.ensemble.weights[name] for name in self.adapters])
        is_signal_source = np.array([each.ranker.is_signal_source for each in adapters])
        # The log-odds estimate one quantity, so their initial weights sum to 1.
        shares = weights / (weights[~is_signal_source].sum() or 1.0)
        ranker_priors = list(map(_get_signal_priors, adapters, shares.tolist(), strict=True))
        self.signal_starts = np.array([0, *accumulate(map(len, ranker_priors))])
        priors = dict(chain.from_iterable(map(dict.items, ranker_priors)))
        priors |= get_own_priors(scenario)
        self.signal_names = list(priors)
        weights /= weights.sum()
        input_counts = [adapter.ranker.update_input_count for adapter in adapters]
        for name, component_class, spec in (
            ("features", SharedFeatures, SharedFeatures.declare_spec(scenario)),
            ("history", UserHistoryFeatures, UserHistoryFeatures.declare_spec(scenario)),
            ("stacking", StackingModel, StackingModel.declare_spec(priors)),
        ):
            self.specs |= {f"{name}.{field}": array for field, array in spec.arrays.items()}
            self._builders[name] = _create_builder(
                name, component_class, spec.arrays, spec.constants
            )
            input_counts.append(spec.update_input_count)
        self.specs |= learner_state.ARRAY_SPECS | id_fields.ARRAY_SPECS

        self.prediction_user_arrays = self._find_prediction_user_arrays()
        """The users' arrays that some ranker with a deployment reads in `predict`."""
        self.cell_count = max(spec.max_arms or 0 for spec in self.specs.values())
        """The maximum number of cells per segment."""
        ensemble, exploration = scenario.ensemble, scenario.exploration
        self._input_starts = np.array([0, *accumulate(input_counts)])
        self._policy_settings = (
            self._input_starts,
            self.signal_starts,
            weights,
            np.array(list(map(_get_retrieval_share, adapters))),
            is_signal_source,
            ensemble.kind == "learned",
            ensemble.habits,
            ensemble.optimism,
            SlateRule(exploration.sharpness, exploration.uniform, exploration.new_arms),
            True,
        )

    def build_component(self, name: str, arrays: Mapping[str, Any]) -> Any:
        """Build a compiled ranker's kernel, or `features`, `history` or `stacking`."""
        return self._builders[name](arrays)

    def build_policy(self, arrays: Mapping[str, Any]) -> Policy:
        """Return the policy that reads and writes `arrays` in place."""
        builders = self._builders
        return Policy(
            tuple([build(arrays) for build in self._kernel_builders]),
            builders["features"](arrays),
            builders["history"](arrays),
            builders["stacking"](arrays),
            *self._policy_settings,
        )

    @staticmethod
    def get_prediction_selection(ranker_name: str) -> ArraySelection:
        """Return the arrays that a process needs in order to run one ranker's `predict`."""
        return ArraySelection(False, (f"{ranker_name}.", "features."))

    def stack_predictions(
        self, policy: Policy, estimates: Mapping[str, Floats], arm_count: int, rng: Generator
    ) -> tuple[Policy, Floats]:
        """Return the arguments of `draw_slates` for each ranker's `estimates`, of (2, arm_count).

        A ranker without estimates has weight 0 in the returned policy.
        """
        predictions = np.zeros((len(self.adapters), 2, arm_count), np.float32)
        for name, values in estimates.items():
            index = self.ranker_indices[name]
            predictions[index] = values
            if index in self.batch_rankers and not policy.is_learned:
                predictions[index, 0] = self.adapters[name].explore(values, rng)
        if missing_names := set(self.get_predictor_names(policy)).difference(estimates):
            weights = policy.ranker_weights * [name not in missing_names for name in self.adapters]
            policy = policy._replace(ranker_weights=weights)
        return policy, predictions

    def predict_all(
        self, policy: Policy, arrays: Mapping[str, Any], batch: Batch, rng: Generator
    ) -> Floats:
        """Run every ranker that `policy` needs in this process, and stack their predictions."""
        names = self.get_predictor_names(policy)
        estimates = {name: self.adapters[name].predict(arrays, batch) for name in names}
        return self.stack_predictions(policy, estimates, len(batch), rng)[1]

    def get_predictor_names(self, policy: Policy) -> list[str]:
        """Return the rankers whose `predict` must run for `policy`."""
        return [
            name
            for (name, ranker), weight in zip(
                self.rankers.items(), policy.ranker_weights.tolist(), strict=True
            )
            if weight and not (policy.is_learned and ranker.is_signal_source)
        ]

    def compute_update_inputs(
        self, policy: Policy, arrays: Mapping[str, Any], requests: Requests, outcomes: Outcomes
    ) -> Floats:
        """Return all that the updates need from other keys, with one row per outcome.

        `policy` must have been built on `arrays`.
        """
        update_inputs, starts = (
            compute_policy_inputs(policy, requests, outcomes),
            self._input_starts,
        )
        for i, adapter in self.batch_rankers.items():
            batch = OutcomeBatch(requests, outcomes)
            update_inputs[:, starts[i] : starts[i + 1]] = adapter.compute_update_inputs(
                arrays, batch
            )
            if policy.is_learned and policy.trains_stacking:
                means = adapter.predict(arrays, batch)[0]
                update_inputs[:, starts[-2] + self.signal_starts[i]] = compute_ranker_signals(means)
        return update_inputs

    def apply_updates(
        self,
        policy: Policy,
        arrays: Mapping[str, Any],
        requests: Requests,
        outcomes: Outcomes,
        update_inputs: Floats,
        ownership: Flags,
    ) -> None:
        """Update the rows of `arrays` that `ownership`, of shape (outcome_count, 4), marks."""
        apply_outcomes(policy, requests, outcomes, update_inputs, ownership)
        for i, adapter in self.batch_rankers.items():
            ranker_inputs = update_inputs[:, self._input_starts[i] : self._input_starts[i + 1]]
            adapter.update(arrays, requests, outcomes, ranker_inputs, ownership)

    def _add_ranker(self, adapter: RankerAdapter) -> None:
        self.specs |= {adapter.array_names[field]: spec for field, spec in adapter.specs.items()}
        if adapter.is_compiled:
            ranker = adapter.ranker
            with name_ranker_errors(adapter.name, "kernel_class"):
                create = partial(_create_builder, adapter.name, ranker.kernel_class, adapter.specs)
                constants, is_fixed = (
                    ranker.get_constants(),
                    ranker.scenario.ensemble.kind == "fixed",
                )
                # A request can name one ranker, so only the policy's kernel may omit deviations.
                self._builders[adapter.name] = create({"needs_std": True, **constants})
                self._kernel_builders.append(create({"needs_std": is_fixed, **constants}))

    def _find_prediction_user_arrays(self) -> list[str]:
        adapters = [each for each in self.adapters.values() if not each.ranker.is_signal_source]
        names = {name for each in adapters for name in each.readable_names.values()}
        return [name for name, spec in self.specs.items() if spec.scope == "user" and name in names]


def _create_builder(
    name: str, component_class: type, specs: Mapping[str, ArraySpec], constants: Mapping[str, Any]
) -> ComponentBuilder:
    array_names = {field: f"features.{field}" for field in SHARED_FIELDS}
    array_names |= {field: f"{name}.{field}" for field in specs}
    return create_component_builder(component_class, constants, array_names)


def _get_retrieval_share(adapter: RankerAdapter) -> float:
    is_source = adapter.is_compiled and adapter.ranker.is_retrieval_source()
    return adapter.ranker.retrieval_share if is_source else 0.0


def _get_signal_priors(adapter: RankerAdapter, share: float) -> dict[str, tuple[float, float]]:
    """Return a ranker's signals in order. The first one has the ranker's name."""
    priors = {} if adapter.ranker.is_signal_source else {"": (share, PRIOR_VARIANCE)}
    for name, (mean, variance) in (
        adapter.ranker.signal_priors.items() if adapter.is_compiled else ()
    ):
        priors[name] = mean if share else 0.0, variance
    return {
        f"{adapter.name}: {name}" if index else adapter.name: prior
        for index, (name, prior) in enumerate(priors.items())
    }
