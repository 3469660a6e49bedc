"""Compiled components: NamedTuples of arrays and constants, whose methods kernels can call.

A component learns in two steps, so that its keys can be on different shards.
`write_update_inputs` copies what the update needs from any key into a vector. `update` then reads
that vector, and reads and writes only the rows that the process owns.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any, Protocol, get_type_hints

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, compiled_method, optional_compiled_method
from localecb.core.tables import ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.scenario import Scenario

type ComponentBuilder = Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class ComponentSpec:
    """A component's own arrays and constants, by field name. Other fields are shared features."""

    arrays: Mapping[str, ArraySpec]
    constants: Mapping[str, Any] = field(default_factory=dict)
    update_input_count: int = 0


class Component(Protocol):
    """The methods of anything that learns inside a kernel."""

    @optional_compiled_method
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        """Write what `update` needs from other keys, of shape (update_input_count,)."""

    @compiled_method
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        """Apply `outcome` to the rows that `ownership` allows."""


class RankerKernel(Component, Protocol):
    """The methods of a compiled ranker. `arms` and each output have shape (arm_count,)."""

    @compiled_method
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write each arm's expected reward into `mean`, and its uncertainty into `std`."""

    @compiled_method
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        """Write the `scores` by which this ranker ranks alone, or in the fixed ensemble."""

    @optional_compiled_method
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        """Write approximate `scores` that are cheap enough to compute for the whole catalogue."""

    @optional_compiled_method
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        """Write the signals of `signal_priors` into the zeroed `signals`: (arm_count, count).

        `predictions` holds the `mean` and `std` of `predict`, or zeros for a signal source. Any
        exploration bonus, in log-odds, is added to `bonuses`.
        """


def get_decay_rate(scenario: Scenario) -> float:
    """Return `reward.half_life_days` as halvings per day, or 0 if outcomes never decay."""
    half_life_days = scenario.reward.half_life_days
    return 1 / half_life_days if half_life_days else 0.0


def create_component_builder(
    component_class: Any, constants: Mapping[str, Any], array_names: Mapping[str, str]
) -> ComponentBuilder:
    """Return a function that builds a `component_class` from a mapping of arrays.

    Each field is a nested NamedTuple, one of `constants`, or the array that `array_names` maps it
    to. The fields are resolved once here, because the builder runs for every batch.
    """
    getters: list[ComponentBuilder] = []
    for name, nested_class in _get_fields(component_class):
        if nested_class:
            getters.append(create_component_builder(nested_class, constants, array_names))
        elif name in constants:
            getters.append(_create_constant_getter(constants[name]))
        else:
            getters.append(itemgetter(array_names[name]))
    return lambda arrays: component_class._make([get(arrays) for get in getters])


@cache
def _get_fields(component_class: type) -> list[tuple[str, type | None]]:
    """Return a NamedTuple's field names, each with its class if that is a NamedTuple too."""
    hints = get_type_hints(component_class).items()
    return [(name, hint if hasattr(hint, "_fields") else None) for name, hint in hints]


def _create_constant_getter(value: float | Floats) -> ComponentBuilder:
    constant = value if isinstance(value, np.ndarray) else float(value)
    return lambda arrays: constant
