"""A seeded simulator of a city's users and items, whose true click rates are known.

Each user has latent factors, a home area and a work area. Each item (a menu, or a theme) belongs to
a cuisine. The click rate depends on the cuisine's peak hour and weekend effect, on a few boosted
items per area, and on a few favourite items per user. Item biases drift, and can change abruptly.
Each venue serves a few items, and the other interfaces show venues instead of items.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.random import Generator
from scipy.special import expit

from localecb.core.jit import Flags, Floats, Ints
from localecb.features.clock import SECONDS_PER_DAY

START_TIMESTAMP = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
"""The start of day 0, a Monday. Local time is UTC."""
INTERFACE_RATE_MULTIPLIERS = {"search": 1.5, "feed": 0.7, "map": 1.0}
"""The other interfaces, with their click rates relative to the service's."""

_CUISINE_COUNT, _FACTOR_COUNT, _FAVOURITES_PER_USER, _ITEMS_PER_VENUE = 12, 6, 3, 3
_BASE_LOG_ODDS = -4.0
_EXAMINATION_DECAY = 0.85
"""A slot's examination probability, relative to that of the previous slot."""
_HOURLY_TRAFFIC_WEIGHTS = np.array(
    [1, 1, 1, 1, 1, 1, 2, 4, 6, 5, 6, 9, 12, 9, 6, 5, 6, 9, 12, 11, 8, 6, 4, 2.0]
)


class Visits(NamedTuple):
    """Visits to the app in time order, as columns."""

    user: Ints
    area: Ints
    day: Floats
    """Days since `START_TIMESTAMP`."""

    def take(self, rows: slice) -> Visits:
        """Return the visits that `rows` selects."""
        return Visits(self.user[rows], self.area[rows], self.day[rows])


