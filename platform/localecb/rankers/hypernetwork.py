"""The hypernetwork of HyperBandit+, from a period to its preference matrix (sections 4.3, 4.4)."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from localecb.core.jit import Floats, Ints, dot, kernel, without_refcount
from localecb.core.tables import DEFAULT_ROW, Arrays
from localecb.core.types import Outcomes, select_rows
from localecb.rankers.base import Ranker
from localecb.rankers.batches import TrainingBatch
from localecb.rankers.torch_trainer import TorchTrainer, use_single_thread


class ListExamples(NamedTuple):
    """The paper's buffer D_n, with one row per request."""

    user_embedding: Floats
    period: Ints
    arms: Ints
    """Of shape (request_count, list_length), padded with the default row."""
    labels: Floats
    """Like `arms`: 1 for a click, −1 for a skip, and 0 for a candidate that was not shown."""


def make_time_embedding(day_part_count: int, kind: str) -> Floats:
    """Return the network's input, with one row per period.

    A row is one-hot, or the period's position on the weekly and daily circles (equation 9).
    """
    if kind == "one-hot":
        return np.eye(7 * day_part_count, dtype=np.float32)
    day, day_part = np.divmod(np.arange(7 * day_part_count), day_part_count)
    weekly, daily = 2 * np.pi * (day + 1) / 7, 2 * np.pi * (day_part + 1) / day_part_count
    columns = [np.cos(weekly), np.sin(weekly), np.cos(daily), np.sin(daily)]
    return np.stack(columns, 1, dtype=np.float32)


class Hypernetwork(TorchTrainer):
    """The trainer of the `hyperbandit` ranker. It runs once per period, not per request."""

    examples_class = ListExamples

    def __init__(self, ranker: Ranker) -> None:
        self._ranker_settings = settings = ranker.settings
        _, self._row_count, self._column_count = ranker.declare_state()["preference"].shape
        day_part_count = len(ranker.scenario.features.day_parts)
        self._inputs = torch.from_numpy(
            make_time_embedding(day_part_count, settings.time_embedding)
        )
        if settings.rank:
            output_size = settings.rank * (self._row_count + self._column_count)
        else:
            output_size = self._row_count * self._column_count
        generator = torch.Generator().manual_seed(ranker.scenario.seed)
        tensors: list[torch.Tensor] = []
        for fan_in, fan_out in pairwise([self._inputs.shape[1], *settings.hidden, output_size]):
            matrix = torch.nn.init.xavier_normal_(torch.empty(fan_out, fan_in), generator=generator)
            tensors += [matrix.requires_grad_(), torch.zeros(fan_out, requires_grad=True)]
        super().__init__(tensors, settings)

    @use_single_thread()
    def compute_matrices(self) -> torch.Tensor:
        """Return Θ, of shape (period_count, item_feature_count, embedding_dimensions)."""
        values = self._inputs
        for layer in range(0, len(self._tensors), 2):
            values = values.relu() if layer else values
            values = torch.nn.functional.linear(values, *self._tensors[layer : layer + 2])
        rank, sizes = self._ranker_settings.rank, [self._row_count, self._column_count]
        if not rank:
            return values.view(-1, *sizes)
        left, right = values.view(len(values), -1, rank).split(sizes, 1)
        return left @ right.mT

    def get_published_arrays(self) -> Arrays:
        return {"preference": self.compute_matrices().detach().numpy()}

    def add_batch(self, batch: TrainingBatch) -> None:
        outcomes = batch.outcomes.outcomes
        if outcomes.sampling_odds.any():
            # The candidates take the role of the negative samples, with the label 0.
            outcomes = select_rows(outcomes, (outcomes.sampling_odds == 0) | (outcomes.reward > 0))
        arms, labels = _make_labeled_lists(outcomes, batch.candidates)
        periods = batch.outcomes.requests.period
        self.add_examples(ListExamples(batch.user_embeddings, periods, arms, labels))

    def train(self, state: Arrays) -> None:
        observed_features = state["item_embedding"][:, : self._ranker_settings.observed]
        self.fit_buffer(np.hstack([observed_features, state["coefficients"]]))

    def fit_buffer(self, item_features: Floats) -> None:
        """Fit and empty the buffer. `item_features` has shape (arm_count, item_feature_count)."""
        examples = self._take_buffer()
        labels = examples.labels
        if self._ranker_settings.balance_labels:
            labels = balance_labels(labels)
        targets = np.exp(labels) * (examples.arms != DEFAULT_ROW)
        targets /= np.maximum(targets.sum(1, keepdims=True), 1e-9)
        self._item_features = item_features
        self._fit_examples(examples._replace(labels=targets))
        del self._item_features, self._matrices

    def _compute_validation_loss(self, examples: ListExamples) -> float:
        self._matrices = self.compute_matrices()
        return self._compute_loss_and_gradient(examples)[0]

    def _train_epoch(self, examples: ListExamples) -> None:
        gradient = self._compute_loss_and_gradient(examples)[1]
        self._apply_adam_step((self._matrices * torch.from_numpy(gradient)).sum())

    def _compute_loss_and_gradient(self, examples: ListExamples) -> tuple[float, Floats]:
        matrices = self._matrices.detach().numpy()
        gradient = np.zeros_like(matrices)
        return compute_listnet_loss(matrices, self._item_features, examples, gradient), gradient


