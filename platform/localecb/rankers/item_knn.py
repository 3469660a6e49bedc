"""item-knn: scores an item by the user's own history with it, and with its neighbours.

An item's neighbours are the items that most often came shortly before it in users' positives. Each
item keeps them in a fixed number of buckets. A neighbour's arm determines its bucket, and a
weighted majority vote decides among those that collide.
"""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import Field

from localecb.core.component import get_decay_rate
from localecb.core.jit import Floats, Ints, dot, inline_jit, shared_jit
from localecb.core.numerics import (
    NEVER,
    compute_decay,
    compute_upper_bounds,
    gather_by_arm,
    log_float32,
    logit,
    sigmoid,
)
from localecb.core.tables import DEFAULT_ROW, Arrays, ArraySpec
from localecb.core.types import Outcome, Ownership, Request
from localecb.rankers import long_history
from localecb.rankers.base import RankerSettings
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.rankers.long_history import (
    LAST_DAY,
    LONG_COUNT,
    RECENT_COUNT,
    SHORT_COUNT,
    LongHistory,
)
from localecb.scenario.section import Changeable

_SIGNAL_PRIORS = {
    # Of an item in the user's long history.
    "own count": (0.5, 0.1),
    "own recent count": (0.1, 0.03),
    "in history": (0.0, 0.3),
    "days since last use": (0.0, 0.03),
    "user's sessions": (0.0, 0.03),
    "user's distinct items": (0.0, 0.03),
    "user's repeat rate": (0.0, 0.03),
    "item's repeat rate, in history": (0.0, 0.03),
    "item's popularity, in history": (0.0, 0.03),
    "neighbours, in history": (0.0, 0.03),
    # Of any other item.
    "item's repeat rate": (0.0, 0.03),
    "neighbours": (0.1, 0.03),
    # Of both.
    "recent neighbours": (0.1, 0.03),
    "neighbours in this session": (0.1, 0.03),
    "neighbour of recent items": (0.1, 0.03),
}
_SIGNAL_COUNT = len(_SIGNAL_PRIORS)
_PRIOR_WEIGHTS = np.array([mean for mean, _ in _SIGNAL_PRIORS.values()])
_DAY, _CLICKS, _VIEWS, _REPEATS = range(4)
_SHRINKAGE = 10.0
"""Added to both items' counts in the cosine similarity, so that rare items are less similar."""
_SIMILARITY_SCALE = 100.0
_RECENT_WEIGHTS = 0.5 ** (np.arange(RECENT_COUNT) / 10)
"""The weight of a recent item halves every ten positives."""
_SESSION_DECAY = 12.0
"""Halvings per day of an item's weight in the current session."""
_RATE_PRIOR_VIEWS = 4.0
_SUCCESSOR_ROWS, _SUCCESSOR_COUNT, _MAX_VOTES = 8192, 4, 1000
_REVERSE_COUNT = 8
"""The number of recent items whose own neighbours are read, for retrieval and as a signal."""


class ItemKnnSettings(RankerSettings):
    history_bytes: int = Field(default=4096, ge=64, le=2**16)
    """Maximum size of a user's long history. An item takes 16 bytes."""
    neighbours: int = Field(default=256, ge=1, le=4096)
    """Maximum neighbours of an item, at 8 bytes each."""
    alpha: Annotated[float, Changeable] = Field(default=1.0, ge=0)
    """Standard deviations of optimism, when it ranks alone."""


