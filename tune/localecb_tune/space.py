"""Search spaces: the settings that a sweep varies, each with its distribution."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from pydantic import TypeAdapter, ValidationError

from localecb.errors import InputError, format_suggestion
from localecb.scenario import Scenario

_BUILTIN_SPACES_DIRECTORY = Path(__file__).parent / "spaces"
_EXTENDED_SPACE = "full"
"""The built-in space that also includes each ranker's `extended_tuning_space`."""
WEIGHTS_KEY, KIND_KEY = "ensemble.weights", "ensemble.kind"
_DISTRIBUTION_SYNTAX = (
    "{choice: [...]}, {uniform: [low, high]}, {log_uniform: [low, high]} or {integer: [low, high]}"
)
_UNTUNABLE_SECTIONS = (
    "name",
    "seed",
    "timezone",
    "files",
    "columns",
    "items",
    "users",
    "interfaces",
    "replay",
)
"""Top-level settings that determine the prepared log and its events, which all trials share."""
_BOUNDS = TypeAdapter(tuple[float, float])

Point = dict[str, Any]
"""One sample from Optuna. Choices are JSON strings, and simplex weights are uniform variates."""


@dataclass(frozen=True)
class SearchSpace:
    """An Optuna distribution for each dotted setting that a sweep varies."""

    distributions: dict[str, BaseDistribution]
    simplex_keys: tuple[str, ...]
    """The keys of `distributions` that are ensemble weights, normalised to sum to 1."""

    @classmethod
    def from_source(cls, source: str, scenario: Scenario) -> Self:
        """Load the built-in space named `source`, or else the YAML file at that path.

        A built-in space also includes the distributions that the rankers of `scenario` declare.
        A file is used as it is. `ensemble.weights: simplex` varies the weight of each of
        `scenario.predictor_names`. Raises `InputError` for an invalid file, key or value.
        """
        builtin_paths = {path.stem: path for path in _BUILTIN_SPACES_DIRECTORY.glob("*.yaml")}
        path = builtin_paths.get(source, Path(source))
        if not path.is_file():
            suggestion = format_suggestion(source, sorted(builtin_paths))
            raise InputError(f"no search space {source!r}; {suggestion}", "space")
        specs = _read_space_file(path)
        if source in builtin_paths:
            specs = scenario.get_tuning_space(source == _EXTENDED_SPACE) | specs
        simplex_keys: tuple[str, ...] = ()
        if specs.get(WEIGHTS_KEY) == "simplex":
            del specs[WEIGHTS_KEY]
            simplex_keys = tuple(f"{WEIGHTS_KEY}.{name}" for name in scenario.predictor_names)
        distributions = {
            key: _parse_distribution(key, spec, scenario) for key, spec in specs.items()
        }
        distributions |= {key: FloatDistribution(1e-3, 0.999) for key in simplex_keys}
        return cls(distributions, simplex_keys)

    def split_by_ensemble_kind(self) -> list[Self]:
        """Return one subspace per choice of `ensemble.kind`, or this space if it has no choices.

        In a single search, the better kind would get nearly every trial. The other kind's
        weights, which affect it far more, would remain untuned.
        """
        kinds = self.distributions.get(KIND_KEY)
        if not isinstance(kinds, CategoricalDistribution):
            return [self]
        return [
            replace(
                self, distributions=self.distributions | {KIND_KEY: CategoricalDistribution([kind])}
            )
            for kind in reversed(kinds.choices)
        ]

    def has_ensemble_kind(self, point: Point) -> bool:
        """Return whether this space allows the `ensemble.kind` of `point`."""
        kinds = self.distributions.get(KIND_KEY)
        return not isinstance(kinds, CategoricalDistribution) or point[KIND_KEY] in kinds.choices

    def decode_point(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Return the dotted settings that `point` encodes."""
        settings = {
            key: json.loads(value) if isinstance(value, str) else value
            for key, value in point.items()
        }
        # Exponential variates, divided by their sum, are uniform on the simplex.
        variates = {key: -math.log1p(-point[key]) for key in self.simplex_keys}
        total = sum(variates.values())
        return settings | {key: round(variate / total, 4) for key, variate in variates.items()}


def _read_space_file(path: Path) -> dict[str, Any]:
    """Return the non-empty mapping in the YAML file at `path`, or raise `InputError`."""
    try:
        specs = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}", "space") from None
    if not isinstance(specs, dict) or not specs:
        raise InputError(f"{path} must map dotted setting names to {_DISTRIBUTION_SYNTAX}", "space")
    return specs


def _parse_distribution(key: str, spec: Any, scenario: Scenario) -> BaseDistribution:
    """Return the distribution that `spec` describes for the setting `key`.

    Raises `InputError` if `spec` is malformed, or if `scenario` rejects a choice or a bound.
    """
    if str(key).split(".")[0] in _UNTUNABLE_SECTIONS:
        raise InputError(f"{key} cannot be tuned: all trials share one prepared log", "space")
    distribution: BaseDistribution
    try:
        ((kind, values),) = spec.items()
        if kind == "choice":
            distribution = CategoricalDistribution([json.dumps(value) for value in values])
        elif kind == "integer":
            low, high = _BOUNDS.validate_python(values)
            distribution = IntDistribution(int(low), int(high))
        else:
            is_log = {"uniform": False, "log_uniform": True}[kind]
            distribution = FloatDistribution(*_BOUNDS.validate_python(values), log=is_log)
    except AttributeError, KeyError, TypeError, ValueError, ValidationError:
        raise InputError(f"{key}: expected {_DISTRIBUTION_SYNTAX}, not {spec!r}", "space") from None
    for value in values:
        scenario.with_settings({key: value})
    return distribution
