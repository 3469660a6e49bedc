"""Classification as a bandit (Bietti, Agarwal and Langford, 2021): the row is the context."""

import numpy as np

from benchmarks import classification
from benchmarks.classification import load_dataset
from benchmarks.workload import format_score_table
from localecb import Recommender
from support.data import make_scenario

DATASET_NAMES = "mushroom", "shuttle", "adult", "letter", "splice"


def measure_localecb(
    name, settings=None, seed=0, ranker="localecb", row_count=None, recommender=None
):
    """Return the mean reward over the first `row_count` rows (default: all) of the data set."""
    dataset, rewards = load_dataset(name), []
    scenario = make_scenario({"seed": seed, **(settings or {})})
    recommender = recommender or Recommender(scenario, seed=seed)
    for index, row in enumerate(dataset.rows[:row_count]):
        slate = recommender.rank(
            k=1,
            ranker=ranker,
            context=row,
            candidates=dataset.class_names,
            timestamp=classification.format_request_time(index),
        )
        (class_name,) = slate.item_ids
        rewards.append(float(class_name == dataset.class_names[dataset.labels[index]]))
        recommender.learn(slate, {class_name: rewards[-1]})
    return float(np.mean(rewards))


def measure_vowpal(name, exploration, seed=0):
    """Return the mean reward of Vowpal Wabbit with the options `exploration`."""
    dataset = load_dataset(name)
    classes = np.arange(len(dataset.class_names))
    events = (
        (features, dataset.class_names, classes == label)
        for features, label in zip(dataset.format_vowpal_features(), dataset.labels, strict=True)
    )
    return classification.run_vowpal_bandit(events, exploration, seed)


def measure_linucb(name, alpha, seed=0):
    """Return the mean reward of LinUCB with one model per class."""
    dataset, rng, rewards = load_dataset(name), np.random.default_rng(seed), []
    rows = dataset.scale_rows()
    linucb = classification.LinUcb(len(dataset.class_names), rows.shape[1], alpha)
    for row, label in zip(rows, dataset.labels, strict=True):
        arm = classification.choose_maximum(linucb.compute_bounds(slice(None), row[None]), rng)
        rewards.append(float(arm == label))
        linucb.learn_reward(arm, row, rewards[-1])
    return float(np.mean(rewards))


def build_tables():
    """Return the table `context`."""
    measures = measure_localecb, measure_vowpal, measure_linucb
    rows = [classification.compare_with_peers(name, *measures) for name in DATASET_NAMES]
    rows.append(("Mean", *np.mean([row[1:] for row in rows], 0)))
    return {"context": format_score_table(("Data", "localecb", "Vowpal Wabbit", "LinUCB"), rows)}
