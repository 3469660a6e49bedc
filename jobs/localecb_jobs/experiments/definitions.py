"""The papers' experiments, as tables of variants. `reproduce` runs them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from localecb.scenario import Scenario
from localecb.scenario.ranker_registry import get_builtin_ranker_names

PAPER_HIDDEN_LAYERS = [256, 512, 1024, 1024, 1024, 1024, 512, 256]
_BASELINE_BANDITS = ("linucb", "hybrid-linucb", "dlinucb", "adts", "factor-ucb")
_NO_RIDGE, _NO_HYPERNETWORK = {"hyperbandit.latent": 0}, {"hyperbandit.train_every": None}
_NO_EMBEDDING_FILES = {"embeddings.users": None, "embeddings.items": None}
_NO_WARM_START = {"augment.warm_start": None}


class Variant(NamedTuple):
    """One row of an experiment: a policy, and the dotted settings that override the scenario's."""

    label: str
    policy: str
    settings: dict[str, Any] = {}  # noqa: RUF012


class Experiment(NamedTuple):
    """A comparison of variants under one protocol."""

    title: str
    variants: list[Variant]
    """Each variant is compared with the first, by a paired t-test."""
    protocol: Literal["streaming", "early", "regret", "menu", "theme"] = "streaming"
    """`early` scores the first 10,000 events. The last three run on the simulator."""
    required_setting: str | None = None
    """The experiment is skipped if this setting is unset."""


def define_experiments(scenario: Scenario) -> dict[str, Experiment]:
    """Return all experiments by name.

    The ensemble experiment covers the rankers of `scenario`, plug-ins included. The experiments on
    the simulator use presets, so they cover the built-in rankers.
    """
    default = _make_hyperbandit_variant("hyperbandit", {})
    ranker_names, builtin_names = scenario.stored_ranker_names, get_builtin_ranker_names()
    return {
        "baselines": Experiment(
            "HyperBandit+ table 2: baselines",
            [
                default,
                *_make_rank_variants(1, 3, 5),
                *_make_default_variants(*_BASELINE_BANDITS, "hyperbandit-original"),
                *_make_default_variants("random", "popular", "favourites"),
            ],
        ),
        "embeddings": Experiment(
            "HyperBandit+ table 4: embeddings",
            [
                default,
                _make_hyperbandit_variant("derived embeddings", _NO_EMBEDDING_FILES),
                _make_hyperbandit_variant(
                    "one-hot time", {"hyperbandit.time_embedding": "one-hot"}
                ),
            ],
        ),
        "updates": Experiment(
            "HyperBandit+ table 5: ridge regression and hypernetwork",
            [
                default,
                _make_hyperbandit_variant("ridge only", _NO_HYPERNETWORK),
                _make_hyperbandit_variant("hypernetwork only", _NO_RIDGE),
                _make_hyperbandit_variant("neither", _NO_RIDGE | _NO_HYPERNETWORK),
            ],
        ),
        "settings": Experiment(
            "HyperBandit+ table 6: candidates and periods",
            [
                default,
                *(
                    _make_hyperbandit_variant(f"{count} candidates", {"replay.candidates": count})
                    for count in (20, 15, 10)
                ),
                _make_hyperbandit_variant(
                    "21 periods", {"features.day_parts": ["08:00", "14:00", "22:00"]}
                ),
                _make_hyperbandit_variant("7 periods", {"features.day_parts": ["00:00"]}),
            ],
        ),
        "rank": Experiment(
            "HyperBandit+ figure 9: rank", [default, *_make_rank_variants(1, 2, 3, 5, 7, 10, 14)]
        ),
        "restarts": Experiment(
            "HyperBandit+ figure 7: restarts", [default, *_make_default_variants("restart-ucb")]
        ),
        "network": Experiment(
            "HyperBandit+: the paper's own settings",
            [
                default,
                _make_hyperbandit_variant(
                    "8 hidden layers",
                    {"hyperbandit.hidden": PAPER_HIDDEN_LAYERS, "hyperbandit.learning_rate": 3e-4},
                ),
                _make_hyperbandit_variant(
                    "no forgetting, plain labels",
                    {"hyperbandit.forgetting": 1, "hyperbandit.balance_labels": False},
                ),
            ],
        ),
        "ensemble": Experiment(
            "LocalECB: the ensemble, its rankers, and without each",
            [
                *_make_ensemble_variants(ranker_names),
                *(
                    Variant(f"without {name}", "localecb", {f"ensemble.weights.{name}": 0})
                    for name in ranker_names
                ),
                Variant("without habits", "localecb", {"ensemble.habits": False}),
            ],
        ),
        "llm": Experiment(
            "HyperBandit+ figures 10 and 11: the LLM, over the first 10,000 events",
            [
                variant
                for policy in ("hyperbandit", "localecb", *_BASELINE_BANDITS)
                for variant in _make_llm_variants(policy)
            ],
            "early",
            required_setting="augment.warm_start",
        ),
        "llm-scale": Experiment(
            "HyperBandit+ tables 4 and 6: the LLM, over the whole log",
            [
                *_make_llm_variants("hyperbandit"),
                _make_hyperbandit_variant("10,000 simulated rows", {"augment.warm_rows": 10_000}),
                *_make_llm_variants("localecb"),
            ],
            required_setting="augment.warm_start",
        ),
        "regret": Experiment(
            "Dynamic regret on the simulator, with periodic preferences",
            _make_ensemble_variants(builtin_names, "random"),
            "regret",
        ),
        "menu": Experiment(
            "LocalECB tables 1 to 3: menus",
            _make_ensemble_variants(builtin_names, "random", "favourites", "specials"),
            "menu",
        ),
        "theme": Experiment(
            "LocalECB tables 4 to 6: themes",
            _make_ensemble_variants(builtin_names, "random", "popular"),
            "theme",
        ),
    }


def _make_default_variants(*policies: str) -> list[Variant]:
    return [Variant(policy, policy) for policy in policies]


def _make_hyperbandit_variant(label: str, settings: dict[str, Any]) -> Variant:
    return Variant(label, "hyperbandit", settings)


def _make_rank_variants(*ranks: int) -> list[Variant]:
    return [_make_hyperbandit_variant(f"rank {rank}", {"hyperbandit.rank": rank}) for rank in ranks]


def _make_ensemble_variants(ranker_names: Sequence[str], *baselines: str) -> list[Variant]:
    """Return the default ensemble, the LocalECB paper's, each ranker alone, and `baselines`."""
    # The paper's ensemble has fixed weights, and neither HyperBandit nor any plug-in.
    plugin_names = [name for name in ranker_names if name not in get_builtin_ranker_names()]
    paper_settings = {
        "ensemble.kind": "fixed",
        **{f"ensemble.weights.{name}": 0 for name in ("hyperbandit", *plugin_names)},
    }
    return [
        *_make_default_variants("localecb"),
        Variant("the paper's ensemble", "localecb", paper_settings),
        *_make_default_variants(*ranker_names, *baselines),
    ]


def _make_llm_variants(policy: str) -> list[Variant]:
    """Return `policy` with and without the LLM's embeddings and its warm start."""
    return [
        Variant(f"{policy}, both", policy),
        Variant(f"{policy}, LLM embeddings", policy, _NO_WARM_START),
        Variant(f"{policy}, LLM Start", policy, _NO_EMBEDDING_FILES),
        Variant(f"{policy}, neither", policy, _NO_WARM_START | _NO_EMBEDDING_FILES),
    ]
