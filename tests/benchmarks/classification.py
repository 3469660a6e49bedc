"""The classification data sets, and the peers, that `context` and `candidate_features` share."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from vowpalwabbit import Workspace

from support.data import DATA_DIRECTORY, format_day

VOWPAL_EXPLORATIONS = (
    "--squarecb --gamma_scale 100",
    "--squarecb --gamma_scale 1000",
    "--epsilon 0.02",
)
LINUCB_ALPHAS = 0.1, 0.5
SEEDS = 0, 1, 2
_LINUCB_REGULARIZATION = 0.25


class Dataset(NamedTuple):
    """The rows of one file, raw for localecb and encoded for the peers."""

    rows: list[dict]
    """Numbers as floats, and categories as text."""
    encoded: np.ndarray
    """Standardised numbers and one-hot categories, of shape (row_count, feature_count)."""
    labels: np.ndarray
    """Each row's index in `class_names`."""
    class_names: list[str]

    def scale_rows(self):
        """Return `encoded` with an intercept column, scaled to a mean square norm of 1."""
        rows = np.column_stack([self.encoded, np.ones(len(self.encoded))])
        return rows / np.sqrt((rows**2).sum(1).mean())

    def format_vowpal_features(self):
        """Return the non-zero features of each row, in Vowpal Wabbit's text format."""
        return [" ".join(f"f{i}:{row[i]:.5g}" for i in np.flatnonzero(row)) for row in self.encoded]


@cache
def load_dataset(name):
    """Read `classification/NAME.csv.gz` from the directory of public data."""
    frame = pd.read_csv(DATA_DIRECTORY / f"classification/{name}.csv.gz")
    labels, class_names = pd.factorize(frame.pop("target"), sort=True)
    numbers = frame.select_dtypes("number").astype(float)
    standardised = (numbers - numbers.mean()) / numbers.std(ddof=0).replace(0, 1)
    encoded = pd.get_dummies(frame.assign(**standardised)).to_numpy(float)
    return Dataset(frame.assign(**numbers).to_dict("records"), encoded, labels, list(class_names))


def compare_with_peers(name, measure_localecb, measure_vowpal, measure_linucb):
    """Return the table row of the data set `name`: means over `SEEDS`, with peers at their best."""

    def compute_mean(measure, *setting):
        return np.mean([measure(name, *setting, seed=seed) for seed in SEEDS])

    return (
        name,
        compute_mean(measure_localecb),
        max(compute_mean(measure_vowpal, options) for options in VOWPAL_EXPLORATIONS),
        max(compute_mean(measure_linucb, alpha) for alpha in LINUCB_ALPHAS),
    )


def format_request_time(index):
    """Return a time for the request at `index`, so that results do not depend on the clock."""
    return format_day(0.5 + index / 100 / 86400)


class LinUcb:
    """Independent ridge regressions with upper confidence bounds (Li et al., 2010)."""

    def __init__(self, model_count, feature_count, alpha):
        self.alpha = alpha
        self.inverses = np.tile(np.eye(feature_count) / _LINUCB_REGULARIZATION, (model_count, 1, 1))
        self.reward_sums = np.zeros((model_count, feature_count))

    def compute_bounds(self, models, rows):
        """Return the bounds of the slice `models` for `rows`: (model_count, row_count)."""
        projected = rows @ self.inverses[models]
        means = (projected * self.reward_sums[models, None]).sum(2)
        return means + self.alpha * np.sqrt((projected * rows).sum(2))

    def learn_reward(self, model, row, reward):
        """Update one model by the Sherman-Morrison formula."""
        projected = self.inverses[model] @ row
        self.inverses[model] -= np.outer(projected, projected / (1 + row @ projected))
        self.reward_sums[model] += reward * row


def choose_maximum(scores, rng):
    """Return the index of the highest of `scores`. Ties are broken at random."""
    return rng.choice(np.flatnonzero(scores == scores.max()))


def run_vowpal_bandit(events, exploration, seed):
    """Return Vowpal Wabbit's mean reward on `events`.

    An event is the text of the shared features, that of each action, and each action's reward.
    """
    rng, rewards = np.random.default_rng(seed), []
    workspace = Workspace(f"--cb_explore_adf -q UA {exploration} --quiet --random_seed {seed}")
    for shared, actions, action_rewards in events:
        lines = [f"shared |U {shared}", *(f"|A {action}" for action in actions)]
        probabilities = np.array(workspace.predict(lines))
        index = rng.choice(len(actions), p=probabilities / probabilities.sum())
        rewards.append(int(action_rewards[index]))
        lines[index + 1] = f"0:{-rewards[-1]}:{probabilities[index]} {lines[index + 1]}"
        workspace.learn(lines)
    workspace.finish()
    return float(np.mean(rewards))