class ItemKnnKernel(NamedTuple):
    """The `RankerKernel` of `ItemKnn`.

    Its update inputs are the user's recent arms, their weights, and the weight of a repeat.
    """

    history: LongHistory
    neighbour_arms: Ints
    neighbour_weights: Floats
    """Co-occurrences, each divided by the neighbour's side of the cosine's denominator."""
    arm_counts: Floats
    successors: Floats
    """For retrieval: pairs of an arm and its votes to be the next positive, by the earlier arm."""
    decay_rate: float
    alpha: float

    @inline_jit
    def predict(self, request: Request, arms: Ints, mean: Floats, std: Floats) -> None:
        """Write each arm's click rate, raised by its signals at their prior weights."""
        signals = np.zeros((len(arms), _SIGNAL_COUNT + 1), np.float32)[:, 1:]
        _write_neighbour_signals(self, request.user, request.day, arms, signals)
        for index, arm in enumerate(arms):
            counts = self.arm_counts[arm]
            decay = compute_decay(request.day - counts[_DAY], self.decay_rate)
            views = decay * counts[_VIEWS] + _RATE_PRIOR_VIEWS
            rate = min((decay * counts[_CLICKS] + 1.0) / views, 1.0)
            mean[index] = sigmoid(logit(rate, 1e-4) + dot(_PRIOR_WEIGHTS, signals[index]))
            std[index] = math.sqrt(1.0 / views)

    @inline_jit
    def explore(self, mean: Floats, std: Floats, rng: Generator, scores: Floats) -> None:
        compute_upper_bounds(mean, std, self.alpha, scores)

    @inline_jit
    def score_for_retrieval(self, request: Request, arms: Ints, scores: Floats) -> None:
        """Score the user's own items by their count, and the recent ones' neighbours up to 1."""
        score_by_arm = np.full(_count_arm_rows(self), -np.inf, np.float32)
        for recent_arm in self.history.recent_arms[request.user, :_REVERSE_COUNT]:
            if DEFAULT_ROW < recent_arm < len(score_by_arm):
                scale = 5.0 / math.sqrt(self.arm_counts[recent_arm, _CLICKS] + _SHRINKAGE)
                for i, arm in enumerate(self.neighbour_arms[recent_arm]):
                    if DEFAULT_ROW < arm < len(score_by_arm):
                        similarity = scale * self.neighbour_weights[recent_arm, i]
                        score_by_arm[arm] = min(max(score_by_arm[arm], 0.0) + similarity, 1.0)
                successors = self.successors[recent_arm % _SUCCESSOR_ROWS]
                for i in range(_SUCCESSOR_COUNT):
                    successor, votes = successors[i, 0], successors[i, 1]
                    if votes > 1 and successor < len(score_by_arm):
                        score = min(scale * scale * votes / 5.0, 1.0)
                        score_by_arm[int(successor)] = max(score_by_arm[int(successor)], score)
        entries = self.history.history_entries[request.user]
        for slot, arm in enumerate(long_history.get_history_arms(self.history, request.user)):
            if arm < len(score_by_arm):
                count = long_history.get_count(entries[slot], LONG_COUNT, request.day)
                score_by_arm[arm] = max(score_by_arm[arm], 0.0) + count
        gather_by_arm(score_by_arm, arms, scores)

    @inline_jit
    def write_signals(
        self, request: Request, arms: Ints, predictions: Floats, signals: Floats, bonuses: Floats
    ) -> None:
        _write_neighbour_signals(self, request.user, request.day, arms, signals)

    @inline_jit
    def write_update_inputs(self, request: Request, arm: int, update_inputs: Floats) -> None:
        history, user = self.history, request.user
        for lag, recent_arm in enumerate(history.recent_arms[user]):
            count = self.arm_counts[recent_arm, _CLICKS] + _SHRINKAGE
            update_inputs[lag] = recent_arm
            update_inputs[RECENT_COUNT + lag] = 1.0 / math.sqrt((lag + 1) * count)
        slot = long_history.find_slot(history.history_arms[user], arm)
        novelty = long_history.get_novelty(history, user, slot, request.day) if slot >= 0 else 0.0
        update_inputs[-1] = novelty

    @inline_jit
    def update(
        self, request: Request, outcome: Outcome, update_inputs: Floats, ownership: Ownership
    ) -> None:
        click = outcome.weight * outcome.reward
        if ownership.arm:
            _update_arm(self, request.day, outcome, update_inputs)
        if ownership.model and click > 0 and update_inputs[0] != DEFAULT_ROW:
            _add_successor(self.successors[int(update_inputs[0]) % _SUCCESSOR_ROWS], outcome.arm)
        if ownership.user and click > 0:
            long_history.add_positive(self.history, request.user, outcome.arm, request.day, click)


