"""The ranker contract implemented with Numba, which lets a ranker run inside the policy's loops."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from localecb.core.component import ComponentBuilder, RankerKernel, create_component_builder
from localecb.core.jit import Floats, kernel, without_refcount
from localecb.core.tables import Arrays, Scope, Tables
from localecb.core.types import (
    ArmLists,
    Outcomes,
    Ownership,
    Requests,
    get_outcome,
    get_request,
    get_request_with_candidates,
)
from localecb.features.user_features import SHARED_FIELDS, SharedFeatures
from localecb.rankers.base import Ranker
from localecb.rankers.batches import Batch, OutcomeBatch


class CompiledRanker(Ranker):
    """A ranker whose mathematics is the compiled methods of `kernel_class`.

    The policy inlines those methods into its own kernels. Training and replay can then learn one
    row at a time, with no return to Python.
    """

    kernel_class: ClassVar[type]
    """A NamedTuple that implements `RankerKernel`. Its fields name arrays and constants.

    A field `needs_std` is 0 in a kernel that serves only the learned ensemble, which reads no
    standard deviation itself.
    """
    retrieval_share: ClassVar[float] = 1.0
    """If it is a retrieval source, its share of a shortlist relative to the other sources."""
    signal_priors: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The prior mean and variance of the weight of each signal that `write_signals` writes."""

    @abstractmethod
    def get_constants(self) -> Mapping[str, float]:
        """Return the value of each constant field of `kernel_class`."""

    def is_retrieval_source(self) -> bool:
        """Return whether the kernel's `score_for_retrieval` contributes to shortlists."""
        return False

    def build_kernel(self, state: Arrays) -> Any:
        """Return a `kernel_class` on `state`. An array that is absent gets its default row."""
        return self._kernel_builder(self._default_state | state)

    def predict(self, state: Arrays, batch: Batch) -> tuple[Floats, Floats]:
        mean, std = predict_batch(self.build_kernel(state), batch.requests, batch.lists)
        return mean, std

    def compute_update_inputs(self, state: Arrays, batch: OutcomeBatch) -> Floats:
        update_inputs = np.zeros((len(batch), self.update_input_count), np.float32)
        _write_batch_inputs(self.build_kernel(state), batch.requests, batch.outcomes, update_inputs)
        return update_inputs

    def update(self, scope: Scope, state: Arrays, batch: OutcomeBatch) -> None:
        ownership = Ownership._make([scope == name for name in Ownership._fields[:-1]] + [True])
        update_inputs = np.ascontiguousarray(batch.update_inputs, np.float32)
        ranker = self.build_kernel(state)
        _update_batch(ranker, batch.requests, batch.outcomes, update_inputs, ownership)

    def explore(self, mean: Floats, std: Floats, rng: Generator) -> Floats:
        scores = np.empty(len(mean), np.float32)
        self.build_kernel({}).explore(mean, std, rng, scores)
        return scores

    @cached_property
    def _default_state(self) -> Arrays:
        specs = SharedFeatures.declare_spec(self.scenario).arrays
        return Tables(
            {**self.declare_state(), **{name: specs[name] for name in SHARED_FIELDS}}
        ).arrays

    @cached_property
    def _kernel_builder(self) -> ComponentBuilder:
        array_names = {name: name for name in self._default_state}
        constants = {"needs_std": True, **self.get_constants()}
        return create_component_builder(self.kernel_class, constants, array_names)


@kernel
def predict_batch(ranker: RankerKernel, requests: Requests, lists: ArmLists) -> Floats:
    """Return the ranker's means and standard deviations, of shape (2, len(lists.arms))."""
    ranker, requests = without_refcount(ranker), without_refcount(requests)
    lists = without_refcount(lists)
    predictions = np.empty((2, len(lists.arms)), np.float32)
    for i in range(len(requests.user)):
        start, end = lists.starts[i], lists.starts[i + 1]
        mean, std = predictions[0, start:end], predictions[1, start:end]
        request = get_request_with_candidates(requests, i, lists.candidate_entries[start:end])
        ranker.predict(request, lists.arms[start:end], mean, std)
    return predictions


@kernel
def _write_batch_inputs(
    ranker: RankerKernel, requests: Requests, outcomes: Outcomes, update_inputs: Floats
) -> None:
    for i, arm in enumerate(outcomes.arm):
        entries = outcomes.candidate_entries[i : i + 1]
        request = get_request_with_candidates(requests, outcomes.request[i], entries)
        ranker.write_update_inputs(request, arm, update_inputs[i])


@kernel
def _update_batch(
    ranker: RankerKernel,
    requests: Requests,
    outcomes: Outcomes,
    update_inputs: Floats,
    ownership: Ownership,
) -> None:
    for i in range(len(outcomes.arm)):
        request = get_request(requests, outcomes.request[i])
        ranker.update(request, get_outcome(outcomes, i), update_inputs[i], ownership)
