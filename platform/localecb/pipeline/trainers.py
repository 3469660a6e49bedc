"""Runs the rankers' trainers: fills their buffers, trains those that are due, and publishes."""

import math

from localecb.core.jit import Floats, Ints
from localecb.core.types import Outcomes, Requests
from localecb.ensemble.ranker_adapter import name_ranker_errors
from localecb.model.model import Model
from localecb.rankers import OutcomeBatch, TrainingBatch

SAMPLED_CANDIDATE_COUNT = 25
"""The number of each request's candidates that a trainer sees, besides the arms shown."""


def count_until_training(model: Model) -> float:
    """Return the number of examples until any trainer is due, or infinity if none ever is."""
    return min((trainer.remaining_count for trainer in model.trainers.values()), default=math.inf)


def has_active_trainer(model: Model) -> bool:
    """Return whether any ranker of `model` needs `buffer_and_train`."""
    return count_until_training(model) < math.inf


def buffer_and_train(
    model: Model, requests: Requests, outcomes: Outcomes, user_embeddings: Floats, candidates: Ints
) -> None:
    """Give `outcomes` to every active trainer, and train and publish those whose buffer is full.

    `user_embeddings` and `candidates` have one row per request.
    """
    arrays = model.state.get_arrays()
    item_embeddings = arrays["features.item_embedding"]
    batch = TrainingBatch(
        OutcomeBatch(requests, outcomes), user_embeddings, item_embeddings, candidates
    )
    for name, trainer in model.trainers.items():
        if trainer.remaining_count == math.inf:
            continue
        with name_ranker_errors(name, "its trainer"):
            trainer.add_batch(batch)
            if is_due := trainer.remaining_count <= 0:
                trainer.train(model.state.layout.adapters[name].get_readable_state(arrays))
        if is_due:
            publish_trained_arrays(model, name)


def publish_trained_arrays(model: Model, ranker_name: str) -> None:
    """Copy the current arrays of one ranker's trainer into the state, from where they replicate."""
    array_names = model.state.layout.adapters[ranker_name].array_names
    with name_ranker_errors(ranker_name, "get_published_arrays"):
        arrays = model.trainers[ranker_name].get_published_arrays()
        rows = {array_names[field]: values for field, values in arrays.items()}
    model.state.put_rows("published", slice(None), rows)
