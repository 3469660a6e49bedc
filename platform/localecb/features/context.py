"""Encodes a request's context, time and user profile.

Each scalar field contributes a hash to the segment key and a pseudo-random vector to the projected
context, and contributions are summed. Every field also goes through the feature encoder of
`entries.py` and `scaler.py`. There is no vocabulary, so an unseen category is an ordinary one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import h3
import numpy as np

from localecb.core.jit import Flags, Floats, Ints, inline_jit, kernel, without_refcount
from localecb.core.tables import Arrays, compute_stable_hash
from localecb.core.types import Requests
from localecb.core.values import (
    COORDINATE_BOUNDS,
    Attributes,
    Scalar,
    to_number,
    to_text,
    to_text_list,
)
from localecb.features.clock import SECONDS_PER_DAY
from localecb.features.entries import STORED_WIDTH, encode_field_rows, hash_fields
from localecb.features.regional_intent import INTENTS, classify_area
from localecb.features.scaler import encode_request_features
from localecb.features.user_features import MAX_AREAS
from localecb.scenario import Scenario

_CATEGORY_VECTOR_NORM = 0.5
"""The norm of a categorical field's vector, which is about that of a user embedding."""
_INTENT_FIELD = "regional_intent"
_INTENT_COUNT = len(INTENTS)


class EncodedContexts(NamedTuple):
    """Encoded contexts, with one row per context."""

    key: Ints
    """The sum of the fields' terms in the segment key."""
    vector: Floats
    """The sum of the fields' vectors, of shape (context_count, `features.context_dimensions`)."""
    area: Ints
    """The hash of the `area` field, or 0 if there is none."""
    fields: Sequence[Mapping[str, Scalar]]
    """The names and values of the scalar fields that each row's key and vector encode."""
    entries: Floats
    """The entries of all fields, of shape (context_count, width)."""

    def take(self, indices: Ints) -> EncodedContexts:
        """Return the rows at `indices`."""
        fields = list(map(self.fields.__getitem__, indices.tolist()))
        key, vector, area = self.key[indices], self.vector[indices], self.area[indices]
        return EncodedContexts(key, vector, area, fields, self.entries[indices])


class _ContextArrays(NamedTuple):
    """The arrays of `EncodedContexts`, for kernels."""

    key: Ints
    vector: Floats
    area: Ints


class _UserArrays(NamedTuple):
    """The user arrays that encoding reads. Each is stored as `features.<field name>`."""

    profile_key: Ints
    profile_vector: Floats
    visited_areas: Ints
    area_visits: Floats
    visit_times: Floats
    profile_areas: Ints


@lru_cache(maxsize=65536)
def hash_to_unit_vector(name: str, dimension: int) -> Floats:
    """Return a pseudo-random unit vector that depends only on `name` and `dimension`."""
    bits = [compute_stable_hash(f"{name}#{i}") & 1 for i in range(dimension)]
    signs = np.array(bits, np.float32) * 2 - 1
    return signs / np.float32(math.sqrt(dimension))


@lru_cache(maxsize=65536)
def _hash_field(name: str, value: str) -> int:
    # The shift lets a few dozen hashes be summed without overflowing int64.
    return compute_stable_hash(f"{name}={value}") >> 8


