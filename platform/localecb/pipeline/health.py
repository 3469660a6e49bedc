"""A smoke test of a model's plug-ins, which must pass before it is trained, promoted or served."""

import time

import numpy as np

from localecb.core.messages import RankRequest
from localecb.core.tables import Tables
from localecb.ensemble.ranker_adapter import UPDATE_SCOPES, name_ranker_errors
from localecb.model.model import Model
from localecb.pipeline.learning import make_outcomes
from localecb.pipeline.ranking import encode_requests
from localecb.rankers import OutcomeBatch

_SAMPLE_SIZE = 8


def check_rankers(model: Model) -> None:
    """Run each plug-in's methods once, and raise `RankerError` if one fails.

    It predicts from the model's own rows, for a few of its arms. It updates only temporary rows,
    so `model` does not change.
    """
    if not model.scenario.plugin_names:
        return
    user_rows = model.state.get_user_rows([None])
    requests = encode_requests(model, [RankRequest()], user_rows, time.time())[0]
    indices = np.zeros(_SAMPLE_SIZE, np.int32)
    arms = np.linspace(0, len(model.catalogue) - 1, _SAMPLE_SIZE).astype(np.int32)
    rewards = np.resize(model.scenario.reward.range, _SAMPLE_SIZE)
    outcomes = make_outcomes(model, indices, arms, rewards, indices)
    arrays, batch = model.state.get_arrays(user_rows), OutcomeBatch(requests, outcomes)

    first_row = np.ones(1, np.int32)
    temp_requests = requests._replace(user=first_row, segment=first_row)
    temp_outcomes = outcomes._replace(arm=indices + 1)
    ownership = np.ones((_SAMPLE_SIZE, len(UPDATE_SCOPES)), np.bool_)
    for name in model.scenario.plugin_names:
        adapter = model.state.layout.adapters[name]
        adapter.explore(adapter.predict(arrays, batch), np.random.default_rng(0))
        update_inputs = adapter.compute_update_inputs(arrays, batch)
        specs = {adapter.array_names[field]: spec for field, spec in adapter.specs.items()}
        tables = Tables(specs)
        temp_arrays = tables.get_trimmed_arrays({"user": 2, "segment": 2, "arm": 2})
        with name_ranker_errors(name, "initialize_arms"):
            new_rows = tables.take("arm", slice(1))
            adapter.ranker.initialize_arms(adapter.get_state(new_rows, "arm"), ["item"])
        adapter.update(temp_arrays, temp_requests, temp_outcomes, update_inputs, ownership)
        adapter.cap_observation_count(temp_arrays, 1.0)