class ItemKnn(CompiledRanker):
    """Item-to-item collaborative filtering, over a history of hundreds of items per user."""

    name = "item-knn"
    sort_order = 6
    Settings = ItemKnnSettings
    kernel_class = ItemKnnKernel
    is_signal_source = True
    retrieval_share = 4.0
    signal_priors = _SIGNAL_PRIORS
    update_input_count = 2 * RECENT_COUNT + 1
    extended_tuning_space = {
        "history_bytes": {"choice": [1024, 4096, 16384]},
        "neighbours": {"choice": [64, 256, 1024]},
    }
    settings: ItemKnnSettings

    def declare_state(self) -> Mapping[str, ArraySpec]:
        return {
            **long_history.declare_history_arrays(self.settings.history_bytes),
            "neighbour_arms": ArraySpec("arm", (self.settings.neighbours,), np.int32),
            "neighbour_weights": ArraySpec("arm", (self.settings.neighbours,)),
            "successors": ArraySpec("model", (_SUCCESSOR_ROWS, _SUCCESSOR_COUNT, 2)),
            "arm_counts": ArraySpec("arm", (4,), np.float64, [NEVER, 0, 0, 0]),
        }

    def get_constants(self) -> Mapping[str, float]:
        return {"decay_rate": get_decay_rate(self.scenario), "alpha": self.settings.alpha}

    def is_retrieval_source(self) -> bool:
        return self.name in self.scenario.ranker_names

    def convert_user_rows(self, rows: Arrays, arms: Ints, day_shift: float) -> Arrays:
        return long_history.convert_rows(rows, arms, day_shift)


@shared_jit
def _write_neighbour_signals(
    ranker: ItemKnnKernel, user: int, day: float, arms: Ints, signals: Floats
) -> None:
    history = ranker.history
    own_arms, entries = long_history.get_history_arms(history, user), history.history_entries[user]
    if not len(own_arms):
        return
    bucket_arms, weights = _assign_buckets(ranker, user, day, own_arms)
    reverse_weights = np.zeros(_REVERSE_COUNT, np.float32)
    recent_arms = np.zeros(_REVERSE_COUNT, np.int32)
    for lag in range(_REVERSE_COUNT):
        # A replica can receive a user's rows before it receives a new arm.
        if history.recent_arms[user, lag] < _count_arm_rows(ranker):
            recent_arms[lag] = history.recent_arms[user, lag]
        count = min(len(own_arms), _REVERSE_COUNT) * (
            ranker.arm_counts[recent_arms[lag], _CLICKS] + _SHRINKAGE
        )
        reverse_weights[lag] = _RECENT_WEIGHTS[lag] / math.sqrt(count)
    log_sessions, log_item_count, log_repeat_rate = long_history.summarize_user(history, user, day)

    for index, arm in enumerate(arms):
        counts, output = ranker.arm_counts[arm], signals[index]
        neighbours, cooccurrences = ranker.neighbour_arms[arm], ranker.neighbour_weights[arm]
        overall, recent, session = np.float32(0.0), np.float32(0.0), np.float32(0.0)
        for bucket in range(len(bucket_arms)):
            count = cooccurrences[bucket] * np.float32(neighbours[bucket] == bucket_arms[bucket])
            overall += count * weights[0, bucket]
            recent += count * weights[1, bucket]
            session += count * weights[2, bucket]
        scale = _SIMILARITY_SCALE / math.sqrt(counts[_CLICKS] + _SHRINKAGE)
        similarity, output[12] = _log1p(scale * overall), _log1p(scale * recent)
        output[13] = _log1p(scale * session) if session else 0.0
        own_bucket, reverse = _get_bucket(arm, len(bucket_arms)), 0.0
        for lag, weight in enumerate(reverse_weights):
            if ranker.neighbour_arms[recent_arms[lag], own_bucket] == arm:
                reverse += weight * ranker.neighbour_weights[recent_arms[lag], own_bucket]
        output[14] = _log1p(_SIMILARITY_SCALE * reverse)
        first_uses = max(counts[_CLICKS] - counts[_REPEATS], 0.0)
        item_repeat_rate = log_float32((counts[_REPEATS] + 1.0) / (first_uses + 2.0))
        slot = long_history.find_slot(own_arms, arm)
        if slot < 0:
            output[10], output[11] = item_repeat_rate, similarity
            continue
        entry = entries[slot]
        output[0] = _log1p(3 * long_history.get_count(entry, LONG_COUNT, day))
        output[1] = _log1p(3 * long_history.get_count(entry, SHORT_COUNT, day))
        output[2], output[3] = 1.0, _log1p(max(day - entry[LAST_DAY], 0.0)) - 2.0
        output[4], output[5], output[6] = log_sessions - 2.0, log_item_count - 3.0, log_repeat_rate
        output[7], output[8] = item_repeat_rate, _log1p(counts[_CLICKS]) / 2 - 2.0
        output[9] = similarity


