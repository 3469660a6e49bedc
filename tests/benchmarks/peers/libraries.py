"""Other bandit libraries, each as a function from a list of requests to their rankings."""

import zlib
from functools import cache, partial

import numpy as np

from benchmarks.vowpal import SETTINGS

_FEATURE_COUNT = 32


def _select_top_items(item_ids, scores, k):
    negated_scores = -np.asarray(scores)
    top_indices = negated_scores.argpartition(k)[:k]
    sorted_indices = top_indices[negated_scores[top_indices].argsort()].tolist()
    return {"items": [{"item_id": item_ids[index]} for index in sorted_indices]}


def build_vowpal_wabbit(catalogue, caches_examples=False):
    """Pass text as its documentation does, or with `caches_examples` parse each action once."""
    from vowpalwabbit import Workspace

    workspace = Workspace(SETTINGS)
    make_example = workspace.example if caches_examples else str
    actions = {item_id: make_example(f"|A {item_id}") for item_id in catalogue}
    all_actions = list(actions.values())

    def rank_request(request):
        candidates = request.get("candidates")
        shared = make_example(f"shared |U {request['user_id']} |P {request['context']['area']}")
        examples = [actions[item_id] for item_id in candidates] if candidates else all_actions
        scores = workspace.predict([shared, *examples])
        return _select_top_items(candidates or catalogue, scores, request["k"])

    return lambda requests: list(map(rank_request, requests))


def build_mabwiser(catalogue):
    """Use LinUCB. It accepts no candidate list, so it gets a model with one arm per candidate."""
    from mabwiser.mab import MAB, LearningPolicy

    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(4096, _FEATURE_COUNT))

    @cache
    def get_model(arm_count):
        model = MAB(list(range(arm_count)), LearningPolicy.LinUCB(alpha=0.2))
        rewards = rng.integers(2, size=arm_count)
        model.fit(np.arange(arm_count), rewards, rng.normal(size=(arm_count, _FEATURE_COUNT)))
        return model

    def rank_requests(requests):
        item_lists = [request.get("candidates") or catalogue for request in requests]
        user_indices = [zlib.crc32(request["user_id"].encode()) % 4096 for request in requests]
        predictions = get_model(len(item_lists[0])).predict_expectations(embeddings[user_indices])
        predictions = predictions if len(requests) > 1 else [predictions]
        return [
            _select_top_items(item_ids, list(scores.values()), request["k"])
            for item_ids, scores, request in zip(item_lists, predictions, requests, strict=True)
        ]

    return rank_requests


PEER_BUILDERS = {
    "Vowpal Wabbit": build_vowpal_wabbit,
    "MABWiser": build_mabwiser,
    "Vowpal Wabbit, parsed once": partial(build_vowpal_wabbit, caches_examples=True),
}


def build_peer(name, arm_count):
    """Return the ranking function of the peer `name`, for a catalogue of `arm_count` items."""
    return PEER_BUILDERS[name]([f"item-{index}" for index in range(arm_count)])
