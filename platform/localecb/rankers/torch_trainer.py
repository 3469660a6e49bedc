"""The training loop that PyTorch rankers share: a buffer, Adam and early stopping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim.adam import adam

from localecb.core.tables import Arrays

_VALIDATION_SHARE = 0.1
_ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit PyTorch to one thread, so that results do not depend on the number of cores.

    Idle threads would also spin on the cores that serve requests.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class TorchTrainer(ABC):
    """Fits `tensors` on buffered examples. Those that require gradients are its parameters."""

    examples_class: ClassVar[Any]
    """A NamedTuple of arrays with one row per example."""

    def __init__(self, tensors: Sequence[torch.Tensor], settings: Any) -> None:
        """`settings` has `train_every`, `learning_rate`, `max_epochs` and `patience`."""
        self._tensors, self._settings = list(tensors), settings
        self._parameters = [tensor for tensor in tensors if tensor.requires_grad]
        self._moments = {
            "exp_avg": [torch.zeros_like(parameter) for parameter in self._parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in self._parameters],
            "step": [torch.zeros(()) for _ in self._parameters],
        }
        self._buffer: list[Any] = []
        self._example_count = 0

    @abstractmethod
    def _compute_validation_loss(self, examples: Any) -> float:
        """Return the mean loss on `examples`. It is called before every `_train_epoch`."""

    @abstractmethod
    def _train_epoch(self, examples: Any) -> None:
        """Make one pass over `examples`, calling `_apply_adam_step`."""

    @property
    def remaining_count(self) -> float:
        """The number of examples until the next training."""
        return (self._settings.train_every or math.inf) - self._example_count

    def add_examples(self, examples: Any) -> None:
        """Append an `examples_class` to the buffer."""
        self._buffer.append(examples)
        self._example_count += len(examples[0])

    def get_state(self) -> Arrays:
        """Return the weights, Adam's moments and the buffer."""
        state = {f"weight.{i}": tensor.detach().numpy() for i, tensor in enumerate(self._tensors)}
        for name, moments in self._moments.items():
            state |= {f"adam.{i}.{name}": moment.numpy() for i, moment in enumerate(moments)}
        if self._buffer:
            columns = self._concatenate_buffer()._asdict()
            state |= {f"buffer.{name}": column for name, column in columns.items()}
        return state

    def load_state(self, state: Arrays) -> None:
        """Restore what `get_state` returned."""
        columns = {}
        for name, value in state.items():
            match name.split("."):
                case ["weight", i]:
                    self._tensors[int(i)].detach().copy_(torch.tensor(value))
                case ["adam", i, moment]:
                    self._moments[moment][int(i)] = torch.tensor(value)
                case ["buffer", column]:
                    columns[column] = value
        if columns:
            self.add_examples(self.examples_class(**columns))

    def _take_buffer(self) -> Any:
        examples = self._concatenate_buffer()
        self._buffer, self._example_count = [], 0
        return examples

    def _concatenate_buffer(self) -> Any:
        """Join the buffered batches. Matrices of different widths are padded with zeros."""
        columns = []
        for parts in zip(*self._buffer, strict=True):
            if parts[0].ndim == 2:
                width = max(part.shape[1] for part in parts)
                parts = tuple(np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts)
            columns.append(np.concatenate(parts))
        return self.examples_class._make(columns)

    @use_single_thread()
    def _fit_examples(self, examples: Any) -> None:
        """Train until the loss on the last tenth of `examples` stops falling, and keep the best."""
        split = round(len(examples[0]) * (1 - _VALIDATION_SHARE))
        training = examples._make(column[:split] for column in examples)
        validation = examples._make(column[split:] for column in examples)
        best_loss, best_tensors, stale_epoch_count = math.inf, self._tensors, 0
        for epoch in range(self._settings.max_epochs + 1):
            loss = self._compute_validation_loss(validation)
            if loss < best_loss:
                best_loss, stale_epoch_count = loss, 0
                best_tensors = [tensor.detach().clone() for tensor in self._tensors]
            else:
                stale_epoch_count += 1
            if stale_epoch_count == self._settings.patience or epoch == self._settings.max_epochs:
                break
            self._train_epoch(training)
        for tensor, best_tensor in zip(self._tensors, best_tensors, strict=True):
            tensor.detach().copy_(best_tensor)

    @torch.no_grad()
    def _apply_adam_step(self, loss: torch.Tensor) -> None:
        # The `Adam` class would import PyTorch's compiler, which takes seconds.
        raw_gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in raw_gradients]
        means, squares, steps = self._moments.values()
        rate = self._settings.learning_rate
        adam(self._parameters, gradients, means, squares, [], steps, lr=rate, **_ADAM_OPTIONS)
