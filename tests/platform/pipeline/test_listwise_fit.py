"""The softmax fit of the stacking weights, and the queries on which it runs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from localecb import read_log
from localecb.pipeline import training
from localecb.pipeline.listwise_fit import Query, QuerySampler, fit_softmax
from support.data import make_check_in_log, make_scenario

SPLIT_ROW = 1000


@pytest.mark.parametrize("prior_variance", [0.01, 10.0])
def test_fit_softmax_matches_scipy(prior_variance):
    rng, queries, prior_weights = np.random.default_rng(0), [], np.array([-2.0, 0.5, 0.0, 0.3])
    for length in rng.integers(1, 12, 150):
        # The last signal is constant, so only the prior determines its weight.
        signals = np.c_[rng.normal(size=(length, 3)), np.ones(length)].astype(np.float32)
        labels = rng.multinomial(2, softmax(signals @ [1.5, -1.0, 0.0, 0.0])) * rng.uniform(0.2, 1)
        queries.append(Query(signals, labels))

    def compute_loss(weights):
        likelihood = sum(labels @ log_softmax(signals @ weights) for signals, labels in queries)
        return np.square(weights - prior_weights).sum() / (2 * prior_variance) - likelihood

    expected = minimize(compute_loss, prior_weights).x
    assert fit_softmax(queries, prior_weights, prior_variance) == pytest.approx(expected, abs=3e-3)


class UnfilteredSampler(QuerySampler):
    """Keeps every query, whatever its labels, and records its row."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rows = []

    def _find_answers(self, row):
        self.rows.append(SPLIT_ROW + row)
        return np.arange(len(self._model.catalogue))


def sample_signals(log):
    """Train on `log`, and return the signals of each sampled query by its row."""
    initial_rows, later_rows = log.take(slice(SPLIT_ROW)), log.take(slice(SPLIT_ROW, None))
    model = training.initialize_model(log, log.scenario, initial_rows)
    rng = np.random.default_rng(0)
    training.fit_initial_rows(model, initial_rows, rng)
    sampler = UnfilteredSampler(model, initial_rows, later_rows, rng)
    build_policy = model.state.build_policy
    training.fit_log(model, later_rows, rng, build_policy, before_chunk=sampler.add_chunk)
    return {row: query.signals for row, query in zip(sampler.rows, sampler.queries, strict=True)}


def test_query_signals_do_not_depend_on_the_items_of_their_own_or_later_rows():
    scenario = make_scenario({"hyperbandit.train_every": 300, "ensemble.shortlist": 24})
    log = read_log(make_check_in_log(2200, item_count=200), scenario)
    signals = sample_signals(log)
    query_rows = sorted(signals)
    first_altered_row = query_rows[len(query_rows) // 2]
    item_indices = log.item_indices.copy()
    item_indices[first_altered_row:] = item_indices[first_altered_row:] % log.item_indices.max() + 1
    altered_signals = sample_signals(replace(log, item_indices=item_indices))
    for row in query_rows[: len(query_rows) // 2 + 1]:
        np.testing.assert_array_equal(altered_signals[row], signals[row])
    last_row = max(signals.keys() & altered_signals.keys())
    assert not np.array_equal(altered_signals[last_row], signals[last_row])
