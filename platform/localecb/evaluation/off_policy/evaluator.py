"""Off-policy evaluation of frozen models on logged decisions, in chunks of bounded size."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np
from scipy.special import expit

from localecb.core.jit import Floats
from localecb.evaluation.intervals import assign_clusters
from localecb.evaluation.off_policy.estimators import (
    OffPolicyEstimates,
    SlateBatch,
    TargetPredictions,
    compute_sampling_weights,
)
from localecb.evaluation.off_policy.logged_decisions import LoggedDecision
from localecb.features.position_bias import get_examination_probabilities
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.pipeline import ranking
from localecb.scenario import Scenario

_CHUNK_SIZE = 500
"""The number of decisions that are ranked in one batch."""
_PRIOR_EXAMINATIONS = 100.0
"""The weight of the overall reward rate in an item's smoothed rate, in examined impressions."""


def build_uniform_policy(scenario: Scenario, entries: Sequence[CatalogueEntry]) -> Model:
    """Return a model over `entries` that shows every eligible item with equal probability."""
    settings = {"exploration.uniform": 1, "rules.retrieval": "catalogue", "ensemble.kind": "fixed"}
    model = Model(scenario.with_settings(settings).with_policy("semi-ts"))
    model.put_entries(entries)
    return model


class TargetPolicy:
    """A frozen `model` under evaluation, and its off-policy `estimates`.

    With a learned ensemble, the reward model is that ensemble, scaled to the rewards logged so
    far. With a fixed one, it is each item's smoothed reward rate in the earlier chunks.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        scenario = model.scenario
        self.estimates = OffPolicyEstimates(scenario.release.confidence, scenario.reward.range)
        self._rng = np.random.default_rng(scenario.seed)
        self._slate_item_counts = Counter[str]()
        """How often each item occurs in the slates that this policy draws."""
        self._arm_rewards, self._arm_examinations = np.zeros(1), np.zeros(1)
        """For each arm, the sums of its logged rewards and examination probabilities."""
        self._predicted_reward = 0.0
        """The total reward that the unscaled reward model predicts for the logged slates."""

    @property
    def diversity(self) -> float:
        """The perplexity of the items in the policy's slates, as a fraction of the catalogue."""
        counts = self._slate_item_counts
        shares = np.array(list(counts.values())) / max(counts.total(), 1)
        entropy = -(shares * np.log(shares)).sum()
        return float(np.exp(entropy) / max(len(self.model.catalogue.listed_arms), len(shares), 1))

    def predict_chunk(
        self, decisions: Sequence[LoggedDecision], slates: SlateBatch
    ) -> TargetPredictions:
        """Rank the requests of `decisions`, and return their items' exposure and relevance.

        `slates` holds the same decisions as arrays. The reward model is updated with them.
        """
        requests = [decision.request for decision in decisions]
        slot_weights = np.zeros((len(decisions), max(request.k for request in requests)))
        for weights, decision, examination in zip(
            slot_weights, decisions, slates.examination_probabilities, strict=True
        ):
            slot_count = len(decision.positions)
            weights[decision.positions] = examination[:slot_count] / slot_count
        plan, predictions = ranking.plan_and_predict(
            self.model, requests, 0.0, self._rng, "localecb"
        )
        drawn = ranking.draw_slate_arrays(plan, predictions, self._rng, slot_weights)
        relevance = self._predict_relevance(plan, drawn.scores)
        starts = plan.eligible_arms.lists.starts

        # The index of each logged item among the eligible arms of all requests. Padding and
        # ineligible items keep -1, which selects the 0 that is appended below.
        logged_indices = np.full(slates.rewards.shape, -1)
        for i, decision in enumerate(decisions):
            indices = plan.find_indices(i, decision.item_ids)
            logged_indices[i, : len(indices)] = np.where(indices < 0, -1, starts[i] + indices)
            drawn_ids = plan.get_item_ids(i, drawn.indices[i, : drawn.lengths[i]])
            self._slate_item_counts.update(drawn_ids)
        logged_relevance = np.append(relevance, 0.0)[logged_indices]
        logged_exposure = np.append(drawn.exposure, 0.0)[logged_indices]
        cumulative_values = np.r_[0.0, (drawn.exposure * relevance).cumsum()]

        self._update_reward_model(decisions, slates, logged_relevance)
        scale = 1.0
        if plan.policy.is_learned:
            scale = self._arm_rewards.sum() / (self._predicted_reward or 1.0)
        slate_values = np.diff(cumulative_values[starts])
        return TargetPredictions(logged_exposure, scale * logged_relevance, scale * slate_values)

    def _predict_relevance(self, plan: ranking.RankingPlan, scores: Floats) -> Floats:
        """Return the unscaled relevance of every eligible arm of every request in `plan`.

        `scores` are the log-odds of the shortlisted arms. Any other arm gets the minimum
        relevance of its request's shortlist.
        """
        eligible, shortlists = plan.eligible_arms.lists, plan.scoring_request.shortlists
        if not plan.policy.is_learned:
            mean_rate = self._arm_rewards.sum() / max(self._arm_examinations.sum(), 1.0)
            rates = (self._arm_rewards + _PRIOR_EXAMINATIONS * mean_rate) / (
                self._arm_examinations + _PRIOR_EXAMINATIONS
            )
            return np.append(rates, mean_rate).take(eligible.arms, mode="clip")
        rates = expit(scores)
        min_rates = np.minimum.reduceat(np.append(rates, 1.0), shortlists.starts[:-1])
        relevance = np.repeat(min_rates, np.diff(eligible.starts))
        request_starts = np.repeat(eligible.starts[:-1], np.diff(shortlists.starts))
        relevance[request_starts + plan.shortlist_indices] = rates
        return relevance

    def _update_reward_model(
        self, decisions: Sequence[LoggedDecision], slates: SlateBatch, relevance: Floats
    ) -> None:
        """Add `slates` to the sums per arm. `relevance` is the unscaled one of their items."""
        catalogue, examination = self.model.catalogue, slates.examination_probabilities
        arms = catalogue.arms.find(item for decision in decisions for item in decision.item_ids)
        arm_count, is_filled = len(catalogue), examination > 0
        padding = 0, arm_count - len(self._arm_rewards)
        self._arm_rewards = np.pad(self._arm_rewards, padding) + np.bincount(
            arms, slates.rewards[is_filled], arm_count
        )
        self._arm_examinations = np.pad(self._arm_examinations, padding) + np.bincount(
            arms, examination[is_filled], arm_count
        )
        self._predicted_reward += float((examination * relevance).sum())


