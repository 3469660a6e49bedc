"""The root of the settings, and how they are loaded and overridden."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

import yaml
from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from localecb.errors import InputError, RankerError, format_suggestion
from localecb.scenario import data, learning, service
from localecb.scenario.ranker_registry import (
    get_builtin_ranker_names,
    get_installed_ranker_names,
    get_section_name,
    get_signal_source_names,
    load_ranker_class,
)
from localecb.scenario.section import Changeable, Section

ENSEMBLE = "localecb"
"""The name of the policy in which all rankers take part."""
_RESERVED_NAMES = (
    *(ENSEMBLE, "composition", "journal", "learner", "shards", "mlflow", "bias", "habits"),
    *("history", "stacking", "learning", "influence", "id-fields"),
)
"""Deployments, signals and array prefixes. No ranker may have their names, or a section's."""
_PRESETS = Path(__file__).parent / "presets"
_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^/:@]*:(?!\d+/)[^@]*@"
    r"|(?<=[?&])[^=&]*(key|token|secret|passw|sig|credential)[^=&]*=[^&]*&?",
    re.IGNORECASE,
)


class Scenario(Section):
    """All settings. Each ranker in `ensemble.weights` adds its own section, such as `semi_ts`."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(default="localecb", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")
    """Names the MLflow experiment, the registered model and the Serve application."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds training and replay. Serving replicas explore with fresh entropy."""
    shards: Annotated[int, Changeable] = Field(default=2, ge=1, le=256)
    """Actors that own the learned state while serving."""
    timezone: str | None = None
    """IANA zone of local time, and of timestamps without one. Unset: each timestamp's offset."""
    files: data.Files = data.Files()
    columns: data.Columns = data.Columns()
    items: data.Items = data.Items()
    users: data.Users = data.Users()
    embeddings: data.Embeddings = data.Embeddings()
    interfaces: data.Interfaces = data.Interfaces()
    augment: data.Augment = data.Augment()
    reward: learning.Reward = learning.Reward()
    features: learning.Features = learning.Features()
    ensemble: learning.Ensemble = Field(default_factory=learning.Ensemble)
    exploration: learning.Exploration = learning.Exploration()
    replay: learning.Replay = learning.Replay()
    release: service.Release = service.Release()
    rules: service.Rules = service.Rules()
    limits: service.Limits = service.Limits()
    serving: service.Serving = Field(default_factory=service.Serving)

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except KeyError, OSError:
            raise ValueError(f"unknown time zone {name!r}; use one such as Asia/Seoul") from None

    @model_validator(mode="after")
    def _validate_ranker_sections(self) -> Self:
        sections = _create_sections_model(tuple(self.ensemble.weights))
        self.__pydantic_extra__ = dict(sections.model_validate(self.model_extra))
        return self

    @property
    def ranker_names(self) -> list[str]:
        """The rankers that take part: those with a weight above 0."""
        return [name for name, weight in self.ensemble.weights.items() if weight > 0]

    @property
    def plugin_names(self) -> list[str]:
        """The rankers that take part and are not built in."""
        return [name for name in self.ranker_names if name not in get_builtin_ranker_names()]

    @property
    def stored_ranker_names(self) -> list[str]:
        """The rankers that have state in a model: all built-in ones, and `plugin_names`."""
        return [*get_builtin_ranker_names(), *self.plugin_names]

    @property
    def predictor_names(self) -> list[str]:
        """The stored rankers that are not signal sources. Only their weights' sizes matter."""
        names = self.stored_ranker_names
        return [name for name in names if not load_ranker_class(name).is_signal_source]

    @property
    def policy_names(self) -> list[str]:
        """Each stored ranker alone, and the ensemble."""
        return [*self.stored_ranker_names, ENSEMBLE]

    @property
    def segment_fields(self) -> list[str] | None:
        """`semi_ts.segment_by`, which defines the segments of every ranker."""
        return self.get_ranker_settings("semi-ts").segment_by

    @property
    def vector_fields(self) -> list[str] | None:
        """`full_linucb.context`, which defines the context vector of every ranker."""
        return self.get_ranker_settings("full-linucb").context

    def get_ranker_settings(self, ranker_name: str) -> Any:
        """Return the `Settings` instance of a ranker that `ensemble.weights` names."""
        return (self.model_extra or {})[get_section_name(ranker_name)]

    def get_tuning_space(self, is_extended: bool) -> dict[str, Any]:
        """Return the distributions that the stored rankers declare, by dotted setting."""
        space = {}
        for name in self.stored_ranker_names:
            ranker_class = load_ranker_class(name)
            extension = ranker_class.extended_tuning_space if is_extended else {}
            for key, distribution in {**ranker_class.tuning_space, **extension}.items():
                space[f"{get_section_name(name)}.{key}"] = distribution
        return space

    def find_new_plugins(self, keys: Collection[str]) -> list[str]:
        """Return the installed plug-ins that are new to this scenario and that `keys` configure."""
        prefixes = {*keys, *(key.partition(".")[0] for key in keys)}
        return [
            name
            for name in get_installed_ranker_names()
            if name not in self.ensemble.weights
            and (f"ensemble.weights.{name}" in prefixes or _is_section_of_plugin(name, prefixes))
        ]

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting under its dotted name."""
        return _flatten_tree(self.model_dump(mode="json"))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with `settings`, dotted or nested, changed.

        Raises `InputError` for an unknown name or an invalid value.
        """
        tree, settings = self.model_dump(mode="json"), _flatten_tree(settings)
        for name in self.find_new_plugins(settings):
            tree["ensemble"]["weights"][name] = 0.0
            tree[get_section_name(name)] = _get_settings_class(name)().model_dump(mode="json")
        if settings.get("ensemble.kind") == "fixed" and self.ensemble.kind != "fixed":
            # The fixed ensemble is the paper's, so a signal source joins it only by name.
            for name in get_signal_source_names():
                tree["ensemble"]["weights"][name] = 0.0
        deployed_names = set(get_installed_ranker_names()).difference(get_signal_source_names())
        replica_keys = [f"serving.replicas.{name}" for name in sorted(deployed_names)]
        valid_keys = dict.fromkeys([*_flatten_tree(tree), *replica_keys])
        for key, value in settings.items():
            if key not in valid_keys:
                _reject_unknown_key(key, valid_keys, tree)
            *sections, name = key.split(".")
            branch = tree
            for section in sections:
                branch = branch[section]
            branch[name] = value
        try:
            return self.model_validate(tree)
        except ValidationError as error:
            raise InputError.from_validation_error(error) from None

    def redact_secrets(self) -> Self:
        """Return a copy to store, without credentials in URLs or a query in `augment.endpoint`."""
        settings = self.to_flat_dict()
        changed = {
            k: value for k, value in redact_settings(settings).items() if value != settings[k]
        }
        return self.with_settings(changed) if changed else self

    def with_policy(self, policy: str) -> Self:
        """Return the scenario in which the ranker `policy` ranks alone; for `localecb`, `self`."""
        if policy == ENSEMBLE:
            return self
        if policy not in (names := get_installed_ranker_names()):
            suggestion = format_suggestion(policy, [*names, ENSEMBLE])
            raise InputError(f"unknown policy {policy!r}; {suggestion}", "policy")
        weights = dict.fromkeys(self.ensemble.weights, 0.0) | {policy: 1.0}
        return self.with_settings({"ensemble": {"kind": "fixed", "weights": weights}})


