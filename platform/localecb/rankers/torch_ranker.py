"""A base class that turns a PyTorch module into a ranker."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt

from localecb.core.jit import Floats
from localecb.core.numerics import compute_shrinkage
from localecb.core.tables import Arrays, ArraySpec, Scope
from localecb.rankers.base import Ranker, RankerSettings, Trainer
from localecb.rankers.batches import Batch, OutcomeBatch, TrainingBatch
from localecb.rankers.torch_trainer import TorchTrainer, use_single_thread

_WEIGHT_PREFIX = "module."


class TorchSettings(RankerSettings):
    """The settings of the training loop. Subclass it to add the module's own."""

    train_every: int | None = Field(default=2000, ge=10)
    """Outcomes between trainings. Null: never train."""
    batch_size: PositiveInt = 128
    """Outcomes per step of Adam."""
    learning_rate: PositiveFloat = 0.01
    """Adam's step size."""
    max_epochs: PositiveInt = 8
    """Maximum passes over the buffer per training."""
    patience: PositiveInt = 2
    """Passes without a better validation loss before stopping early."""


class TorchRanker(Ranker):
    """A ranker whose log-odds of a click come from a module.

    The learner buffers outcomes, trains the module on the weighted log loss every `train_every`
    outcomes, and publishes its weights to the replicas. The shards count each arm's impressions,
    which give the standard deviation.
    """

    Settings: ClassVar[type[RankerSettings]] = TorchSettings

    @abstractmethod
    def build_module(self, embedding_size: int, context_size: int) -> torch.nn.Module:
        """Return a new module. The random generator is seeded from the scenario.

        Its `forward(user_embedding, item_embedding, context)` takes float32 matrices with one row
        per pair, and returns log-odds of shape (pair_count,).
        """

    def declare_state(self) -> Mapping[str, ArraySpec]:
        return {"impressions": ArraySpec("arm")} | {
            name: ArraySpec("published", values.shape, values.dtype, values)
            for name, values in _get_weights(self._create_module()).items()
        }

    @torch.no_grad()
    @use_single_thread()
    def predict(self, state: Arrays, batch: Batch) -> tuple[Floats, Floats]:
        for name, values in self._inference_weights.items():
            values[...] = state[name]
        users, items = state["user_embedding"][batch.user], state["item_embedding"][batch.arm]
        mean = _compute_log_odds(self._inference_module, users, items, batch.context).sigmoid()
        variance = mean.numpy() * (1 - mean.numpy()) / (1 + state["impressions"][batch.arm])
        return mean.numpy(), np.sqrt(variance)

    def update(self, scope: Scope, state: Arrays, batch: OutcomeBatch) -> None:
        np.add.at(state["impressions"], batch.arm, batch.weight)

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:
        state["impressions"] *= compute_shrinkage(state["impressions"], max_count)

    def create_trainer(self) -> Trainer:
        return _ModuleTrainer(self._create_module(), self.settings, self.scenario.seed)

    @cached_property
    def _inference_module(self) -> torch.nn.Module:
        return self._create_module().eval()

    @cached_property
    def _inference_weights(self) -> Arrays:
        return _get_weights(self._inference_module)

    def _create_module(self) -> torch.nn.Module:
        scenario = self.scenario
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(scenario.seed)
            return self.build_module(
                scenario.embeddings.dimensions, scenario.features.context_dimensions
            )


class _PairExamples(NamedTuple):
    user_embedding: Floats
    item_embedding: Floats
    context: Floats
    clicks: Floats
    skips: Floats


class _ModuleTrainer(TorchTrainer):
    examples_class = _PairExamples

    def __init__(self, module: torch.nn.Module, settings: TorchSettings, seed: int) -> None:
        super().__init__(list(module.state_dict(keep_vars=True).values()), settings)
        self._module, self._batch_size, self._seed = module, settings.batch_size, seed

    def add_batch(self, batch: TrainingBatch) -> None:
        outcomes = batch.outcomes
        clicks = outcomes.weight * outcomes.reward
        columns = (
            batch.user_embeddings[outcomes.request],
            batch.item_embeddings[outcomes.arm],
            outcomes.context,
            clicks,
            (outcomes.weight - clicks).clip(min=0),
        )
        self.add_examples(_PairExamples._make(column.astype(np.float32) for column in columns))

    def train(self, state: Arrays) -> None:
        # Seeding by the step count makes a restored trainer equal to an uninterrupted one.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + int(self._moments["step"][0]))
            self._fit_examples(self._take_buffer())

    def get_published_arrays(self) -> Arrays:
        return _get_weights(self._module)

    @torch.no_grad()
    def _compute_validation_loss(self, examples: _PairExamples) -> float:
        self._module.eval()
        return float(self._compute_loss(examples))

    def _train_epoch(self, examples: _PairExamples) -> None:
        self._module.train()
        order = torch.randperm(len(examples.clicks))
        # Batches of equal size, because batch normalisation fails on a remainder of one row.
        for rows in order.tensor_split(max(len(order) // self._batch_size, 1)):
            minibatch = _PairExamples._make(column[rows.numpy()] for column in examples)
            self._apply_adam_step(self._compute_loss(minibatch))

    def _compute_loss(self, examples: _PairExamples) -> torch.Tensor:
        *features, clicks, skips = examples
        log_odds, softplus = (
            _compute_log_odds(self._module, *features),
            torch.nn.functional.softplus,
        )
        losses = torch.tensor(clicks) * softplus(-log_odds) + torch.tensor(skips) * softplus(
            log_odds
        )
        return losses.mean()


def _get_weights(module: torch.nn.Module) -> Arrays:
    """Return NumPy views of the module's parameters and buffers."""
    tensors = module.state_dict().items()
    return {_WEIGHT_PREFIX + name: np.atleast_1d(tensor.numpy()) for name, tensor in tensors}


def _compute_log_odds(module: torch.nn.Module, *features: Floats) -> torch.Tensor:
    log_odds = module(*(torch.tensor(matrix, dtype=torch.float32) for matrix in features))
    if log_odds.shape != (len(features[0]),):
        raise ValueError(f"forward must return shape (pair_count,), not {tuple(log_odds.shape)}")
    return log_odds