def balance_labels(labels: Floats) -> Floats:
    """Scale the labels of skips, so that their total weight is at most that of the clicks.

    Otherwise, at a low click rate, the loss is minimised by scoring every shown arm below every
    arm that was not shown.
    """
    clicks, skips = labels.clip(min=0), labels.clip(max=0)
    return clicks + skips * min(1.0, float(clicks.sum() / max(-skips.sum(), 1e-9)))


def _make_labeled_lists(outcomes: Outcomes, candidates: Ints) -> tuple[Ints, Floats]:
    """Return each request's shown arms and then its other `candidates`, and the paper's labels."""
    slots = np.arange(len(outcomes.arm)) - outcomes.request.searchsorted(outcomes.request)
    shown_arms = np.zeros((len(candidates), slots.max() + 1), np.int32)
    shown_arms[outcomes.request, slots] = outcomes.arm
    labels = np.zeros((len(shown_arms), shown_arms.shape[1] + candidates.shape[1]), np.float32)
    clicks = outcomes.reward * outcomes.weight
    labels[outcomes.request, slots] = clicks - (1 - clicks) * outcomes.weight
    other_arms = candidates.copy()
    for column in shown_arms.T:
        other_arms[candidates == column[:, None]] = DEFAULT_ROW
    return np.hstack([shown_arms, other_arms]), labels


@kernel
def compute_listnet_loss(
    matrices: Floats, item_features: Floats, examples: ListExamples, gradient: Floats
) -> float:
    """Return the mean ListNet loss, and add its gradient with respect to `matrices` to `gradient`.

    Here `examples.labels` holds the target probabilities. Autograd takes several times as long,
    because it first copies a matrix and a list of item features for every example.
    """
    matrices, item_features = without_refcount(matrices), without_refcount(item_features)
    examples = without_refcount(examples)
    example_count, size = len(examples.period), item_features.shape[1]
    preference, preference_gradient = np.empty(size, np.float32), np.empty(size, np.float32)
    odds = np.empty(examples.arms.shape[1], np.float32)
    loss = 0.0
    for row in range(example_count):
        period, user_embedding = examples.period[row], examples.user_embedding[row]
        arms, targets = examples.arms[row], examples.labels[row]
        for i in range(size):
            preference[i], preference_gradient[i] = dot(matrices[period, i], user_embedding), 0.0
        total_odds = 1e-30
        for index, arm in enumerate(arms):
            score = min(np.float32(dot(preference, item_features[arm])), np.float32(60.0))
            loss -= targets[index] * score
            odds[index] = math.exp(score) if arm != DEFAULT_ROW else 0.0
            total_odds += odds[index]
        loss += math.log(total_odds)
        for index, arm in enumerate(arms):
            error = np.float32((odds[index] / total_odds - targets[index]) / example_count)
            for i in range(size):
                preference_gradient[i] += error * item_features[arm, i]
        for i in range(size):
            for j in range(len(user_embedding)):
                gradient[period, i, j] += preference_gradient[i] * user_embedding[j]
    return loss / example_count