@dataclass
class City:
    """Generates visits, logs and requests. `users`, `items`, `areas` and `venues` are counts."""

    users: int = 1000
    items: int = 100
    areas: int = 8
    venues: int = 400
    drift: float = 0.3
    """The amplitude, in log-odds, of the 120-day oscillation of each item's bias."""
    change_day: float | None = None
    """The day on which the items' biases and the cuisines' peak hours are resampled."""
    seed: int = 0

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        user_count, item_count, area_count = self.users, self.items, self.areas
        self.age, self.gender = rng.integers(18, 70, user_count), rng.integers(2, size=user_count)
        self.home, self.work = rng.integers(area_count, size=(2, user_count))
        activity = rng.lognormal(0, 0.8, user_count)
        self._visit_probabilities = activity / activity.sum()
        group_factors = rng.normal(0, 0.5, (7, 2, _FACTOR_COUNT))[self.age // 10, self.gender]
        user_noise = rng.normal(0, 0.85, (user_count, _FACTOR_COUNT))
        self._user_factors = (group_factors + user_noise).astype(np.float32)
        self._favourite_items = rng.integers(item_count, size=(user_count, _FAVOURITES_PER_USER))

        self.cuisine = rng.integers(_CUISINE_COUNT, size=item_count)
        cuisine_factors = rng.normal(0, 0.3, (_CUISINE_COUNT, _FACTOR_COUNT))[self.cuisine]
        item_noise = rng.normal(0, 0.2, (item_count, _FACTOR_COUNT))
        self._item_factors = (cuisine_factors + item_noise).astype(np.float32)
        # These two have one row for before `change_day`, and one for after it.
        self._item_bias = rng.normal(0, 0.5, (2, item_count))
        self._peak_time = rng.uniform(7 / 24, 23 / 24, (2, _CUISINE_COUNT))[:, self.cuisine]
        self._weekend_bias = rng.normal(0, 0.5, _CUISINE_COUNT)[self.cuisine]
        self._area_bias = 1.2 * (rng.random((area_count, item_count)) < 0.05)
        self._drift_phase = rng.uniform(0, 2 * np.pi, item_count)
        self.venue_items = rng.integers(item_count, size=(self.venues, _ITEMS_PER_VENUE))

    def visits(self, count: int, first_day: int, days: int, rng: Generator) -> Visits:
        """Sample `count` visits from the `days` days that start on `first_day`."""
        hour_probabilities = _HOURLY_TRAFFIC_WEIGHTS / _HOURLY_TRAFFIC_WEIGHTS.sum()
        hours = rng.choice(24, count, p=hour_probabilities) + rng.random(count)
        day = np.sort(first_day + rng.integers(days, size=count) + hours / 24)
        user = rng.choice(self.users, count, p=self._visit_probabilities)
        is_at_work = (day % 7 < 5) & (abs(day % 1 * 24 - 13.5) < 4.5)
        area = np.where(is_at_work, self.work[user], self.home[user])
        has_random_area = rng.random(count) < 0.2
        area = np.where(has_random_area, rng.integers(self.areas, size=count), area)
        return Visits(user, area, day)

    def compute_click_rates(self, visits: Visits, items: Ints) -> Floats:
        """Return the probability of a click on each of `items`, if the user examines it.

        `items` and the result have one row per visit.
        """
        user, area, day = (column[:, None] for column in visits)
        regime = (day >= (np.inf if self.change_day is None else self.change_day)).astype(int)
        is_unfamiliar_area = (area != self.home[user]) & (area != self.work[user])
        log_odds = (
            _BASE_LOG_ODDS
            + self._item_bias[regime, items]
            + np.einsum("vt,vit->vi", self._user_factors[visits.user], self._item_factors[items])
            + 1.5 * (self._favourite_items[user] == items[..., None]).any(-1)
            + 0.8 * np.cos(2 * np.pi * (day - self._peak_time[regime, items]))
            + self._weekend_bias[items] * (day % 7 >= 5)
            + self._area_bias[area, items] * (1 + 0.5 * is_unfamiliar_area)
            + self.drift * np.sin(2 * np.pi * day / 120 + self._drift_phase[items])
        )
        return expit(log_odds)

    def compute_slate_click_rates(self, visits: Visits, slates: Ints) -> Floats:
        """Return the probability of a click in each slot, including position bias.

        `slates` holds item indices. It and the result have shape (visit_count, k).
        """
        examination_probabilities = _EXAMINATION_DECAY ** np.arange(slates.shape[1])
        return self.compute_click_rates(visits, slates) * examination_probabilities

    def log(self, visits: Visits, k: int, rng: Generator) -> pa.Table:
        """Return an impression log of one uniformly random slate of `k` items per visit."""
        slates = sample_without_replacement(len(visits.user), self.items, k, rng)
        clicks = rng.random(slates.shape) < self.compute_slate_click_rates(visits, slates)
        propensities = np.tile(1 / (self.items - np.arange(k)), len(slates))
        table = self._build_impression_table(visits, format_ids("item", slates.ravel()), clicks)
        return table.append_column("propensity", pa.array(propensities))

    def generate_interface_log(self, visits: Visits, k: int, rng: Generator) -> pa.Table:
        """Return an impression log of `k` random venues per visit, in the other interfaces.

        A venue's click rate is that of its best item, times the interface's multiplier.
        """
        venues = sample_without_replacement(len(visits.user), self.venues, k, rng)
        items = self.venue_items[venues].reshape(len(venues), -1)
        rates = self.compute_click_rates(visits, items).reshape(*venues.shape, -1).max(-1)
        interfaces = rng.integers(len(INTERFACE_RATE_MULTIPLIERS), size=len(venues))
        rates *= np.array(list(INTERFACE_RATE_MULTIPLIERS.values()))[interfaces, None]
        clicks = rng.random(rates.shape) < rates * _EXAMINATION_DECAY ** np.arange(k)
        table = self._build_impression_table(visits, format_ids("venue", venues.ravel()), clicks)
        return table.append_column(
            "interface", pa.array(list(INTERFACE_RATE_MULTIPLIERS)).take(interfaces.repeat(k))
        )

    def generate_links(self, rng: Generator) -> pa.Table:
        """Return a table that links venues to items, with the number of reviews for each link.

        As noise, each venue also has a link with one review to a random item.
        """
        venues = np.arange(self.venues)
        items = np.c_[self.venue_items, rng.integers(self.items, size=self.venues)]
        reviews = np.c_[1 + rng.poisson(6, self.venue_items.shape), np.ones(self.venues, int)]
        return pa.table(
            {
                "source_id": format_ids("venue", venues.repeat(items.shape[1])),
                "item_id": format_ids("item", items.ravel()),
                "reviews": reviews.ravel(),
            }
        )

    def build_requests(self, visits: Visits, k: int) -> list[dict[str, Any]]:
        """Return one body for `POST /v1/rank` per visit, for a slate of `k` items."""
        return [
            {
                "user_id": f"user-{user}",
                "k": k,
                "context": {"area": f"area-{area}"},
                "timestamp": datetime.fromtimestamp(
                    START_TIMESTAMP + day * SECONDS_PER_DAY, UTC
                ).isoformat(),
            }
            for user, area, day in zip(*(column.tolist() for column in visits), strict=True)
        ]

    def _build_impression_table(
        self, visits: Visits, item_ids: pa.Array, clicks: Flags
    ) -> pa.Table:
        """`clicks` has shape (visit_count, k), and `item_ids` has its elements in row order."""
        visit_count, k = clicks.shape
        user, area, day = (column.repeat(k) for column in visits)
        timestamps = START_TIMESTAMP + day * SECONDS_PER_DAY
        return pa.table(
            {
                "user_id": format_ids("user", user),
                "item_id": item_ids,
                "timestamp": pa.array((timestamps * 1e3).astype("datetime64[ms]")),
                "reward": clicks.ravel().astype(np.int8),
                "position": np.tile(np.arange(k, dtype=np.int16), visit_count),
                "request_id": np.arange(visit_count).repeat(k),
                "area": format_ids("area", area),
                "age": self.age[user],
                "gender": pa.array(["female", "male"]).take(self.gender[user]),
            }
        )


def format_ids(prefix: str, indices: Ints) -> pa.Array:
    """Return the id `<prefix>-<index>` for each of `indices`."""
    unique_indices, inverse = np.unique(indices, return_inverse=True)
    return pa.array([f"{prefix}-{index}" for index in unique_indices.tolist()]).take(inverse)


def parse_id_index(entity_id: str) -> int:
    """Return the index in an id from `format_ids`, such as 7 for `item-7`."""
    return int(entity_id.rpartition("-")[2])


def sample_without_replacement(
    row_count: int, population_size: int, k: int, rng: Generator
) -> Ints:
    """Return `row_count` rows of `k` distinct integers, uniform over `range(population_size)`."""
    samples = np.empty((row_count, k), np.int32)
    for slot in range(k):
        indices = rng.integers(population_size - slot, size=row_count)
        for earlier_indices in np.sort(samples[:, :slot], 1).T:
            indices += indices >= earlier_indices
        samples[:, slot] = indices
    return samples
