"""A seeded simulator of a feed of short-lived items, whose true click probabilities are known.

An upstream model supplies each request's candidates, with a score and a distance for each. The
log-odds of a click are a sum of the item's quality, the user's affinity for the item's embedding,
and penalties for distance and age. The upstream score estimates only the first two, with noise.
A slot's position has no effect.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from localecb.core.jit import Floats, Ints
from localecb.errors import InputError
from localecb.features.clock import SECONDS_PER_DAY
from localecb.simulation.city import START_TIMESTAMP

LIFETIME_DAYS = 2
EMBEDDING_DIMENSIONS = 16

_BASE_LOG_ODDS = -3.0
"""Of an average item that is new and at distance 0: a click probability of about 5%."""
_QUALITY_STD, _AFFINITY_STD = 0.7, 0.7
"""In log-odds. One standard deviation of either doubles the odds."""
_DISTANCE_SLOPE = 0.5
"""Log-odds per unit of log(1 + km). 3 km halves the odds."""
_AGE_SLOPE = 0.35
"""Log-odds per day. An item's odds halve over its lifetime."""
_MEDIAN_DISTANCE_KM, _LOG_DISTANCE_STD = 3.0, 1.0
_ITEM_ERROR_STD, _REQUEST_ERROR_STD = 0.7, 0.7
"""The upstream errors that are fixed per item, and drawn per request: half the score's variance."""
_UPSTREAM_OFFSET, _UPSTREAM_SCALE = 500.0, 80.0


class FeedRequests(NamedTuple):
    """Requests in time order. The arrays after `days` have shape (request_count, candidates)."""

    users: Ints
    days: Floats
    """Days since `START_TIMESTAMP`."""
    items: Ints
    """The candidates, in random order."""
    upstream_scores: Floats
    distances_km: Floats
    click_probabilities: Floats

    def compute_click_rates(self, slates: Ints) -> Floats:
        """Return each slate's mean click probability. `slates` holds indices into `items` rows."""
        return np.take_along_axis(self.click_probabilities, slates, 1).mean(1)

    def select_upstream_slates(self, k: int) -> Ints:
        """Return the indices of each request's `k` candidates with the highest upstream score."""
        return np.argsort(-self.upstream_scores)[:, :k]

    def select_oracle_slates(self, k: int) -> Ints:
        """Return the indices of each request's `k` candidates with the highest true probability."""
        return np.argsort(-self.click_probabilities)[:, :k]


@dataclass
class Feed:
    """Generates requests over `day_count` days. Items are numbered in order of arrival."""

    user_count: int = 300
    items_per_day: int = 250
    day_count: int = 10
    candidate_count: int = 200
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("user_count", "items_per_day", "day_count", "candidate_count"):
            if (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must be at least 1, not {value}", name)
        if self.candidate_count > (min_live_count := LIFETIME_DAYS * self.items_per_day - 1):
            raise InputError(
                f"candidate_count={self.candidate_count} exceeds the {min_live_count} items "
                f"that are always live with items_per_day={self.items_per_day}",
                "candidate_count",
            )
        rng = np.random.default_rng(self.seed)
        item_count = (self.day_count + LIFETIME_DAYS) * self.items_per_day
        # One arrival per interval keeps the number of live items constant, to within one.
        intervals = np.arange(item_count) + rng.random(item_count)
        self.arrival_days = intervals / self.items_per_day - LIFETIME_DAYS
        self.qualities = rng.normal(0, _QUALITY_STD, item_count)
        directions = rng.normal(size=(item_count, EMBEDDING_DIMENSIONS))
        self.embeddings = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self.preferences = rng.normal(0, _AFFINITY_STD, (self.user_count, EMBEDDING_DIMENSIONS))
        self._upstream_errors = rng.normal(0, _ITEM_ERROR_STD, item_count)

    def find_live_items(self, day: float) -> range:
        """Return the items that have arrived by `day`, and have not expired."""
        return range(*np.searchsorted(self.arrival_days, [day - LIFETIME_DAYS, day], "right"))

    def generate_requests(self, request_count: int, rng: Generator) -> FeedRequests:
        """Return requests at uniformly random times, each with a uniform sample of live items."""
        days = np.sort(rng.uniform(0, self.day_count, request_count))
        users = rng.integers(self.user_count, size=request_count)
        starts, stops = np.searchsorted(self.arrival_days, [days - LIFETIME_DAYS, days], "right")
        offsets = np.arange(LIFETIME_DAYS * self.items_per_day + 1)
        sort_keys = rng.random((request_count, len(offsets)))
        sort_keys[offsets >= (stops - starts)[:, None]] = np.inf
        items = starts[:, None] + np.argsort(sort_keys)[:, : self.candidate_count]

        affinities = sum(
            self.preferences[users, dimension, None] * self.embeddings[items, dimension]
            for dimension in range(EMBEDDING_DIMENSIONS)
        )
        relevance = self.qualities[items] + affinities
        distances_km = rng.lognormal(np.log(_MEDIAN_DISTANCE_KM), _LOG_DISTANCE_STD, items.shape)
        ages_days = days[:, None] - self.arrival_days[items]
        penalties = _DISTANCE_SLOPE * np.log1p(distances_km) + _AGE_SLOPE * ages_days
        errors = self._upstream_errors[items] + rng.normal(0, _REQUEST_ERROR_STD, items.shape)
        upstream_scores = _UPSTREAM_OFFSET + _UPSTREAM_SCALE * (relevance + errors)
        probabilities = expit(_BASE_LOG_ODDS + relevance - penalties)
        return FeedRequests(users, days, items, upstream_scores, distances_km, probabilities)

    def get_item_attributes(self, item: int) -> dict[str, Any]:
        """Return the attributes of `item`, for `put_item`."""
        return {"embedding": self.embeddings[item].tolist()}

    def build_request(
        self, requests: FeedRequests, index: int, k: int, *, includes_embeddings: bool = False
    ) -> dict[str, Any]:
        """Return the body of `POST /v1/rank` for the request at `index`.

        With `includes_embeddings`, each candidate's features include its item's attributes.
        """
        columns = requests.items, requests.upstream_scores, requests.distances_km
        candidates = [
            {
                "item_id": format_item_id(item),
                "features": {"upstream_score": score, "distance": distance}
                | (self.get_item_attributes(item) if includes_embeddings else {}),
            }
            for item, score, distance in zip(*(c[index].tolist() for c in columns), strict=True)
        ]
        timestamp = START_TIMESTAMP + SECONDS_PER_DAY * requests.days[index]
        return {
            "user_id": f"user-{requests.users[index]}",
            "k": k,
            "timestamp": datetime.fromtimestamp(timestamp, UTC).isoformat(),
            "candidates": candidates,
        }


def format_item_id(item: int) -> str:
    """Return the id under which requests list `item`."""
    return f"item-{item}"
