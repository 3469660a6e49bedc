"""The contract that every ranker implements. docs/write-a-ranker.md is its guide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.random import Generator

from localecb.core.jit import Floats, Ints
from localecb.core.tables import Arrays, ArraySpec, Scope
from localecb.rankers.batches import Batch, LogSummary, OutcomeBatch, TrainingBatch
from localecb.scenario import Scenario
from localecb.scenario.section import Section


class RankerSettings(Section):
    """The base of a ranker's settings: a pydantic model in which every field has a default."""


class Trainer(Protocol):
    """Buffers examples and fits a model on them periodically, in the learner's process only."""

    @property
    def remaining_count(self) -> float:
        """The number of examples until `train` is due. Infinite if it never is."""

    def add_batch(self, batch: TrainingBatch) -> None:
        """Add examples to the buffer."""

    def train(self, state: Arrays) -> None:
        """Fit and empty the buffer. `state` holds the ranker's public arrays, except users'."""

    def get_published_arrays(self) -> Arrays:
        """Return the current values of the ranker's arrays of scope `published`."""

    def get_state(self) -> Arrays:
        """Return everything that is needed to continue training after a restart."""

    def load_state(self, state: Arrays) -> None:
        """Restore what `get_state` returned."""


class Ranker(ABC):
    """Predicts rewards, and learns from outcomes.

    An instance holds no learned state. It declares named arrays, and each call receives them as
    `state`. The platform shards, replicates, stores and erases those arrays.
    """

    name: ClassVar[str]
    """The name of its entry point, its deployment, its weight and its key in an explanation."""
    Settings: ClassVar[type[RankerSettings]] = RankerSettings
    """The model of its section in the scenario."""
    state_version: ClassVar[int] = 1
    """Increase it when the arrays change meaning. Models with another version then do not load."""
    tuning_space: ClassVar[Mapping[str, Any]] = {}
    """The distribution of each setting that `tune` varies, such as `{"uniform": [0, 1]}`."""
    extended_tuning_space: ClassVar[Mapping[str, Any]] = {}
    """Further distributions, for `tune --space full`."""
    copies_similar_arms: ClassVar[bool] = False
    """A new arm starts from the mean of similar arms' rows, after `cap_observation_count`."""
    is_signal_source: ClassVar[bool] = False
    """For a compiled ranker: the learned ensemble reads only its signals, and never its `predict`.
    It then runs in the composition, with no deployment of its own."""
    sort_order: ClassVar[int] = 0
    """The order of the built-in rankers. Plug-ins follow them, by name."""
    update_input_count: int = 0
    """The number of columns that `compute_update_inputs` returns."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.settings = scenario.get_ranker_settings(self.name)

    @abstractmethod
    def declare_state(self) -> Mapping[str, ArraySpec]:
        """Return the specification of each state array, by name."""

    @abstractmethod
    def predict(self, state: Arrays, batch: Batch) -> tuple[Floats, Floats]:
        """Return each pair's expected reward in [0, 1] and its standard deviation.

        Both have shape (len(batch),). `state` is read-only. It holds the public arrays, and the
        shared `user_embedding`, `item_embedding`, `item_entries` and `item_scaler`.
        """

    @abstractmethod
    def update(self, scope: Scope, state: Arrays, batch: OutcomeBatch) -> None:
        """Apply outcomes, in place, to the arrays of one `scope`.

        It is called for each declared scope among `user`, `segment`, `arm` and `model`, in the
        process that owns the rows. `state` holds only that scope's arrays. A key may occur several
        times in `batch`. A row's new value may depend only on its old value and on its own
        outcomes; anything else must come through `batch.update_inputs`.
        """

    def compute_update_inputs(self, state: Arrays, batch: OutcomeBatch) -> Floats:
        """Return what `update` needs from other keys: (len(batch), update_input_count).

        `state` is as in `predict`, from before any outcome of `batch` is learned.
        """
        return np.empty((len(batch), 0), np.float32)

    def explore(self, mean: Floats, std: Floats, rng: Generator) -> Floats:
        """Return the scores by which the ranker ranks alone, or in the fixed ensemble."""
        return mean + std

    def fit(self, state: Arrays, log: LogSummary) -> None:  # noqa: B027
        """Initialise `arm` and `model` arrays in place, before the log's rows are learned."""

    def initialize_arms(self, rows: Arrays, item_ids: list[str]) -> None:  # noqa: B027
        """Set the first values of new arms in place. `rows` has one row for each of `item_ids`."""

    def cap_observation_count(self, state: Arrays, max_count: float) -> None:  # noqa: B027
        """Scale each row in place, so that it counts as at most `max_count` impressions.

        This weakens a prior that comes from a log of positives, from simulated choices or from
        similar arms. `state` holds all arrays, with any subset of their rows.
        """

    def convert_user_rows(self, rows: Arrays, arms: Ints, day_shift: float) -> Arrays:
        """Return those of an earlier model's user `rows` that remain valid in a rebuilt model.

        There, arm `a` is `arms[a]`, and day `d` is `d + day_shift`. The rebuilt model has new
        embeddings and feature columns, so by default no array is kept.
        """
        return {}

    def create_trainer(self) -> Trainer | None:
        """Return the trainer of the arrays of scope `published`, if there are any."""
        return None
