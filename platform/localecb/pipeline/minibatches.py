"""Learns a log's rows in minibatches, for a model with rankers that are not compiled.

A kernel cannot call such a ranker, and calling it once per row would be slow. Each minibatch is
therefore learned as a service learns a block: its inputs are computed first, and then applied.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Flags, Ints
from localecb.core.tables import DEFAULT_ROW
from localecb.core.types import ArmLists, Outcomes, Requests, select_rows
from localecb.ensemble.kernels import EligibleArms, add_negative_samples, draw_slates
from localecb.ensemble.policy import Policy
from localecb.ensemble.slate import UNPINNED
from localecb.model.model import Model
from localecb.rankers import Batch

MINIBATCH_SIZE = 16


def fit_minibatches(
    model: Model,
    policy: Policy,
    requests: Requests,
    outcomes: Outcomes,
    needs_negatives: Flags,
    catalogue: Ints,
    rng: Generator,
    fill_outcomes: Callable[[slice], None] = lambda rows: None,
) -> Outcomes:
    """Learn one outcome per request, and return all that were learned, negative samples included.

    The rows that `needs_negatives` marks get samples from `catalogue`. `fill_outcomes` is called
    before each minibatch, and may write its rows of `outcomes`.
    """
    layout, arrays, learned = model.state.layout, model.state.get_arrays(), []
    for start in range(0, len(outcomes.arm), MINIBATCH_SIZE):
        fill_outcomes(rows := slice(start, start + MINIBATCH_SIZE))
        batch_requests, batch = select_rows(requests, rows), select_rows(outcomes, rows)
        batch = batch._replace(request=batch.request - start)
        if needs_negatives[rows].any():
            batch = add_negative_samples(
                policy, batch_requests, batch, needs_negatives[rows], catalogue, rng
            )
        update_inputs = layout.compute_update_inputs(policy, arrays, batch_requests, batch)
        ownership = np.ones((len(batch.arm), 4), np.bool_)
        ownership[:, 0] = batch_requests.user[batch.request] != DEFAULT_ROW
        ownership[:, 1] = batch_requests.segment[batch.request] != DEFAULT_ROW
        layout.apply_updates(policy, arrays, batch_requests, batch, update_inputs, ownership)
        learned.append(batch._replace(request=batch.request + start))
    return Outcomes._make(map(np.concatenate, zip(*learned, strict=True)))


def choose_arms(
    model: Model, policy: Policy, requests: Requests, candidates: Ints, rng: Generator
) -> Ints:
    """Return the column that `policy` draws in each row of `candidates`: (request_count, width)."""
    layout, arrays, (request_count, width) = (
        model.state.layout,
        model.state.get_arrays(),
        candidates.shape,
    )
    lists = ArmLists(candidates.ravel(), np.arange(request_count + 1) * width)
    predictions = layout.predict_all(policy, arrays, Batch(requests, lists), rng)
    pins = ArmLists(np.full(request_count, UNPINNED, np.int32), np.arange(request_count + 1))
    no_limits, no_weights = np.zeros(request_count, np.int64), np.empty((request_count, 0))
    eligible = EligibleArms(lists, pins, no_limits, model.catalogue.arm_categories)
    indices = np.tile(np.arange(width, dtype=np.int32), request_count)
    slates = draw_slates(
        policy, requests, eligible, lists, indices, predictions, no_weights, 1, rng
    )
    return slates.indices[:, 0]
