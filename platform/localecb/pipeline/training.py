"""Trains a model on a log."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.tables import DEFAULT_ROW, Tables
from localecb.core.types import ItemStatus, Outcomes, Requests
from localecb.ensemble.kernels import fit_rows
from localecb.ensemble.policy import OnlinePolicy, Policy
from localecb.ensemble.ranker_adapter import name_ranker_errors
from localecb.errors import InputError
from localecb.features import embeddings
from localecb.features.entries import encode_field_rows
from localecb.features.position_bias import estimate_position_bias
from localecb.features.scaler import update_scaler_with_rows
from localecb.logs.loading import read_log
from localecb.logs.log import Log
from localecb.model.catalogue import CatalogueEntry
from localecb.model.model import Model
from localecb.model.updates import copy_profiles, end_trials, initialize_new_arms, replace_entries
from localecb.pipeline import trainers
from localecb.pipeline.health import check_rankers
from localecb.pipeline.learning import make_outcomes
from localecb.pipeline.listwise_fit import QuerySampler, fit_stacking_weights
from localecb.pipeline.minibatches import fit_minibatches
from localecb.rankers import LogSummary, Ranker
from localecb.scenario import Scenario

ProgressCallback = Callable[[int], object]
"""Receives the number of rows that have been learned since its last call."""

_MAX_CHUNK_LENGTH = 2000
_SIMULATED_PRIOR_IMPRESSIONS = 20.0
_MAX_INITIAL_TRIALS = 100
"""If the item table has more items that the log lacks, none starts on trial. Their trials would
never end, and would leave almost no impressions for the items that are added later."""
_HELD_OUT_SHARE, _MAX_HELD_OUT_ROWS = 0.4, 100_000
"""The end of a log is not used for the embeddings, so the ensemble learns on unseen rows."""


class Chunk(NamedTuple):
    """Encoded rows of a log. Trainers run only between chunks."""

    rows: slice
    requests: Requests
    user_embeddings: Floats
    """Each row's user embedding when the chunk began."""


def train_model(
    log: Log, progress: ProgressCallback = lambda rows: None, earlier_model: Model | None = None
) -> Model:
    """Fit embeddings on the start of `log`, then learn all its rows in time order.

    A user for whom the log has no profile keeps the one that `earlier_model` holds.
    """
    split = len(log) - min(int(len(log) * _HELD_OUT_SHARE), _MAX_HELD_OUT_ROWS)
    model = initialize_model(log, with_position_bias(log), log.take(slice(split)))
    if earlier_model:
        copy_profiles(earlier_model, model, log.profiles)
    rng = np.random.default_rng(model.scenario.seed)
    fit_initial_rows(model, log.take(slice(split)), rng, progress=progress)
    _fit_held_out_rows(model, log.take(slice(split)), log.take(slice(split, None)), rng, progress)
    if log.rewards is None:
        _cap_all_observation_counts(model, model.scenario.reward.prior_strength)
    model.clock.paused_at = float(log.timestamps[-1])
    model.clock.usual_offset = int(np.median(log.utc_offset_minutes[-1001:]))
    model.journal_coverage = dict(log.journal_coverage)
    unseen_ids = [item for item in log.item_attributes if item not in model.catalogue.arms.rows]
    initialize_new_arms(model, [_make_entry(log, item_id) for item_id in unseen_ids])
    if len(unseen_ids) > _MAX_INITIAL_TRIALS:
        end_trials(model, unseen_ids)
    check_rankers(model)
    return model