class ContextEncoder:
    """Encodes contexts, profiles and requests under one scenario's settings."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._dimension = scenario.features.context_dimensions
        self._zero_vector = np.zeros(self._dimension, np.float32)
        self._encode_field_cached = lru_cache(maxsize=65536, typed=True)(self._encode_field)
        day_parts = scenario.features.day_parts
        self._day_part_starts = np.array(
            [3600 * start.hour + 60 * start.minute + start.second for start in day_parts]
        )
        period_fields: list[dict[str, Scalar]] = [
            {"time": str(day_part), "weekend": weekday >= 5}
            for weekday in range(7)
            for day_part in range(len(day_parts))
        ]
        self._derived_terms = self._encode_rows(
            [*period_fields, {"familiar": False}, {"familiar": True}]
        )
        # The last element is for index -1: a request without an area has no intent.
        self._intent_keys = np.zeros(_INTENT_COUNT + 1, np.int64)
        self._intent_categories = np.zeros(_INTENT_COUNT + 1, np.int32)
        for index, intent in enumerate(INTENTS):
            if _INTENT_FIELD in (scenario.segment_fields or ()):
                self._intent_keys[index] = _hash_field(_INTENT_FIELD, intent)
            if entries := hash_fields(self._select_vector_fields({_INTENT_FIELD: intent})):
                self._intent_categories[index] = entries[0]

    def encode_contexts(self, contexts: Iterable[Attributes | None]) -> EncodedContexts:
        """Encode the fields of each of `contexts`. None is an empty context."""
        all_fields = [self._select_context_fields(each) if each else {} for each in contexts]
        declared_names = self._scenario.columns.context
        scalar_fields = [
            self._select_scalar_fields(fields, declared_names) if fields else {}
            for fields in all_fields
        ]
        entries = encode_field_rows(map(self._select_vector_fields, all_fields))
        return EncodedContexts(*self._encode_rows(scalar_fields), scalar_fields, entries)

    def encode_profiles(self, profiles: Sequence[Attributes]) -> Arrays:
        """Return the user arrays that store `profiles`, with one row per profile."""
        encoded = self._encode_rows(self._select_profile_fields(profile) for profile in profiles)
        profile_areas = np.zeros((len(profiles), MAX_AREAS), np.int64)
        for row, profile in zip(profile_areas, profiles, strict=True):
            areas = ",".join(to_text_list(profile.get("familiar_areas"))).split(",")
            hashes = [_hash_field("area", area.strip()) for area in areas[:MAX_AREAS] if area]
            row[: len(hashes)] = hashes
        return {
            "features.profile_key": encoded.key,
            "features.profile_vector": encoded.vector,
            "features.profile_areas": profile_areas,
            "features.profile_entries": encode_field_rows(
                map(self._select_profile_features, profiles), STORED_WIDTH
            ),
        }

    def compute_periods(self, local_timestamps: Floats) -> Ints:
        """Return the `Request.period` of each timestamp, which includes its UTC offset."""
        return _compute_periods(local_timestamps, self._day_part_starts)

    def encode_requests(
        self,
        contexts: EncodedContexts,
        local_timestamps: Floats,
        days: Floats,
        users: Ints,
        user_rows: Mapping[str, Any],
        scaler: Floats,
        is_learned: Flags,
    ) -> Requests:
        """Combine each context with its request's time and user profile.

        `local_timestamps` include the UTC offset, `days` come from the model's clock, and `users`
        are indices into `user_rows`. The requests that `is_learned` marks update `scaler`. In the
        result, `segment` is a key, and not yet a row index.
        """
        keys, periods, day_parts, is_weekend, time_angles, vectors, intents = _combine_terms(
            _ContextArrays(*contexts[:3]),
            local_timestamps,
            users,
            _UserArrays._make([user_rows[f"features.{name}"] for name in _UserArrays._fields]),
            self._derived_terms,
            self._day_part_starts,
            self._scenario.features.familiar_visits,
        )
        numbers, categories = encode_request_features(
            scaler,
            contexts.entries,
            user_rows["features.profile_entries"],
            users,
            self._intent_categories[intents],
            is_learned,
        )
        # Setting the low bit keeps a key from being 0, which means "no segment".
        keys = keys + self._intent_keys[intents] | 1
        times = days, periods, day_parts, is_weekend, time_angles
        return Requests(users, keys, *times, contexts.area, vectors, numbers, categories)

    def get_segment_hash(self, name: str, value: Scalar) -> int:
        """Return the term that a field adds to the segment key, or 0 if it adds none."""
        return self._encode_field_cached(name, value)[0]

    def _select_context_fields(self, context: Attributes) -> Attributes:
        """Return the usable, non-null fields, with coordinates converted to an H3 `area`."""
        names = self._scenario.columns.context
        is_open = names is None or self._scenario.features.undeclared_context
        fields: Attributes = {
            name: value
            for name, value in context.items()
            if value is not None and (is_open or name in (names or ()))
        }
        if fields.keys().isdisjoint(COORDINATE_BOUNDS):
            return fields
        latitude, longitude = (to_number(fields.pop(name, None)) for name in COORDINATE_BOUNDS)
        if "area" not in fields and math.isfinite(latitude + longitude):
            resolution = self._scenario.features.h3_resolution
            fields["area"] = h3.latlng_to_cell(latitude, longitude, resolution)
        return fields

    @staticmethod
    def _select_scalar_fields(fields: Attributes, names: list[str] | None) -> dict[str, Scalar]:
        """Return the `fields` for the key and the projection. `names` is `columns.context`."""
        return {
            name: value
            for name, value in fields.items()
            if not isinstance(value, list)
            and (names is None or name in names or (name == "area" and "latitude" in names))
        }

    def _select_vector_fields(self, fields: Attributes) -> Attributes:
        names = self._scenario.vector_fields
        return fields if names is None else {name: fields[name] for name in fields.keys() & names}

    def _select_profile_features(self, profile: Attributes) -> Attributes:
        names = self._scenario.features.profile
        used_names = (
            profile.keys() - {"familiar_areas"} if names is None else profile.keys() & names
        )
        return self._select_vector_fields({name: profile[name] for name in used_names})

    def _select_profile_fields(self, profile: Attributes) -> dict[str, Scalar]:
        """Return the scalar demographic fields, with `age` binned by decade."""
        fields: dict[str, Scalar] = {}
        for name in self._scenario.features.demographic_fields:
            value = profile.get(name)
            if name == "age" and math.isfinite(age := to_number(value)):
                value = f"{int(age // 10) * 10}s"
            if value is not None and not isinstance(value, list):
                fields[name] = to_text(value)
        return fields

    def _encode_rows(self, rows: Iterable[Mapping[str, Scalar]]) -> _ContextArrays:
        """Sum the contributions of the fields in each of `rows`."""
        keys, vectors, areas = [], [], []
        for fields in rows:
            key, vector, area = 0, self._zero_vector, 0
            for name in sorted(fields):
                field_key, field_vector, field_area = self._encode_field_cached(name, fields[name])
                key, area = key + field_key, area + field_area
                vector = field_vector if vector is self._zero_vector else vector + field_vector
            keys.append(key)
            vectors.append(vector)
            areas.append(area)
        matrix = np.array(vectors, np.float32).reshape(len(keys), self._dimension)
        return _ContextArrays(np.array(keys, np.int64), matrix, np.array(areas, np.int64))

    def _encode_field(self, name: str, value: Scalar) -> tuple[int, Floats, int]:
        """Return one field's contributions to the segment key, the vector and the area hash."""
        if self._is_numeric_field(name, value):
            field_hash, label, scale = 0, name, math.asinh(to_number(value)) / 4
        else:
            text = to_text(value)
            field_hash, label = _hash_field(name, text), f"{name}={text}"
            scale = _CATEGORY_VECTOR_NORM
        vector_fields = self._scenario.vector_fields
        is_in_vector = (vector_fields is None or name in vector_fields) and math.isfinite(scale)
        vector = (
            scale * hash_to_unit_vector(label, self._dimension)
            if is_in_vector
            else self._zero_vector
        )
        return field_hash * self._is_segment_field(name), vector, field_hash * (name == "area")

    def _is_numeric_field(self, name: str, value: Scalar) -> bool:
        columns = self._scenario.columns
        return name in columns.numeric or (columns.context is None and isinstance(value, float))

    def _is_segment_field(self, name: str) -> bool:
        segment_fields = self._scenario.segment_fields
        if segment_fields is not None:
            return name in segment_fields
        return name != "weekend" and name not in self._scenario.features.demographic_fields


