"""The inputs of a ranker's methods."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from localecb.core.jit import Floats, Ints, make_writable
from localecb.core.tables import Arrays
from localecb.core.types import ArmLists, Outcomes, Requests
from localecb.features.scaler import MAX_COLUMNS, encode_item_rows


class EncodedFeatures(NamedTuple):
    """Encoded fields, with one row per pair."""

    numbers: Floats
    """Of shape (pair_count, 41): the constant 1, then standard scores, with 0 for a missing one."""
    categories: Ints
    """Hashes in [1, 2²⁴] of categories and of the bins of numbers, padded with 0."""


class Batch:
    """Pairs of a request and an arm. Every property has one row per pair.

    `user`, `arm` and `segment` are row indices into the state arrays of that scope, and are valid
    for this call only. Row 0 is the default row: it stands for any unknown key.
    """

    def __init__(self, requests: Requests, lists: ArmLists) -> None:
        self.requests = requests
        """All encoded fields, with one row per request."""
        self.lists = lists

    def __len__(self) -> int:
        return len(self.lists.arms)

    @cached_property
    def request(self) -> Ints:
        """The index of each pair's request in `requests`, in ascending order."""
        starts = self.lists.starts
        return np.arange(len(starts) - 1).repeat(starts[1:] - starts[:-1])

    @property
    def arm(self) -> Ints:
        return self.lists.arms

    @property
    def user(self) -> Ints:
        return self.requests.user[self.request]

    @property
    def segment(self) -> Ints:
        return self.requests.segment[self.request]

    @property
    def day(self) -> Floats:
        """The time on the model's clock, in days. Outcomes may arrive slightly out of order."""
        return self.requests.day[self.request]

    @property
    def context(self) -> Floats:
        """The projected context and profile, of shape (pair_count, context_dimensions)."""
        return self.requests.context[self.request]

    @property
    def context_features(self) -> EncodedFeatures:
        """Every field of the context and the profile."""
        numbers = self.requests.numbers[self.request]
        numbers = np.pad(numbers, [(0, 0), (0, MAX_COLUMNS - numbers.shape[1])])
        return EncodedFeatures(numbers, self.requests.categories[self.request])

    def encode_items(self, state: Arrays) -> EncodedFeatures:
        """Return each pair's item attributes and candidate features. `state` is `predict`'s."""
        arrays = state["item_scaler"], state["item_entries"][self.arm], self.lists.candidate_entries
        return EncodedFeatures(*encode_item_rows(*map(make_writable, arrays)))


class OutcomeBatch(Batch):
    """Pairs of a request and a shown arm, each with its outcome, in the order of learning.

    An outcome counts as `weight` impressions and `weight * reward` clicks. `reward` is scaled to
    [0, 1] and then divided by the slot's examination probability, so it can exceed 1.
    """

    def __init__(
        self, requests: Requests, outcomes: Outcomes, update_inputs: Floats | None = None
    ) -> None:
        starts = outcomes.request.searchsorted(np.arange(len(requests.user) + 1))
        super().__init__(requests, ArmLists(outcomes.arm, starts, outcomes.candidate_entries))
        self.outcomes = outcomes
        self.reward, self.weight = outcomes.reward, outcomes.weight
        self.update_inputs = np.empty((len(self), 0)) if update_inputs is None else update_inputs
        """In `update`, the rows that `compute_update_inputs` returned for these outcomes."""


class TrainingBatch(NamedTuple):
    """What a `Trainer` receives for its buffer."""

    outcomes: OutcomeBatch
    user_embeddings: Floats
    """Of shape (request_count, dimensions), from before these outcomes were learned."""
    item_embeddings: Floats
    """Of shape (arm_count, dimensions)."""
    candidates: Ints
    """A sample of each request's eligible arms, padded with 0: (request_count, sample_size)."""


class LogSummary(NamedTuple):
    """The start of a training log, from which a ranker may initialise its state."""

    item_ids: list[str]
    arms: Ints
    """The arm of each of `item_ids`."""
    positive_counts: Any
    """A SciPy sparse matrix of shape (user_count, len(item_ids))."""
    mean_reward: float | None
    """Scaled to [0, 1]. None for a log that has only positives."""