def create_empty_model(scenario: Scenario) -> Model:
    """Return a model that has learned nothing, with the embedding files that `scenario` names."""
    files = scenario.embeddings
    items = embeddings.read_embeddings(files.items, "item_id") if files.items else None
    users = embeddings.read_embeddings(files.users, "user_id") if files.users else None
    sizes = {vectors.shape[1] for _, vectors in filter(None, (items, users))}
    if len(sizes) > 1:
        raise InputError(f"user and item embeddings differ in length: {sizes}", "embeddings")
    model = Model(
        scenario.with_settings({"embeddings.dimensions": min(sizes)}) if sizes else scenario
    )
    if items:
        item_ids, vectors = items
        entries = [CatalogueEntry(i, ItemStatus.UNLISTED, {}) for i in dict.fromkeys(item_ids)]
        initialize_new_arms(model, entries)
        arms = model.catalogue.arms.find(item_ids)
        model.state.tables.put(arms, {"features.item_embedding": vectors})
    if items or users:
        average = next(filter(None, (users, items)))[1].mean(0, keepdims=True)
        model.state.set_shared_rows({"features.user_embedding": average.astype(np.float32)})
    if users:
        user_ids, vectors = users
        frozen_weights = np.tile([np.inf, 0.0], (len(user_ids), 1))
        rows = {"features.user_embedding": vectors, "features.embedding_weight": frozen_weights}
        model.state.set_user_rows(user_ids, rows)
    for ranker_name in model.trainers:
        trainers.publish_trained_arrays(model, ranker_name)
    check_rankers(model)
    return model


def initialize_model(log: Log, scenario: Scenario, initial_rows: Log) -> Model:
    """Return a model with the items and profiles of `log`, and embeddings from `initial_rows`."""
    model = create_empty_model(scenario)
    scenario, tables, item_ids = model.scenario, model.state.tables, log.item_ids[1:]
    model.clock.origin = float(log.timestamps[0])
    is_supplied = model.catalogue.arms.find(item_ids) != DEFAULT_ROW
    if scenario.embeddings.items and not is_supplied.any():
        raise InputError(f"{scenario.embeddings.items} has none of the log's items", "embeddings")
    arms = replace_entries(model, [_make_entry(log, item_id) for item_id in item_ids])
    positives = initial_rows.select_positives()
    positives = positives.take(positives.user_indices != DEFAULT_ROW)
    counts = embeddings.count_positives(
        positives.user_indices, positives.item_indices - 1, len(item_ids)
    )
    if is_supplied.any():
        derived = embeddings.make_default_embeddings(item_ids, scenario.embeddings.dimensions)
    else:
        derived = embeddings.derive_embeddings(counts, item_ids, scenario.embeddings.dimensions)
    tables.put(arms[~is_supplied], {"features.item_embedding": derived[~is_supplied]})
    tables.put(arms, {"features.trial_impressions": np.zeros(1)})
    _fit_rankers(
        model, LogSummary(item_ids, arms, counts, _get_mean_reward(initial_rows, scenario))
    )
    if log.profiles:
        rows = model.encoder.encode_profiles(list(log.profiles.values()))
        model.state.set_user_rows(list(log.profiles), rows)
    return model


def fit_initial_rows(
    model: Model,
    log: Log,
    rng: Generator,
    baseline: OnlinePolicy | None = None,
    progress: ProgressCallback = lambda rows: None,
) -> None:
    """Learn any simulated choices, and then `log`: the rows that the embeddings were fitted on.

    With a `baseline`, that learns in place of the model's policy.
    """

    def get_policy() -> OnlinePolicy:
        return baseline or model.state.build_policy()._replace(trains_stacking=False)

    _fit_simulated_choices(model, log, get_policy)
    fit_log(model, log, rng, get_policy, progress)


def fit_log(
    model: Model,
    log: Log,
    rng: Generator,
    get_policy: Callable[[], OnlinePolicy],
    progress: ProgressCallback = lambda rows: None,
    before_chunk: Callable[[slice, Requests], None] = lambda rows, requests: None,
) -> None:
    """Learn the rows of `log` in order. `model` must have its items.

    `get_policy` is called for each chunk, because the model's arrays grow between chunks.
    """
    arms, catalogue = model.catalogue.arms.find(log.item_ids), model.catalogue.listed_arms
    if not len(catalogue):
        # Every request had its own candidates, so negative samples are drawn from those.
        catalogue = arms[1:]
    needs_negatives = log.rewards is None
    for rows, requests, user_embeddings in iterate_chunks(model, log):
        before_chunk(rows, requests)
        outcomes, policy = make_log_outcomes(model, log.take(rows), arms), get_policy()
        scaler = model.state.get_arrays()["features.item_scaler"]
        update_scaler_with_rows(scaler, outcomes.candidate_entries)
        if isinstance(policy, Policy) and model.state.layout.batch_rankers:
            mask = np.full(len(outcomes.arm), needs_negatives)
            outcomes = fit_minibatches(model, policy, requests, outcomes, mask, catalogue, rng)
        else:
            fit_rows(policy, requests, outcomes, needs_negatives, catalogue, rng)
        if trainers.has_active_trainer(model):
            shape = len(user_embeddings), trainers.SAMPLED_CANDIDATE_COUNT
            candidates = rng.choice(catalogue, shape)
            trainers.buffer_and_train(model, requests, outcomes, user_embeddings, candidates)
        progress(len(user_embeddings))


def iterate_chunks(model: Model, log: Log) -> Iterator[Chunk]:
    """Yield `log` in chunks that end where a trainer is due. Learn each before taking the next."""
    contexts, start = model.encoder.encode_contexts(log.contexts), 0
    while start < len(log):
        length = int(np.clip(trainers.count_until_training(model), 1, _MAX_CHUNK_LENGTH))
        rows = slice(start, min(start + length, len(log)))
        users = model.state.open_users([log.user_ids[i] for i in log.user_indices[rows].tolist()])
        arrays = model.state.get_arrays()
        requests = model.encode_requests(
            contexts.take(log.context_indices[rows]),
            log.timestamps[rows],
            log.utc_offset_minutes[rows],
            users,
            arrays,
            is_training=True,
        )
        yield Chunk(rows, requests, arrays["features.user_embedding"][users])
        start = rows.stop


def make_log_outcomes(model: Model, log: Log, arms: Ints) -> Outcomes:
    """Return one outcome and one request index per row. `arms` is by the log's item index.

    A log of positives has no candidate features for its negative samples, so none are used.
    """
    row_count, max_reward = len(log), model.scenario.reward.range[1]
    rewards = np.full(row_count, max_reward) if log.rewards is None else log.rewards
    positions = log.positions
    if positions is None or log.rewards is None:
        positions = np.zeros(row_count, np.int32)
    request_indices = np.arange(row_count, dtype=np.int32)
    entries = None
    if log.feature_indices is not None and log.rewards is not None:
        entries = encode_field_rows(map(log.get_candidate_features, range(row_count)))
    row_arms = arms[log.item_indices]
    outcomes = make_outcomes(model, request_indices, row_arms, rewards, positions, entries)
    return outcomes if log.amounts is None else outcomes._replace(amount=log.amounts)


def with_position_bias(log: Log) -> Scenario:
    """Return the log's scenario, with `reward.position_bias` estimated if it is unset."""
    scenario = log.scenario
    if scenario.reward.position_bias or log.positions is None or log.rewards is None:
        return scenario
    low, high = scenario.reward.range
    rewards = (log.rewards - low) / (high - low)
    position_bias = estimate_position_bias(log.item_indices, log.positions, rewards)
    return scenario.with_settings({"reward.position_bias": position_bias})


def _fit_held_out_rows(
    model: Model, initial_rows: Log, log: Log, rng: Generator, progress: ProgressCallback
) -> None:
    """Learn `log`, the rows that the embeddings were not fitted on, with the ensemble's weights."""
    if log.rewards is not None or model.scenario.ensemble.kind == "fixed" or not len(log):
        fit_log(model, log, rng, model.state.build_policy, progress)
        return
    sampler = QuerySampler(model, initial_rows, log, rng)
    fit_log(model, log, rng, model.state.build_policy, progress, sampler.add_chunk)
    fit_stacking_weights(model, sampler.queries)


def _make_entry(log: Log, item_id: str) -> CatalogueEntry:
    status = log.item_statuses.get(item_id, ItemStatus.LISTED)
    return CatalogueEntry(item_id, status, log.item_attributes.get(item_id, {}))


def _get_mean_reward(log: Log, scenario: Scenario) -> float | None:
    low, high = scenario.reward.range
    return None if log.rewards is None else (float(log.rewards.mean()) - low) / (high - low)


def _fit_rankers(model: Model, summary: LogSummary) -> None:
    """Call each active ranker's `initialize_arms` for the log's items, and then its `fit`."""
    arrays = model.state.get_arrays()
    for name in model.scenario.ranker_names:
        adapter = model.state.layout.adapters[name]
        arm_state = adapter.get_state(arrays, "arm")
        # The rows can take gigabytes, so they are copied only for a ranker that has this hook.
        if type(adapter.ranker).initialize_arms is not Ranker.initialize_arms:
            rows = {field: array[summary.arms] for field, array in arm_state.items()}
            with name_ranker_errors(name, "initialize_arms"):
                adapter.ranker.initialize_arms(rows, summary.item_ids)
            for field, values in rows.items():
                arm_state[field][summary.arms] = values
        with name_ranker_errors(name, "fit"):
            adapter.ranker.fit(arm_state | adapter.get_state(arrays, "model"), summary)


def _fit_simulated_choices(model: Model, log: Log, get_policy: Callable[[], OnlinePolicy]) -> None:
    """LLM Start: learn the simulated choices that `augment.warm_start` names, as a weak prior.

    Only the rankers that predict keep the result, so the choices enter no history and no trend.
    """
    settings, state = model.scenario.augment, model.state
    if not settings.warm_start:
        return
    rng, simulated = np.random.default_rng([model.scenario.seed, 4]), read_log(settings.warm_start)
    has_item = np.isin(simulated.item_ids, log.item_ids)[simulated.item_indices]
    has_user = np.isin(simulated.user_ids, log.user_ids)[simulated.user_indices]
    if not len(rows := np.flatnonzero(has_item & has_user)):
        raise InputError(
            f"{settings.warm_start} has none of this log's users and items", "augment.warm_start"
        )
    simulated = simulated.take(np.sort(rng.permutation(rows)[: settings.warm_rows]))
    log_user_ids = set(log.user_ids)
    user_ids = [user_id if user_id in log_user_ids else "" for user_id in simulated.user_ids]
    state.open_users(user_ids)
    rankers = state.layout.rankers
    kept_prefixes = tuple(f"{name}." for name in rankers if not rankers[name].is_signal_source)
    saved_arrays = {
        name: array.copy()
        for name, array in state.get_arrays().items()
        if not name.startswith(kept_prefixes)
    }
    fit_log(model, replace(simulated, user_ids=user_ids), rng, get_policy)
    state.tables.put(slice(None), saved_arrays)
    for adapter in state.layout.adapters.values():
        adapter.cap_observation_count(state.get_arrays(), _SIMULATED_PRIOR_IMPRESSIONS)


def _cap_all_observation_counts(model: Model, max_count: float) -> None:
    state, layout = model.state, model.state.layout
    default_rows = Tables(layout.specs).arrays
    for user_ids, packed in state.iterate_users():
        rows = state.packer.unpack(packed)
        for adapter in layout.adapters.values():
            adapter.cap_observation_count(default_rows | rows, max_count)
        state.set_packed_users(user_ids, state.packer.pack(rows))
    for adapter in layout.adapters.values():
        adapter.cap_observation_count(state.get_arrays(), max_count)
    for name in ("history", "stacking"):
        layout.build_component(name, state.get_arrays()).cap_observation_count(max_count)
