"""Calls a ranker on a model's arrays, validates its results, and names it in any error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from localecb.core.jit import Flags, Floats
from localecb.core.tables import Arrays, ArraySpec, Scope
from localecb.core.types import Outcomes, Requests, select_rows
from localecb.errors import RankerError
from localecb.features.user_features import SHARED_FIELDS
from localecb.rankers import Batch, CompiledRanker, OutcomeBatch
from localecb.scenario import Scenario
from localecb.scenario.ranker_registry import get_builtin_ranker_names, load_ranker_class

UPDATE_SCOPES: tuple[Scope, ...] = ("user", "segment", "arm", "model")
"""The columns of an ownership array."""
_ARRAY_TYPES = (np.float32, np.float64, np.int32, np.int64)
"""Users' rows are packed as 32-bit words."""


@contextmanager
def name_ranker_errors(ranker_name: str, method: str) -> Iterator[None]:
    """Raise any exception of the block as a `RankerError` that names the ranker and `method`."""
    try:
        yield
    except Exception as error:
        message = f"ranker {ranker_name!r} failed in {method}: {type(error).__name__}: {error}"
        raise RankerError(message, "ranker") from error


class RankerAdapter:
    """The ranker `name` of `scenario`. In a model, its array `x` has the name `{name}.x`."""

    def __init__(self, name: str, scenario: Scenario) -> None:
        self.name, ranker_class = name, load_ranker_class(name)
        self.is_builtin = name in get_builtin_ranker_names()
        with name_ranker_errors(name, "declare_state"):
            self.ranker = ranker_class(scenario)
            self.specs: dict[str, ArraySpec] = dict(self.ranker.declare_state())
            if not self.is_builtin:
                _check_specs(self.specs)
        self.is_compiled = isinstance(self.ranker, CompiledRanker)
        if self.ranker.is_signal_source and not (self.is_compiled and self.ranker.signal_priors):
            message = f"ranker {name!r} is a signal source, so it needs a kernel and signal_priors"
            raise RankerError(message, "ranker")
        self.array_names = {field: f"{name}.{field}" for field in self.specs}
        """By the ranker's name for an array, the model's."""
        self.readable_names = {
            **{
                field: self.array_names[field]
                for field, spec in self.specs.items()
                if not spec.is_private
            },
            **{field: f"features.{field}" for field in SHARED_FIELDS},
        }
        """Like `array_names`, for the arrays that `predict` may read."""

    def get_state(self, arrays: Mapping[str, Any], scope: Scope | None = None) -> Arrays:
        """Return the ranker's own `arrays`, of all scopes or of one, under its names for them.

        The scope `segment` includes cells.
        """
        return {
            field: arrays[self.array_names[field]]
            for field, spec in self.specs.items()
            if scope in (None, spec.scope) or (scope, spec.scope) == ("segment", "cell")
        }

    def get_readable_state(self, arrays: Mapping[str, Any]) -> Arrays:
        """Return the `arrays` that `predict` may read, as read-only views."""
        state = {field: arrays[name].view() for field, name in self.readable_names.items()}
        # Numba would compile a kernel again for read-only arrays.
        for view in () if self.is_compiled else state.values():
            view.flags.writeable = False
        return state

    def predict(self, arrays: Mapping[str, Any], batch: Batch) -> Floats:
        """Return means and standard deviations, as float32 of shape (2, len(batch))."""
        if not len(batch):
            return np.empty((2, 0), np.float32)
        with name_ranker_errors(self.name, "predict"):
            mean, std = self.ranker.predict(self.get_readable_state(arrays), batch)
            _check_result("the mean", mean, (len(batch),))
            _check_result("the standard deviation", std, (len(batch),))
            return np.array([mean, std], np.float32)

    def explore(self, predictions: Floats, rng: np.random.Generator) -> Floats:
        """Return the scores of the fixed ensemble for `predictions`, as `predict` returned them."""
        with name_ranker_errors(self.name, "explore"):
            scores = self.ranker.explore(predictions[0], predictions[1], rng)
            _check_result("the scores", scores, predictions.shape[1:])
            return scores

    def compute_update_inputs(self, arrays: Mapping[str, Any], batch: OutcomeBatch) -> Floats:
        """Return the update inputs for `batch`, of shape (len(batch), update_input_count)."""
        with name_ranker_errors(self.name, "compute_update_inputs"):
            inputs = self.ranker.compute_update_inputs(self.get_readable_state(arrays), batch)
            _check_result("the inputs", inputs, (len(batch), self.ranker.update_input_count))
            return inputs

    def update(
        self,
        arrays: Mapping[str, Any],
        requests: Requests,
        outcomes: Outcomes,
        update_inputs: Floats,
        ownership: Flags,
    ) -> None:
        """Update each scope with the `outcomes` that its column of `ownership` marks."""
        for scope, is_owned in zip(UPDATE_SCOPES, ownership.T, strict=True):
            if (state := self.get_state(arrays, scope)) and is_owned.any():
                batch = OutcomeBatch(
                    requests, select_rows(outcomes, is_owned), update_inputs[is_owned]
                )
                with name_ranker_errors(self.name, "update"):
                    self.ranker.update(scope, dict(state), batch)

    def cap_observation_count(self, arrays: Mapping[str, Any], max_count: float) -> None:
        """Make each of the ranker's rows in `arrays` count as at most `max_count` impressions."""
        with name_ranker_errors(self.name, "cap_observation_count"):
            self.ranker.cap_observation_count(self.get_state(arrays), max_count)


def _check_specs(specs: Mapping[str, ArraySpec]) -> None:
    for name, spec in specs.items():
        if name in SHARED_FIELDS:
            raise ValueError(f"the array name {name!r} is reserved")
        if spec.scope not in (scopes := (*UPDATE_SCOPES, "published")):
            raise ValueError(f"array {name!r} has scope {spec.scope!r}; use one of {scopes}")
        if np.dtype(spec.dtype) not in _ARRAY_TYPES:
            raise ValueError(f"array {name!r} must be float32, float64, int32 or int64")
        if spec.scope in ("model", "published") and not spec.shape:
            raise ValueError(f"array {name!r} has no key, so it needs a shape such as (1,)")
        if spec.is_private and spec.scope not in ("user", "arm"):
            raise ValueError(f"array {name!r} is private, so its scope must be 'user' or 'arm'")
        np.broadcast_to(spec.initial, spec.shape)


def _check_result(description: str, values: Any, shape: tuple[int, ...]) -> None:
    if np.shape(values) != shape:
        raise ValueError(f"{description} must have shape {shape}, not {np.shape(values)}")
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{description} must be finite")
