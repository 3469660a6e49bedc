"""Metadata of the settings: their descriptions, and which of them `serve` may change."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from localecb.scenario.ranker_registry import (
    get_installed_ranker_names,
    get_section_name,
    load_ranker_class,
)
from localecb.scenario.scenario import Scenario
from localecb.scenario.section import Changeable, Section


def describe_settings(scenario: Scenario | None = None) -> dict[str, str]:
    """Return the docstring of each setting of `scenario`, or of the default one, by dotted name."""
    descriptions: dict[str, str] = {}
    for key, field, value, _ in _iterate_fields(scenario or Scenario()):
        keys = [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
        descriptions |= dict.fromkeys(keys, field.description or "")
    return descriptions


def select_changeable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted `settings` that may differ from those that a version was trained with."""
    fields = list(_iterate_fields(Scenario()))
    for name in Scenario().find_new_plugins(settings):
        fields += _iterate_fields(load_ranker_class(name).Settings(), f"{get_section_name(name)}.")
    prefixes = tuple(
        f"{key}."
        for key, field, _, section in fields
        if section.is_changeable or Changeable in field.metadata
    )
    return {key: value for key, value in settings.items() if f"{key}.".startswith(prefixes)}


def drop_uninstalled_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted `settings` without those of plug-ins that are no longer installed."""
    ranker_names = get_installed_ranker_names()
    sections = {*Scenario.model_fields, *map(get_section_name, ranker_names)}
    replica_keys = {f"serving.replicas.{name}" for name in ("composition", *ranker_names)}
    return {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] in sections
        and (key in replica_keys or not key.startswith("serving.replicas."))
    }


def _iterate_fields(
    section: Section, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo, Any, Section]]:
    """Yield each setting's dotted name, field, value and section."""
    for name, value in section:
        if isinstance(value, Section):
            yield from _iterate_fields(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", type(section).model_fields[name], value, section
