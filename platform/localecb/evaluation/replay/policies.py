"""One interface, by name, to this project's policies and to the baselines."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints, kernel, without_refcount
from localecb.core.types import Requests, get_request
from localecb.ensemble.policy import OnlinePolicy
from localecb.errors import InputError, format_suggestion
from localecb.evaluation.baselines import BASELINES, build_baseline
from localecb.evaluation.baselines.base import Baseline
from localecb.evaluation.baselines.offline import OFFLINE_BASELINES
from localecb.logs.log import Log
from localecb.model.model import Model
from localecb.pipeline import training
from localecb.scenario import Scenario
from localecb.scenario.ranker_registry import get_builtin_ranker_names, get_installed_ranker_names
from localecb.scenario.scenario import ENSEMBLE

ORIGINAL_HYPERBANDIT = "hyperbandit-original"


def get_policy_names(protocol: str = "streaming") -> list[str]:
    """Return every name that `protocol` can replay: the rankers, the ensemble and the baselines."""
    names = [*get_installed_ranker_names(), ENSEMBLE, ORIGINAL_HYPERBANDIT, *BASELINES]
    return [*names, *OFFLINE_BASELINES] if protocol == "catalogue" else names


def check_policy_name(name: str, protocol: str = "streaming") -> None:
    """Raise `InputError` unless `name` identifies exactly one policy that `protocol` can replay."""
    if name not in (names := get_policy_names(protocol)):
        if name in OFFLINE_BASELINES:
            raise InputError(f"policy {name!r} runs only with --protocol catalogue", "policy")
        raise InputError(f"unknown policy {name!r}; {format_suggestion(name, names)}", "policy")
    if names.count(name) > 1:
        raise InputError(f"policy {name!r} names both a baseline and a ranker plug-in", "policy")


def make_policy_scenario(name: str, scenario: Scenario) -> Scenario:
    """Return `scenario` changed to run the policy `name`. Raises `InputError` if it is unknown."""
    check_policy_name(name)
    if name == ORIGINAL_HYPERBANDIT:
        # The 2023 algorithm has no Euler embedding, and nothing from an LLM.
        settings = {
            "hyperbandit.time_embedding": "one-hot",
            "embeddings.users": None,
            "embeddings.items": None,
            "augment.warm_start": None,
        }
        return scenario.with_settings(settings).with_policy("hyperbandit")
    # A baseline uses a model only for its shared features, and the first ranker is the cheapest.
    return scenario.with_policy(get_builtin_ranker_names()[0] if name in BASELINES else name)


@dataclass
class EvaluatedPolicy:
    """A model, or a `baseline` that reads the shared features of `model`."""

    model: Model
    baseline: Baseline | None

    @classmethod
    def from_initial_rows(cls, name: str, log: Log, initial_rows: Log, rng: Generator) -> Self:
        """Return the policy `name` with the items of `log`, fitted on `initial_rows` alone."""
        scenario = make_policy_scenario(name, log.scenario)
        model = training.initialize_model(log, scenario, initial_rows)
        create_scorer = BASELINES.get(name)
        baseline = build_baseline(create_scorer, model, log.user_ids) if create_scorer else None
        training.fit_initial_rows(model, initial_rows, rng, baseline)
        return cls(model, baseline)

    @classmethod
    def from_log(cls, name: str, log: Log) -> Self:
        """Return the policy `name` fitted on `log`. Ours are trained as by `localecb train`."""
        if name in BASELINES:
            return cls.from_initial_rows(name, log, log, np.random.default_rng(log.scenario.seed))
        scenario = make_policy_scenario(name, log.scenario)
        return cls(training.train_model(replace(log, scenario=scenario)), None)

    def get_online_policy(self) -> OnlinePolicy:
        """Return the policy for one chunk of rows. The model's arrays grow between chunks."""
        return self.baseline or self.model.state.build_policy()

    def fit_log(self, log: Log, rng: Generator) -> None:
        """Learn the rows of `log`, whose items the model must have."""
        training.fit_log(self.model, log, rng, self.get_online_policy)


@kernel
def score_baseline_arms(
    baseline: Baseline, requests: Requests, arms: Ints, rng: Generator
) -> Floats:
    """Return the baseline's scores, of shape (request_count, len(arms))."""
    baseline, scores = without_refcount(baseline), np.zeros((len(requests.user), len(arms)))
    for i in range(len(scores)):
        baseline.scorer.score_arms(
            baseline.features, get_request(requests, i), arms, rng, scores[i]
        )
    return scores