def _is_section_of_plugin(ranker_name: str, section_names: set[str]) -> bool:
    """A plug-in with a reserved name must not break scenarios that only set that section."""
    section_name = get_section_name(ranker_name)
    return section_name in section_names and section_name not in Scenario.model_fields


def _get_settings_class(ranker_name: str) -> type[Section]:
    if ranker_name in _RESERVED_NAMES or get_section_name(ranker_name) in Scenario.model_fields:
        raise RankerError(f"ranker {ranker_name!r} has a reserved name", "ranker")
    return load_ranker_class(ranker_name).Settings


@cache
def _create_sections_model(ranker_names: tuple[str, ...]) -> type[Section]:
    """Return a pydantic model with the section of each of `ranker_names`, and no other field."""
    classes = {get_section_name(name): _get_settings_class(name) for name in ranker_names}
    fields: dict[str, Any] = {name: (section, section()) for name, section in classes.items()}
    return create_model("RankerSections", __base__=Section, **fields)


def _reject_unknown_key(key: str, valid_keys: Iterable[str], sections: Iterable[str]) -> None:
    if key.startswith("ensemble.weights."):
        load_ranker_class(key.removeprefix("ensemble.weights."))
    section = key.partition(".")[0]
    section_keys = [name for name in valid_keys if name.partition(".")[0] == section]
    suggestion = format_suggestion(key, section_keys or sections)
    raise InputError(f"unknown setting {key!r}; {suggestion}", key)


def redact_url(url: str) -> str:
    """Return `url` without a password, or query parameters whose names suggest a secret."""
    return _URL_CREDENTIALS.sub("", url).rstrip("?&") if "://" in url else url


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted `settings` without the secrets in their URLs."""
    redacted = {k: redact_url(v) if isinstance(v, str) else v for k, v in settings.items()}
    if endpoint := redacted.get("augment.endpoint"):
        redacted["augment.endpoint"] = endpoint.partition("?")[0]
    return redacted


def list_preset_names() -> list[str]:
    """Return the names that `load_scenario` accepts in place of a file."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_scenario(
    source: Scenario | str | Path | None = None, assignments: Iterable[str] = ()
) -> Scenario:
    """Load `source`, a YAML file or a preset's name, and apply the `KEY=VALUE` `assignments`."""
    scenario = source if isinstance(source, Scenario) else Scenario()
    settings = read_settings(None if isinstance(source, Scenario) else source, assignments)
    return scenario.with_settings(settings) if settings else scenario


def read_settings(
    source: str | Path | None, assignments: Iterable[str] = (), changes: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Return only the dotted settings that `source`, `changes` and `assignments` set.

    Where several of them set a key, the last of these wins.
    """
    settings = ({} if source is None else _flatten_tree(_read_file(source))) | _flatten_tree(
        changes
    )
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"expected KEY=VALUE, not {assignment!r}", key)
        settings |= _flatten_tree({key.strip(): _parse_yaml(text, key)})
    return settings


def _read_file(source: str | Path) -> dict[str, Any]:
    from localecb.filesystem.paths import parse_location

    file = parse_location(_PRESETS / f"{source}.yaml" if source in list_preset_names() else source)
    if not file.get_info().is_file:
        hint = format_suggestion(str(source), list_preset_names())
        raise InputError(f"no scenario file or preset named {str(source)!r}; {hint}", "scenario")
    settings = _parse_yaml(file.read_bytes(), str(source)) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{source} must map setting names to values", "scenario")
    return settings


class _Loader(yaml.SafeLoader):
    """Leaves numbers as text for pydantic: YAML 1.1 reads the id 007 as 7 and 11:30 as 690."""


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}", origin) from None


def _flatten_tree(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= _flatten_tree(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat
