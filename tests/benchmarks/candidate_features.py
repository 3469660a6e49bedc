"""Choosing among ten never-seen candidates by their features: which has the queried class?"""

import numpy as np

from benchmarks import classification
from benchmarks.classification import load_dataset
from benchmarks.workload import format_score_table
from localecb import Recommender
from support.data import make_scenario

DATASET_NAMES = "letter", "shuttle"
REQUEST_COUNT, CANDIDATE_COUNT = 5000, 10


def iterate_requests(dataset, seed, request_count=REQUEST_COUNT):
    """Yield each request's queried class index, its candidates' row indices, and their rewards."""
    rng = np.random.default_rng([seed, 1])
    for _ in range(request_count):
        rows = rng.choice(len(dataset.rows), CANDIDATE_COUNT, replace=False)
        query = rng.choice(dataset.labels[rows])
        yield query, rows, dataset.labels[rows] == query


def measure_localecb(
    name, settings=None, seed=0, ranker="localecb", request_count=REQUEST_COUNT, recommender=None
):
    """Return the mean reward over `request_count` requests on the data set `name`."""
    dataset, rewards = load_dataset(name), []
    scenario = make_scenario({"seed": seed, **(settings or {})})
    recommender = recommender or Recommender(scenario, seed=seed)
    for index, (query, rows, is_match) in enumerate(iterate_requests(dataset, seed, request_count)):
        item_ids = [f"{index}-{slot}" for slot in range(CANDIDATE_COUNT)]
        slate = recommender.rank(
            k=1,
            ranker=ranker,
            context={"query": dataset.class_names[query]},
            candidates=[
                {"item_id": item_id, "features": dataset.rows[row]}
                for item_id, row in zip(item_ids, rows, strict=True)
            ],
            timestamp=classification.format_request_time(index),
        )
        (item_id,) = slate.item_ids
        rewards.append(float(is_match[item_ids.index(item_id)]))
        recommender.learn(slate, {item_id: rewards[-1]})
    return float(np.mean(rewards))


def measure_vowpal(name, exploration, seed=0):
    """Return the mean reward of Vowpal Wabbit with the options `exploration`."""
    dataset = load_dataset(name)
    features = dataset.format_vowpal_features()
    events = (
        (dataset.class_names[query], [features[row] for row in rows], is_match)
        for query, rows, is_match in iterate_requests(dataset, seed)
    )
    return classification.run_vowpal_bandit(events, exploration, seed)


def measure_linucb(name, alpha, seed=0):
    """Return the mean reward of LinUCB with one model per query."""
    dataset, rng, rewards = load_dataset(name), np.random.default_rng(seed), []
    features = dataset.scale_rows()
    linucb = classification.LinUcb(len(dataset.class_names), features.shape[1], alpha)
    for query, rows, is_match in iterate_requests(dataset, seed):
        bounds = linucb.compute_bounds(slice(query, query + 1), features[rows])
        index = classification.choose_maximum(bounds, rng)
        rewards.append(float(is_match[index]))
        linucb.learn_reward(query, features[rows[index]], rewards[-1])
    return float(np.mean(rewards))


def build_tables():
    """Return the table `candidate-features`."""
    measures = measure_localecb, measure_vowpal, measure_linucb
    rows = [classification.compare_with_peers(name, *measures) for name in DATASET_NAMES]
    header = "Data", "localecb", "Vowpal Wabbit", "LinUCB"
    return {"candidate-features": format_score_table(header, rows)}
