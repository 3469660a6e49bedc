"""Finds rankers through the entry point group `localecb.rankers`.

A plug-in is imported only when a scenario names it, so a broken one affects no other scenario.
"""

import re
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from localecb.errors import RankerError, format_suggestion
from localecb.scenario.section import Section

ENTRY_POINT_GROUP = "localecb.rankers"
_NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")


@cache
def _find_entry_points() -> tuple[EntryPoint, ...]:
    return tuple(sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name))


def _is_builtin(entry: EntryPoint) -> bool:
    return entry.module.startswith("localecb.")


@cache
def get_builtin_ranker_names() -> list[str]:
    """Return the names of the rankers that every model contains, by their `sort_order`."""
    classes = {entry.name: entry.load() for entry in _find_entry_points() if _is_builtin(entry)}
    if not classes:
        raise RankerError(f"no entry point in {ENTRY_POINT_GROUP!r}; install localecb again")
    return sorted(classes, key=lambda name: classes[name].sort_order)


def get_signal_source_names() -> list[str]:
    """Return the built-in rankers that run inside the composition, as signals of the ensemble."""
    return [name for name in get_builtin_ranker_names() if load_ranker_class(name).is_signal_source]


def get_installed_ranker_names() -> list[str]:
    """Return the built-in rankers' names and then the plug-ins', without importing a plug-in."""
    names = [*get_builtin_ranker_names(), *(entry.name for entry in _find_entry_points())]
    return list(dict.fromkeys(names))


def get_section_name(ranker_name: str) -> str:
    """Return the name of the scenario's section for a ranker: `semi-ts` has `semi_ts`."""
    return ranker_name.replace("-", "_")


@cache
def load_ranker_class(name: str) -> Any:
    """Import and return the `Ranker` subclass that is registered as `name`.

    Raises `RankerError` if it is not installed, cannot be imported, or is declared incorrectly.
    """
    entries = [entry for entry in _find_entry_points() if entry.name == name]
    if not entries:
        suggestion = format_suggestion(name, get_installed_ranker_names())
        raise RankerError(
            f"ranker {name!r} is not installed; install the package that provides it, "
            f"or {suggestion}",
            "ranker",
        )
    entry = entries[0] if len(entries) == 1 else next(filter(_is_builtin, entries), None)
    if entry is None:
        targets = " and ".join(duplicate.value for duplicate in entries)
        raise RankerError(f"ranker {name!r} is registered as both {targets}", "ranker")
    try:
        ranker_class = entry.load()
        _check_ranker_class(name, ranker_class)
    except Exception as error:
        raise RankerError(
            f"ranker {name!r} cannot be loaded from {entry.value}: {type(error).__name__}: {error}",
            "ranker",
        ) from error
    return ranker_class


def _check_ranker_class(name: str, ranker_class: Any) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError("a name must consist of lowercase letters, digits and hyphens")
    if ranker_class.name != name:
        raise ValueError(f"its `name` is {ranker_class.name!r}, which is not the entry point's")
    if not isinstance(ranker_class.Settings(), Section):
        raise TypeError("its `Settings` must be a subclass of RankerSettings")


def find_plugin_sources() -> list[list[Path]]:
    """Return the source files of each installed plug-in package, without importing it."""
    modules = {entry.module.partition(".")[0] for entry in _find_entry_points()} - {"localecb"}
    sources = []
    for spec in filter(None, map(find_spec, sorted(modules))):
        if directories := spec.submodule_search_locations:
            sources.append(sorted(path for d in directories for path in Path(d).rglob("*.py")))
        elif spec.origin:
            sources.append([Path(spec.origin)])
    return sources