def evaluate_policies(
    targets: Sequence[TargetPolicy],
    decisions: Iterable[LoggedDecision],
    position_bias: list[float] | None,
) -> None:
    """Add `decisions` to the estimates of all `targets`.

    The targets share their sampling weights, so that comparisons between them are paired.
    `position_bias` is the setting `reward.position_bias`.
    """
    for chunk in batched(decisions, _CHUNK_SIZE, strict=False):
        slates = _build_slate_batch(chunk, position_bias, targets[0].estimates.decision_count)
        predictions = [target.predict_chunk(chunk, slates) for target in targets]
        mean_exposure = np.mean([prediction.exposure for prediction in predictions], 0)
        sampling_weights = compute_sampling_weights(slates, mean_exposure)
        for target, prediction in zip(targets, predictions, strict=True):
            target.estimates.add(slates, prediction, sampling_weights)


def _build_slate_batch(
    decisions: Sequence[LoggedDecision], position_bias: list[float] | None, first_index: int
) -> SlateBatch:
    """Convert `decisions` to padded arrays. `first_index` is the number of earlier decisions."""
    lengths = np.array([len(decision.positions) for decision in decisions])
    is_filled = np.arange(lengths.max()) < lengths[:, None]
    slates = SlateBatch(
        clusters=assign_clusters([decision.request.user_id for decision in decisions], first_index),
        examination_probabilities=np.zeros(is_filled.shape),
        propensities=np.ones(is_filled.shape),
        rewards=np.zeros(is_filled.shape),
        is_sampled=is_filled.copy(),
    )
    positions = np.concatenate([decision.positions for decision in decisions])
    examination = slates.examination_probabilities
    examination[is_filled] = get_examination_probabilities(position_bias, positions)
    for row, decision in zip(examination, decisions, strict=True):
        if decision.seen_rates is not None:
            row[: len(decision.seen_rates)] *= decision.seen_rates
    slates.propensities[is_filled] = np.concatenate([each.propensities for each in decisions])
    slates.rewards[is_filled] = np.concatenate([each.rewards for each in decisions])
    for is_sampled, decision in zip(slates.is_sampled, decisions, strict=True):
        if pins := decision.request.pinned:
            pinned_ids = [pin.item_id for pin in pins]
            is_sampled[: len(decision.item_ids)] = ~np.isin(decision.item_ids, pinned_ids)
    return slates