@inline_jit
def _assign_buckets(
    ranker: ItemKnnKernel, user: int, day: float, own_arms: Ints
) -> tuple[Ints, Floats]:
    """Return the user's arm in each bucket, and its overall, recent and session weights.

    Of arms that collide, a recent one or else the one with the highest count is kept.
    """
    entries, bucket_count = ranker.history.history_entries[user], ranker.neighbour_arms.shape[1]
    bucket_arms, weights = np.zeros(bucket_count, np.int32), np.zeros((3, bucket_count), np.float32)
    total_count = 1e-9
    for slot in range(len(own_arms)):
        total_count += entries[slot, LONG_COUNT]
    for slot, arm in enumerate(own_arms):
        bucket = _get_bucket(arm, bucket_count)
        weight = math.sqrt(entries[slot, LONG_COUNT] / total_count)
        if weight > weights[0, bucket]:
            bucket_arms[bucket], weights[0, bucket] = arm, weight
    recent_arms, norm = ranker.history.recent_arms[user], 1e-9
    for lag in range(min(len(own_arms), RECENT_COUNT)):
        norm += _RECENT_WEIGHTS[lag] ** 2
    for lag in range(RECENT_COUNT - 1, -1, -1):
        slot = long_history.find_slot(own_arms, recent_arms[lag])
        if slot >= 0:
            bucket, age = _get_bucket(own_arms[slot], bucket_count), day - entries[slot, LAST_DAY]
            bucket_arms[bucket] = own_arms[slot]
            weights[0, bucket] = math.sqrt(entries[slot, LONG_COUNT] / total_count)
            weights[1, bucket] = _RECENT_WEIGHTS[lag] / math.sqrt(norm)
            weights[2, bucket] = compute_decay(age, _SESSION_DECAY) if age < 1 else 0.0
    return bucket_arms, weights


@inline_jit
def _count_arm_rows(ranker: ItemKnnKernel) -> int:
    """The arrays differ in length while another thread grows them."""
    return min(len(ranker.arm_counts), len(ranker.neighbour_arms), len(ranker.neighbour_weights))


@inline_jit
def _get_bucket(arm: int, bucket_count: int) -> np.uint32:
    return np.uint32(np.uint32(arm) % np.uint32(bucket_count))


@inline_jit
def _log1p(x: float | np.floating) -> np.float32:
    return log_float32(1.0 + x)


@inline_jit
def _add_successor(successors: Floats, arm: int) -> None:
    """Vote for `arm`. If it has no entry, it cancels a vote of the entry with the fewest."""
    min_index = 0
    for index in range(len(successors)):
        if successors[index, 0] == arm:
            successors[index, 1] = min(successors[index, 1] + 1, _MAX_VOTES)
            return
        if successors[index, 1] < successors[min_index, 1]:
            min_index = index
    if successors[min_index, 1] > 1:
        successors[min_index, 1] -= 1
    else:
        successors[min_index, 0], successors[min_index, 1] = arm, 1


@shared_jit
def _update_arm(ranker: ItemKnnKernel, day: float, outcome: Outcome, update_inputs: Floats) -> None:
    counts, click = ranker.arm_counts[outcome.arm], outcome.weight * outcome.reward
    neighbours, weights = ranker.neighbour_arms[outcome.arm], ranker.neighbour_weights[outcome.arm]
    decay = compute_decay(day - counts[_DAY], ranker.decay_rate)
    counts[_DAY] = max(counts[_DAY], day)
    counts[_CLICKS] = decay * counts[_CLICKS] + click
    counts[_VIEWS] = decay * counts[_VIEWS] + outcome.weight
    counts[_REPEATS] = decay * counts[_REPEATS] + click * update_inputs[-1]
    for i in range(len(weights)):
        weights[i] *= np.float32(decay)
    for lag in range(RECENT_COUNT if click > 0 else 0):
        arm, weight = int(update_inputs[lag]), click * update_inputs[RECENT_COUNT + lag]
        if arm == DEFAULT_ROW or arm == outcome.arm:
            continue
        bucket = _get_bucket(arm, len(neighbours))
        if neighbours[bucket] == arm:
            weights[bucket] += weight
        elif weights[bucket] <= weight:
            neighbours[bucket], weights[bucket] = arm, weight
        else:
            weights[bucket] -= weight
