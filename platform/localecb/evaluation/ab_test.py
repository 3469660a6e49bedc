"""A/B analysis of an experiment's buckets: reward per decision, lift and sample ratio mismatch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from localecb.core.coverage import JournalCoverage, JournalPosition
from localecb.core.tables import compute_stable_hash
from localecb.evaluation.intervals import (
    CLUSTER_COUNT,
    Interval,
    compute_confidence_sequence,
    estimate_ratio,
    get_verdict,
    sum_by_cluster,
)
from localecb.journal.reader import scan_journal
from localecb.journal.records import Experiment
from localecb.journal.reward_join import ClosedDecision
from localecb.journal.store import Journal
from localecb.scenario import Scenario

_MIN_USERS, _MIN_REWARDED_USERS = 30, 10
"""The sample size that each of two buckets needs for a verdict."""
_MAX_LOG_RATIO = 20.0
"""Keeps the bounds of a lift finite, since JSON cannot represent infinity."""
_MAX_SAMPLED_USERS = 200_000
"""The maximum number of user hashes that are kept for the test of the traffic split."""
_SPLIT_PRIOR_USERS, _SPLIT_BAYES_FACTOR = 100.0, 1000.0
"""The split test's false positive rate is at most 1 / `_SPLIT_BAYES_FACTOR`."""


class Comparison(NamedTuple):
    """One bucket's result against a reference bucket."""

    lift: Interval
    verdict: str
    unreliability_reason: str | None
    """Why `lift` is unreliable. If it is set, `verdict` is "cannot tell"."""


class ExperimentTotals:
    """Running sums of reward and decisions per bucket of one `experiment`, clustered by user.

    Holdout buckets are excluded unless `has_holdout`. A holdout ranks only requests with
    `candidates`, so if `has_holdout`, only those requests count, in every bucket.
    """

    def __init__(self, experiment: Experiment, scenario: Scenario, *, has_holdout: bool) -> None:
        self._experiment_id = experiment.id
        self._scenario = scenario
        self._has_holdout = has_holdout
        self._shares = {
            bucket.name: bucket.share
            for bucket in experiment.buckets
            if has_holdout or bucket.version
        }
        self._sums = {name: np.zeros((2, CLUSTER_COUNT)) for name in self._shares}
        """For each bucket, every cluster's total reward (row 0) and decision count (row 1)."""
        self._user_hashes = {name: set[int]() for name in self._shares}
        """For each bucket, its users' hashes that are divisible by `_sample_modulus`."""
        self._sample_modulus = 1

    def add(self, closed_decisions: Iterable[ClosedDecision]) -> None:
        """Add those of `closed_decisions` that belong to the experiment.

        Decisions without feedback count too, since getting feedback may depend on the slate.
        """
        rows_by_bucket = defaultdict(list)
        for decision, labeled_decision, *_ in closed_decisions:
            if (
                decision.experiment_id == self._experiment_id
                and decision.bucket in self._shares
                and decision.ranker == "localecb"
                and (decision.candidates is not None or not self._has_holdout)
            ):
                user_hash = compute_stable_hash(decision.user_id or decision.id)
                rows_by_bucket[decision.bucket].append((user_hash, sum(labeled_decision.rewards)))
        for name, rows in rows_by_bucket.items():
            hashes, rewards = map(np.array, zip(*rows, strict=True))
            clusters = hashes % CLUSTER_COUNT
            self._sums[name] += sum_by_cluster(clusters, rewards), sum_by_cluster(clusters)
            self._user_hashes[name].update(hashes[hashes % self._sample_modulus == 0].tolist())
        while sum(map(len, self._user_hashes.values())) > _MAX_SAMPLED_USERS:
            self._sample_modulus = modulus = 2 * self._sample_modulus
            for sample in self._user_hashes.values():
                sample.difference_update([value for value in sample if value % modulus])

    def count_decisions(self, bucket: str) -> int:
        """Return the number of decisions added for `bucket`, or 0 if the bucket is excluded."""
        return int(self._sums[bucket][1].sum()) if bucket in self._sums else 0

    def estimate_reward(self, bucket: str) -> Interval:
        """Return the mean reward per decision of `bucket`, with anytime-valid bounds."""
        value, errors = estimate_ratio(*self._sums[bucket])
        confidence = self._scenario.release.confidence
        return compute_confidence_sequence(value, errors, confidence, abs(value) or 1.0)

    def compare_buckets(self, bucket: str, reference: str) -> Comparison:
        """Return the relative lift of `bucket` over `reference`, with anytime-valid bounds."""
        value, errors = estimate_ratio(*self._sums[bucket])
        base, base_errors = estimate_ratio(*self._sums[reference])
        release = self._scenario.release
        if value > 0 and base > 0:
            # The logarithm of a ratio is closer to normal, and keeps the ratio's bounds above 0.
            log_ratio = compute_confidence_sequence(
                np.log(value / base), np.r_[errors / value, base_errors / base], release.confidence
            )
            lift = Interval(*np.expm1(np.minimum(log_ratio, _MAX_LOG_RATIO)).tolist())
        else:
            lift = compute_confidence_sequence(
                value - base, np.r_[errors, base_errors], release.confidence, abs(base) or 1.0
            ).divide_by(base)
        reason = self.find_split_mismatch() or self._find_insufficient_sample(bucket, reference)
        verdict = "cannot tell" if reason else get_verdict(lift, release.margin)
        return Comparison(lift, verdict, reason)

    def find_split_mismatch(self) -> str | None:
        """Return a message if the users per bucket contradict the configured shares, else None.

        This is the anytime-valid Dirichlet-multinomial test of Lindon and Malek (2022).
        """
        counts = np.array([len(hashes) for hashes in self._user_hashes.values()])
        shares = np.array(list(self._shares.values())) / sum(self._shares.values())
        prior = _SPLIT_PRIOR_USERS * shares
        log_factor = (gammaln(prior + counts) - gammaln(prior) - counts * np.log(shares)).sum()
        log_factor += gammaln(prior.sum()) - gammaln(prior.sum() + counts.sum())
        if log_factor < np.log(_SPLIT_BAYES_FACTOR):
            return None
        rows = zip(self._shares, counts / counts.sum(), shares, strict=True)
        details = ", ".join(
            f"{name} has {observed:.1%} for {expected:.1%}" for name, observed, expected in rows
        )
        return f"the split of users does not match the buckets' shares: {details}"

    def _find_insufficient_sample(self, *buckets: str) -> str | None:
        """Return a message about the first of `buckets` with too few users, or None."""
        for bucket in buckets:
            rewarded_count, user_count = np.count_nonzero(self._sums[bucket], axis=1)
            if user_count < _MIN_USERS or rewarded_count < _MIN_REWARDED_USERS:
                return (
                    f"bucket {bucket} has only {user_count} users, "
                    f"{rewarded_count} of them with a reward"
                )
        return None


def read_experiment(
    journal: Journal,
    scenario: Scenario,
    start: JournalPosition,
    end: JournalPosition,
    totals: ExperimentTotals,
) -> None:
    """Add to `totals` the retained decisions from the experiment's `start` to `end`."""
    coverage = JournalCoverage(start, end)
    for _, event in scan_journal(journal, scenario, coverage, end, includes_open=True):
        if isinstance(event, list) and event:
            totals.add(event)
