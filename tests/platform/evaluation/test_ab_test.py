"""A/B experiments: when they start, their hash salts, and their intervals under repeated reads."""

import numpy as np
import pytest
from scipy import integrate, stats

from localecb.evaluation.intervals import compute_confidence_sequence
from localecb.journal.records import ExperimentBucket
from localecb.journal.store import Journal
from localecb.online.buckets import get_bucket_index
from localecb.online.experiments import find_experiment, start_experiment
from support.experiments import measure_rates


def make_buckets(challenger_version, canary_share=0.1):
    return [
        ExperimentBucket("main", 1 - canary_share, "1", True),
        ExperimentBucket("canary", canary_share, challenger_version, True),
    ]


def find_canary_users(experiment):
    shares = [bucket.share for bucket in experiment.buckets]
    return {user for user in range(5000) if get_bucket_index(str(user), experiment.salt, shares)}


def test_each_bucket_change_starts_an_experiment_and_a_new_version_reassigns_users(tmp_path):
    journal = Journal(f"sqlite:///{tmp_path}/journal.db", "name")
    journal.create_tables()
    first = start_experiment(journal, make_buckets("2"))
    assert start_experiment(journal, make_buckets("2")) == first
    enlarged, replaced = (start_experiment(journal, make_buckets(version, 0.2)) for version in "23")
    assert find_canary_users(first) < find_canary_users(enlarged)
    common_users = find_canary_users(enlarged) & find_canary_users(replaced)
    assert len(common_users) == pytest.approx(200, abs=50)
    assert start_experiment(journal, [ExperimentBucket("main", 1, "1", True)]) is None
    restarted = start_experiment(journal, make_buckets("3", 0.2))
    assert len({first.id, enlarged.id, replaced.id, restarted.id}) == 4
    assert find_experiment(journal, make_buckets("3", 0.2))[1] == restarted


def test_confidence_sequence_ends_where_the_mixture_likelihood_ratio_is_twenty():
    standard_error = 0.04
    radius = compute_confidence_sequence(0.0, np.array([standard_error]), 0.95, 1.0).high

    def compute_density(effect):
        return stats.norm.pdf(radius, effect, standard_error) * stats.norm.pdf(effect, 0, 0.1)

    ratio = integrate.quad(compute_density, -1, 1)[0] / stats.norm.pdf(radius, 0, standard_error)
    assert ratio == pytest.approx(20)


def test_worse_challenger_is_rarely_promoted_under_daily_reads():
    assert measure_rates(-0.1, 200)["promoted"] <= 0.05


def test_identical_challenger_is_rarely_better_under_daily_reads():
    assert measure_rates(0.0, 200)["better"] <= 0.05


def test_much_better_challenger_is_promoted():
    assert measure_rates(0.5, 1000, experiment_count=10)["better"] >= 0.9
