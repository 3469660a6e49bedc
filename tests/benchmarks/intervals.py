"""Coverage of off-policy intervals, and promotion rates, in seeded trials with true values.

A policy's scores are the simulator's true log-odds plus fixed noise. Its slates are drawn by the
product's `draw_slate`.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from localecb import City, Scenario
from localecb.core.jit import Floats, kernel
from localecb.ensemble.slate import UNPINNED, CandidateSet, Exposure, SlateRule, draw_slate
from localecb.evaluation.intervals import CLUSTER_COUNT, get_verdict
from localecb.evaluation.off_policy.estimators import (
    OffPolicyEstimates,
    SlateBatch,
    TargetPredictions,
    compute_sampling_weights,
)

ITEM_COUNT, REQUEST_COUNT, REQUESTS_PER_USER = 40, 200_000, 5
USER_COUNT = REQUEST_COUNT // REQUESTS_PER_USER
CHAMPION_NOISE_STD = 0.7
DEFAULT_SCENARIO = Scenario()
DEFAULT_RULE = SlateRule(
    DEFAULT_SCENARIO.exploration.sharpness, DEFAULT_SCENARIO.exploration.uniform, 0.0
)
HIGH_EXPLORATION_RULE = SlateRule(1.0, 0.1, 0.0)


class SimulatedPolicy(NamedTuple):
    """A policy's scores and exposure, of shape (REQUEST_COUNT, ITEM_COUNT), and its true value."""

    scores: Floats
    exposure: Floats
    true_value: float


@kernel
def draw_slates(rule, scores, examination, rng):
    """Return a slate and its propensities for each row of `scores`, and every item's exposure.

    `examination` is the examination probability of each slot.
    """
    count, k = len(scores), len(examination)
    slates = np.empty((count, k), np.int32)
    propensities = np.empty((count, k))
    exposure = np.zeros(scores.shape)
    indices, categories = np.arange(ITEM_COUNT, dtype=np.int32), np.zeros(ITEM_COUNT, np.int32)
    for i in range(count):
        candidates = CandidateSet(
            indices, scores[i], categories[:0], categories, 1, np.full(k, UNPINNED, np.int32)
        )
        slates[i], propensities[i] = draw_slate(
            rule, candidates, rng, Exposure(examination / k, exposure[i])
        )
    return slates, propensities, exposure