@kernel
def _compute_periods(local_timestamps: Floats, day_part_starts: Ints) -> Ints:
    """Return each timestamp's period. `day_part_starts` are ascending seconds after midnight.

    A time before the first start is in the last day part.
    """
    periods = np.empty(len(local_timestamps), np.int32)
    for i, timestamp in enumerate(local_timestamps):
        # 1 January 1970 was a Thursday.
        weekday, day_part = (int(timestamp // SECONDS_PER_DAY) + 3) % 7, -1
        for start in day_part_starts:
            day_part += start <= timestamp % SECONDS_PER_DAY
        periods[i] = weekday * len(day_part_starts) + day_part % len(day_part_starts)
    return periods


@kernel
def _combine_terms(
    contexts: _ContextArrays,
    local_timestamps: Floats,
    users: Ints,
    user_arrays: _UserArrays,
    derived_terms: _ContextArrays,
    day_part_starts: Ints,
    familiar_visits: int,
) -> tuple[Ints, Ints, Ints, Flags, Floats, Floats, Ints]:
    """Return each request's key, period, day part, weekend flag, time angle, vector and intent.

    `derived_terms` has one row per period, then one for an unfamiliar area and one for a familiar
    area.
    """
    user_arrays = without_refcount(user_arrays)
    request_count, day_part_count = len(users), len(day_part_starts)
    periods = _compute_periods(local_timestamps, day_part_starts)
    keys, vectors = np.empty(request_count, np.int64), np.empty_like(contexts.vector)
    day_parts, is_weekend = np.empty(request_count, np.int32), np.empty(request_count, np.bool_)
    time_angles, intents = np.empty(request_count), np.full(request_count, -1)
    for i, user in enumerate(users):
        period, area = periods[i], contexts.area[i]
        familiarity_row = (
            len(derived_terms.key) - 2 + _is_familiar_area(user_arrays, user, area, familiar_visits)
        )
        key = contexts.key[i] + derived_terms.key[period] + user_arrays.profile_key[user]
        keys[i] = key + (derived_terms.key[familiarity_row] if area else 0)
        if area:
            intents[i] = _classify_intent(user_arrays, user, area)
        for j in range(vectors.shape[1]):
            vectors[i, j] = contexts.vector[i, j] + derived_terms.vector[period, j]
            vectors[i, j] += user_arrays.profile_vector[user, j]
            vectors[i, j] += derived_terms.vector[familiarity_row, j] if area else 0.0
        day_parts[i], is_weekend[i] = period % day_part_count, period // day_part_count >= 5
        time_angles[i] = local_timestamps[i] % SECONDS_PER_DAY * (2 * np.pi / SECONDS_PER_DAY)
    return keys, periods, day_parts, is_weekend, time_angles, vectors, intents


@inline_jit
def _classify_intent(user_arrays: _UserArrays, user: int, area: int) -> int:
    slot = -1
    for i in range(MAX_AREAS):
        slot = i if user_arrays.visited_areas[user, i] == area else slot
    return classify_area(user_arrays.visit_times[user], slot)


@inline_jit
def _is_familiar_area(user_arrays: _UserArrays, user: int, area: int, familiar_visits: int) -> bool:
    """Return whether `area` is in the user's profile, or has at least `familiar_visits` visits."""
    for i in range(MAX_AREAS):
        is_frequent = (
            user_arrays.visited_areas[user, i] == area
            and user_arrays.area_visits[user, i] >= familiar_visits
        )
        if is_frequent or user_arrays.profile_areas[user, i] == area:
            return True
    return False
