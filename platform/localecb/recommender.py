"""The Python API: rank and learn in this process."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from localecb.core.messages import (
    AttributeUpdate,
    Feedback,
    RankedItem,
    RankRequest,
    select_features,
)
from localecb.errors import InputError
from localecb.logs.loading import read_log
from localecb.logs.log import Log
from localecb.model import updates
from localecb.model.model import Model
from localecb.model.serialization import load_model, save_model
from localecb.pipeline import explanations, learning, ranking, training
from localecb.scenario import Scenario, load_scenario

ItemId = str | int


@dataclass(frozen=True)
class Slate:
    """A ranking. Pass it to `Recommender.learn` with the user's rewards."""

    items: list[RankedItem]
    request: RankRequest = field(repr=False)
    timestamp: float = field(repr=False)
    utc_offset_minutes: int = field(repr=False)

    @property
    def item_ids(self) -> list[str]:
        """The ids of `items`, in order."""
        return [item["item_id"] for item in self.items]


class Recommender:
    """A model with its own source of randomness. It is not safe to share between threads.

    >>> recommender = Recommender(seed=0)
    >>> slate = recommender.rank("ana", k=2, candidates=["tea", "coffee", "juice"])
    >>> recommender.learn(slate, {slate.item_ids[0]: 1})
    """

    def __init__(
        self, scenario: Scenario | Model | str | Path | None = None, *, seed: int | None = None
    ) -> None:
        """Start untrained, from a scenario, file or preset. Without `seed`, runs differ."""
        if isinstance(scenario, Model):
            self.model = scenario
        else:
            self.model = training.create_empty_model(load_scenario(scenario))
        self._rng = np.random.default_rng(seed)

    @classmethod
    def train(
        cls,
        log: Log | str | Path | pd.DataFrame,
        scenario: Scenario | str | Path | None = None,
        *,
        seed: int | None = None,
    ) -> Self:
        """Fit `log`: a file, directory, glob, URI or data frame, or what `read_log` returned."""
        if isinstance(log, Log) and scenario is not None:
            raise InputError("a Log has its scenario already; pass it to read_log", "scenario")
        return cls(
            training.train_model(log if isinstance(log, Log) else read_log(log, scenario)),
            seed=seed,
        )

    @classmethod
    def load(cls, directory: str | Path, *, seed: int | None = None) -> Self:
        """Load what `save` wrote to `directory`. Raises `InputError` if it cannot be used."""
        return cls(load_model(Path(directory)), seed=seed)

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory` atomically. A model that is there is replaced."""
        save_model(self.model, Path(directory))

    @property
    def weights(self) -> dict[str, float]:
        """The learned ensemble's weight on each ranker and each signal."""
        values = self.model.state.get_arrays()["stacking.weights"].tolist()
        return dict(zip(self.model.state.layout.signal_names, values, strict=True))

    def rank(
        self, user_id: ItemId | None = None, k: int = 10, *, ranker: str = "localecb", **fields: Any
    ) -> Slate:
        """Return a slate of up to `k` items, from the ensemble or from one `ranker`.

        `fields` are those of `POST /v1/rank`, such as `context` and `candidates`. A candidate is
        an id, or `{"item_id": ..., "features": {...}}`.
        """
        return self.rank_batch([{"user_id": user_id, "k": k, **fields}], ranker=ranker)[0]

    def rank_batch(
        self, requests: Iterable[Mapping[str, Any]], *, ranker: str = "localecb"
    ) -> list[Slate]:
        """Return one slate for each of `requests`, which have the fields of `POST /v1/rank`."""
        ranking.check_ranker_name(self.model, ranker)
        parsed = [RankRequest.parse(fields, self.model.scenario) for fields in requests]
        slates: list[Slate] = []
        # A batch holds every request's eligible arms at once, so a long one is split.
        for start in range(0, len(parsed), 256):
            chunk = parsed[start : start + 256]
            plan, items = ranking.rank_requests(self.model, chunk, time.time(), self._rng, ranker)
            explanations.add_feature_contributions(self.model, plan, items, self._rng)
            slates += map(
                Slate, items, chunk, plan.timestamps, plan.utc_offset_minutes, strict=True
            )
        return slates

    def learn(
        self,
        slate: Slate,
        rewards: Mapping[ItemId, float] | None = None,
        *,
        seen: Sequence[int] | None = None,
    ) -> None:
        """Learn `rewards`, by item id, for `slate`.

        A position in `seen` (by default, any) without a reward gets `reward.default`.
        """
        self.learn_batch([slate], [rewards or {}], seen=[seen])

    def learn_batch(
        self,
        slates: Sequence[Slate],
        rewards: Sequence[Mapping[ItemId, float]],
        *,
        seen: Sequence[Sequence[int] | None] | None = None,
    ) -> None:
        """Learn many outcomes as one block. If any is invalid, none is learned."""
        seen = seen or [None] * len(slates)
        if not len(slates) == len(rewards) == len(seen):
            raise InputError("slates, rewards and seen differ in length")
        decisions = list(map(self._label_decision, slates, rewards, seen, strict=True))
        learning.learn_block(self.model, decisions)

    def put_item(self, item_id: ItemId, attributes: Mapping[str, Any] | None = None) -> None:
        """Add an item to the catalogue, list it again, or replace its attributes."""
        item = self._parse_update(item_id, attributes)
        updates.put_item(self.model, item.id, item.attributes)

    def retire_item(self, item_id: ItemId) -> None:
        """Stop showing an item. Its learned state is kept, for a later `put_item`."""
        updates.retire_item(self.model, self._parse_update(item_id).id)

    def put_user(self, user_id: ItemId, attributes: Mapping[str, Any]) -> None:
        """Replace a user's profile: `age`, `gender`, `familiar_areas` and so on."""
        user = self._parse_update(user_id, attributes)
        updates.put_profile(self.model, user.id, user.attributes)

    def erase_user(self, user_id: ItemId) -> None:
        """Delete a user's profile and history."""
        self.model.state.erase_user(self._parse_update(user_id).id)

    def _parse_update(
        self, key: ItemId, attributes: Mapping[str, Any] | None = None
    ) -> AttributeUpdate:
        return AttributeUpdate.parse(
            {"id": key, "attributes": attributes or {}}, self.model.scenario
        )

    def _label_decision(
        self, slate: Slate, rewards: Mapping[ItemId, float], seen: Sequence[int] | None
    ) -> learning.LabeledDecision:
        scenario, request, item_ids = self.model.scenario, slate.request, slate.item_ids
        entries = [{"item_id": item, "reward": float(reward)} for item, reward in rewards.items()]
        feedback = Feedback.parse({"decision_id": "-", "rewards": entries, "seen": seen}, scenario)
        rewards_by_position = {}
        for entry in feedback.rewards:
            if entry.item_id not in item_ids:
                raise InputError(f"item {entry.item_id!r} is not in the slate", "rewards")
            rewards_by_position[item_ids.index(entry.item_id)] = entry.reward
        decision = learning.LabeledDecision(
            request.user_id,
            slate.timestamp,
            slate.utc_offset_minutes,
            request.context,
            request.candidates,
            item_ids,
            features=select_features(request.candidate_features, item_ids),
        )
        return decision.apply_rewards(rewards_by_position, feedback.seen, scenario.reward.default)
