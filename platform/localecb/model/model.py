"""A model: the scenario, the catalogue and everything that has been learned."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from localecb.core.coverage import JournalCoverage
from localecb.core.jit import Flags, Floats, Ints
from localecb.core.tables import Arrays, Scope, Vocabulary
from localecb.core.types import Requests
from localecb.ensemble.ranker_adapter import name_ranker_errors
from localecb.features import id_fields
from localecb.features.clock import Clock
from localecb.features.context import ContextEncoder, EncodedContexts
from localecb.model.catalogue import Catalogue, CatalogueEntry
from localecb.model.state import ModelState
from localecb.rankers import Trainer
from localecb.scenario import Scenario


class Model:
    """Everything that a version stores. `state` may be a view of sharded state."""

    def __init__(self, scenario: Scenario, state: ModelState | None = None) -> None:
        self.scenario = scenario
        self.state = state or ModelState(scenario)
        self.catalogue = Catalogue(scenario.rules.category)
        self.segments = Vocabulary(0)
        self.clock = Clock()
        self.encoder = ContextEncoder(scenario)
        self.block_count = 0
        """The number of blocks learned, which seeds the sampling for the next."""
        self.journal_coverage: dict[str, JournalCoverage] = {}
        """By a journal's identity, the part of it that the model has learned."""
        self.trained_decision_hashes: Ints = np.zeros(0, np.int64)
        """The sorted hashes of the ids of journalled decisions that the training log held too."""
        self.saved_trainer_states: dict[str, Arrays] = {}
        """By ranker, the state from which `load_trainers` restores its trainer."""
        self._trainers: dict[str, Trainer] | None = None

    @property
    def trainers(self) -> dict[str, Trainer]:
        """The trainers of the rankers that take part, by ranker. They are created on first use."""
        return self.load_trainers()

    @property
    def row_counts(self) -> dict[Scope, int]:
        """The number of rows that all readers share. Of users, that is only the default row."""
        return {"user": 1, "arm": len(self.catalogue), "segment": len(self.segments)}

    def load_trainers(self) -> dict[str, Trainer]:
        """Create the trainers once. Only learning needs them, and they may import PyTorch."""
        if self._trainers is None:
            trainers = {}
            for name in self.scenario.ranker_names:
                with name_ranker_errors(name, "create_trainer"):
                    if trainer := self.state.layout.rankers[name].create_trainer():
                        if saved_state := self.saved_trainer_states.get(name):
                            trainer.load_state(saved_state)
                        trainers[name] = trainer
            self._trainers = trainers
        return self._trainers

    def get_trainer_states(self) -> dict[str, Arrays]:
        """Return each trainer's state by ranker, without creating any trainer."""
        states = dict(self.saved_trainer_states)
        for name, trainer in (self._trainers or {}).items():
            with name_ranker_errors(name, "get_state"):
                states[name] = trainer.get_state()
        return states

    def put_entries(self, entries: Sequence[CatalogueEntry]) -> Ints:
        """Add or replace catalogue `entries`, and return their arms."""
        arms = np.array([self.catalogue.put(entry) for entry in entries], np.int32)
        self.state.tables.grow("arm", len(self.catalogue))
        return arms

    def add_segments(self, keys: Sequence[int], limit: float = np.inf) -> Ints:
        """Assign rows to `keys`, up to `limit` in all. A replica must add all of the learner's."""
        rows = self.segments.add(keys, limit)
        self.state.tables.grow("segment", len(self.segments))
        return rows

    def encode_requests(
        self,
        contexts: EncodedContexts,
        timestamps: Floats,
        utc_offset_minutes: Ints,
        users: Ints,
        user_rows: Mapping[str, Any],
        *,
        is_training: bool = False,
        adds_segment: Flags | None = None,
    ) -> Requests:
        """Encode requests for kernels. `users` holds each request's row in `user_rows`.

        A request that `adds_segment` marks gives its segment a row if it has none, and updates the
        scaler. `is_training` is for the rows of a log: it marks them all, and advances the clock.
        Id-like context fields are not part of a segment.
        """
        if is_training:
            self.clock.advance(timestamps)
            adds_segment = np.ones(len(timestamps), np.bool_)
        limit = self.scenario.limits.segments
        if self.scenario.segment_fields is None:
            sketches = self.state.tables.arrays[id_fields.SKETCHES_ARRAY]
            if adds_segment is not None:
                fields = compress(contexts.fields, adds_segment.tolist())
                id_fields.update_sketches(
                    sketches, self.encoder, fields, len(self.segments) / limit
                )
            contexts = id_fields.remove_id_fields(sketches, self.encoder, contexts)
        local_times, days = timestamps + 60.0 * utc_offset_minutes, self.clock.to_days(timestamps)
        requests = self.encoder.encode_requests(
            contexts,
            local_times,
            days,
            users,
            user_rows,
            self.state.tables.arrays["features.request_scaler"],
            np.zeros(len(users), np.bool_) if adds_segment is None else adds_segment,
        )
        if adds_segment is not None:
            self.add_segments(requests.segment[adds_segment].tolist(), limit)
        return requests._replace(segment=self.segments.find(requests.segment.tolist()))