class Simulation:
    """A population of requests for slates of length `k`, from which each trial samples users."""

    def __init__(self, k):
        self.rng = rng = np.random.default_rng(0)
        city = City(users=USER_COUNT, items=ITEM_COUNT)
        visits = city.visits(REQUEST_COUNT, 0, 7, rng)._replace(
            user=np.arange(REQUEST_COUNT) // REQUESTS_PER_USER
        )
        self.click_rates = city.compute_click_rates(
            visits, np.tile(np.arange(ITEM_COUNT), (REQUEST_COUNT, 1))
        )
        self.examination = 0.85 ** np.arange(k)
        self.shared_noise, self.independent_noise = rng.normal(size=(2, REQUEST_COUNT, ITEM_COUNT))
        self.champion = self.make_policy(CHAMPION_NOISE_STD, 0.0)

    def make_policy(self, noise_std, independent_fraction):
        """Return a policy with `independent_fraction` of its noise variance not the champion's."""
        scores = logit(self.click_rates) + noise_std * (
            np.sqrt(1 - independent_fraction) * self.shared_noise
            + np.sqrt(independent_fraction) * self.independent_noise
        )
        exposure = draw_slates(DEFAULT_RULE, scores, self.examination, self.rng)[2]
        return SimulatedPolicy(scores, exposure, (exposure * self.click_rates).sum(1).mean())

    def make_challenger(self, lift):
        """Return a policy whose true value has the relative `lift` over the champion's."""
        target_value = (1 + lift) * self.champion.true_value
        noise_std = brentq(
            lambda std: self.make_policy(std, 0.3).true_value - target_value, 0, 3, xtol=0.003
        )
        return self.make_policy(noise_std, 0.3)

    def run_trial(self, rule, targets, decision_count):
        """Return the estimates of `targets` on a log of the champion, drawn by `rule`."""
        return next(self.iter_looks(rule, targets, decision_count, 1))

    def iter_looks(self, rule, targets, decision_count, look_count):
        """Yield the estimates of `targets` after each of `look_count` equal parts of a new log."""
        users = self.rng.integers(USER_COUNT, size=decision_count // REQUESTS_PER_USER)
        requests = (REQUESTS_PER_USER * users[:, None] + np.arange(REQUESTS_PER_USER)).ravel()
        items, propensities, _ = draw_slates(
            rule, self.champion.scores[requests], self.examination, self.rng
        )
        examination = np.tile(self.examination, (decision_count, 1))
        rewards = (
            self.rng.random(items.shape) < self.click_rates[requests[:, None], items] * examination
        )
        clusters = np.arange(decision_count) // REQUESTS_PER_USER % CLUSTER_COUNT
        slates = SlateBatch(clusters, examination, propensities, 1.0 * rewards, examination > 0)
        predictions = []
        for target in targets:
            relevance, exposure = expit(target.scores[requests]), target.exposure[requests]
            logged_relevance = np.take_along_axis(relevance, items, 1)
            scale = rewards.sum() / (logged_relevance * examination).sum()
            predictions.append(
                TargetPredictions(
                    np.take_along_axis(exposure, items, 1),
                    scale * logged_relevance,
                    scale * (exposure * relevance).sum(1),
                )
            )
        weights = compute_sampling_weights(
            slates, np.mean([prediction.exposure for prediction in predictions], 0)
        )
        estimates = [OffPolicyEstimates(0.95) for _ in targets]
        for rows in np.array_split(np.arange(decision_count), look_count):
            for estimate, prediction in zip(estimates, predictions, strict=True):
                estimate.add(_take_rows(slates, rows), _take_rows(prediction, rows), weights[rows])
            yield estimates


def _take_rows(table, rows):
    return table._make(column[rows] for column in table)


def measure_coverage(simulation, rule, target, decision_count, trial_count):
    """Return table cells with each estimator's coverage, and its width relative to the ideal."""
    trials = [simulation.run_trial(rule, [target], decision_count)[0] for _ in range(trial_count)]
    cells = []
    for estimator in ("ips", "snips", "dr"):
        value, low, high = np.array([trial.estimate_reward(estimator) for trial in trials]).T
        coverage = ((low <= target.true_value) & (target.true_value <= high)).mean()
        relative_width = (high - low).mean() / (3.92 * value.std())
        cells.append(f"{coverage:.1%}, {relative_width:.2f}×")
    return " | ".join(cells)


def measure_promotion_rate(simulation, rule, target, trial_count, look_count):
    """Return the percentage of trials in which any of `look_count` analyses allows a promotion."""

    def is_promotable(challenger, champion):
        lift = challenger.estimate_lift(champion, is_single_look=look_count == 1)
        if challenger.find_unreliability_reason() or champion.find_unreliability_reason():
            return False
        return get_verdict(lift, DEFAULT_SCENARIO.release.margin) in ("better", "no worse")

    trials = (
        simulation.iter_looks(rule, [target, simulation.champion], 100_000, look_count)
        for _ in range(trial_count)
    )
    return f"{np.mean([any(is_promotable(*look) for look in trial) for trial in trials]):.0%}"


def main():
    """Print the table of coverage and promotion rates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--promotions", type=int, default=60)
    options = parser.parse_args()
    rate_headers = "10% worse promoted | 10% better promoted | Worse, 30 looks | Better, 30 looks"
    print(f"| Slots | Exploration | ips | snips | dr | {rate_headers} |")
    for k in (1, 10):
        simulation = Simulation(k)
        worse, better = simulation.make_challenger(-0.1), simulation.make_challenger(0.1)
        for label, rule in (("default", DEFAULT_RULE), ("more", HIGH_EXPLORATION_RULE)):
            coverage = measure_coverage(simulation, rule, better, 20_000, options.trials)
            rates = [
                measure_promotion_rate(simulation, rule, target, options.promotions, look_count)
                for look_count in (1, 30)
                for target in (worse, better)
            ]
            print(f"| {k} | {label} | {coverage} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
