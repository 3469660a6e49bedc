"""Contextual-bandit recommenders that rank and learn in-process, with no Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localecb.errors import InputError
    from localecb.logs.loading import read_log
    from localecb.recommender import Recommender
    from localecb.scenario import Scenario, load_scenario
    from localecb.simulation.city import City

__all__ = ["City", "InputError", "Recommender", "Scenario", "load_scenario", "read_log"]

_MODULES = {
    "City": "simulation.city",
    "InputError": "errors",
    "Recommender": "recommender",
    "Scenario": "scenario",
    "load_scenario": "scenario",
    "read_log": "logs.loading",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `localecb --help` and the HTTP client never load Numba.
    if name not in _MODULES:
        raise AttributeError(f"module 'localecb' has no attribute {name!r}")
    return getattr(import_module(f"localecb.{_MODULES[name]}"), name)
