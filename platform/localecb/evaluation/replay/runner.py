"""The loop that replays a stream, for every policy and baseline."""

import time
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Flags, Ints, kernel, without_refcount
from localecb.core.types import Outcomes, Requests, get_outcome, get_request, select_rows
from localecb.ensemble.policy import OnlinePolicy, Policy
from localecb.evaluation.replay.policies import EvaluatedPolicy
from localecb.evaluation.replay.streaming import Stream
from localecb.model.model import Model
from localecb.pipeline import trainers, training
from localecb.pipeline.minibatches import choose_arms, fit_minibatches


class ReplayResult(NamedTuple):
    """What a policy chose in a replay, and its model at the end."""

    chosen_indices: Ints
    """For each row, the index of the chosen arm among its candidates."""
    model: Model
    duration_seconds: float


class _ReplayChunk(NamedTuple):
    """Rows of a stream. Replaying them writes `chosen_indices`, and the scored `outcomes`."""

    requests: Requests
    outcomes: Outcomes
    is_scored: Flags
    candidates: Ints
    """Arms, of shape (row_count, candidate_count)."""
    rewards: Flags
    """Like `candidates`."""
    chosen_indices: Ints


def run_replay(
    stream: Stream,
    policy: str,
    progress: training.ProgressCallback = lambda rows: None,
    chosen_indices: Ints | None = None,
) -> ReplayResult:
    """Replay `stream` with the policy named `policy`.

    Embeddings are fitted only on the rows before the first scored event. `chosen_indices`, if
    given, is filled in as the replay advances.
    """
    start_time, first_scored = time.perf_counter(), int(stream.is_scored.argmax())
    rng = np.random.default_rng([stream.log.scenario.seed, 2])
    initial_rows = stream.log.take(slice(first_scored))
    evaluated = EvaluatedPolicy.from_initial_rows(policy, stream.log, initial_rows, rng)
    progress(first_scored)
    if chosen_indices is None:
        chosen_indices = np.zeros(len(stream.log), np.int32)
    model, remainder = evaluated.model, stream.take(slice(first_scored, None))
    arms, catalogue = model.catalogue.arms.find(remainder.log.item_ids), model.catalogue.listed_arms
    for rows, requests, user_embeddings in training.iterate_chunks(model, remainder.log):
        log, is_scored, candidates, rewards = remainder.take(rows)
        outcomes, indices = (
            training.make_log_outcomes(model, log, arms),
            chosen_indices[first_scored:][rows],
        )
        chunk = _ReplayChunk(requests, outcomes, is_scored, arms[candidates], rewards, indices)
        online_policy = evaluated.get_online_policy()
        if isinstance(online_policy, Policy) and model.state.layout.batch_rankers:
            outcomes = _replay_minibatches(model, online_policy, chunk, catalogue, rng)
        else:
            _replay_rows(online_policy, chunk, catalogue, rng)
        if trainers.has_active_trainer(model):
            trainers.buffer_and_train(model, requests, outcomes, user_embeddings, chunk.candidates)
        progress(len(user_embeddings))
    return ReplayResult(chosen_indices, model, time.perf_counter() - start_time)


def warm_up_replay(stream: Stream, policy: str) -> None:
    """Load and compile all that `policy` needs, so that a timed replay does not include it."""
    first_scored = int(stream.is_scored.argmax())
    sample = stream.take(slice(max(first_scored - 100, 0), first_scored + 100))
    settings = {
        "hyperbandit.train_every": 50,
        "hyperbandit.hidden": [4],
        "augment.warm_start": None,
    }
    run_replay(sample._replace(log=sample.log.with_settings(settings)), policy)


@kernel
def _replay_rows(
    policy: OnlinePolicy, chunk: _ReplayChunk, catalogue: Ints, rng: Generator
) -> None:
    policy = without_refcount(policy)
    requests, outcomes, is_scored, candidates, rewards, chosen_indices = without_refcount(chunk)
    for i in range(len(is_scored)):
        request = get_request(requests, i)
        if is_scored[i]:
            index = chosen_indices[i] = policy.choose_arm(request, candidates[i], rng)
            outcomes.arm[i], outcomes.reward[i] = candidates[i, index], rewards[i, index]
            row_outcomes = [get_outcome(outcomes, i)]
        else:
            row_outcomes = policy.sample_negatives(
                request, get_outcome(outcomes, i), catalogue, rng
            )
        policy.learn_outcomes(request, row_outcomes)


def _replay_minibatches(
    model: Model, policy: Policy, chunk: _ReplayChunk, catalogue: Ints, rng: Generator
) -> Outcomes:
    requests, outcomes, is_scored, candidates, rewards, chosen_indices = chunk

    def fill_outcomes(minibatch: slice) -> None:
        if len(rows := minibatch.start + np.flatnonzero(is_scored[minibatch])):
            indices = choose_arms(model, policy, select_rows(requests, rows), candidates[rows], rng)
            chosen_indices[rows] = indices
            outcomes.arm[rows] = candidates[rows, indices]
            outcomes.reward[rows] = rewards[rows, indices]

    return fit_minibatches(
        model, policy, requests, outcomes, ~is_scored, catalogue, rng, fill_outcomes
    )
