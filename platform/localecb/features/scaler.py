"""The learned half of the feature encoder: it turns entries into numbers and category hashes.

A scaler is a hash table with the running mean and variance of each numeric field, and the column
that the field got when it was first learned. Its last row holds the number of fields so far.
"""

import math

import numpy as np

from localecb.core.jit import Flags, Floats, Ints, inline_jit, kernel, shared_jit
from localecb.core.tables import ArraySpec
from localecb.features.entries import CATEGORY, KIND_COUNT, NUMBER

MAX_COLUMNS = 41
"""The maximum length of an encoded vector of numbers. Its first column is the constant 1."""
CATEGORIES_PER_ENTRY = 2
"""A number also gives two categories: the bins of its standard score and of its magnitude."""
MAX_ITEM_CATEGORIES = 64
"""Further categories of an item are dropped. Categories come before the bins of numbers."""
_RESERVED_COLUMNS = 9
"""Fields past the last column share the columns from this one on, with random signs."""
_TABLE_SIZE, _PROBE_COUNT = 1024, 8
_KEY, _COLUMN, _SIGN, _COUNT, _MEAN, _VARIANCE, _LAST_VALUE, _CHANGES, _SMALL_CHANGES = range(9)
SCALER_SPEC = ArraySpec("model", (_TABLE_SIZE + 1, 9), np.float64)
_MAX_SCORE = 5.0
"""Standard scores are clipped to this, also in the statistics, so that outliers have no effect."""
_WARM_UP_COUNT, _MAX_COUNT = 8, 100_000
_EARLY_CHANGE_COUNT, _SMALL_CHANGE = 48, 0.05
_BINS_PER_UNIT = 2.0
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = np.uint64(0x2545F4914F6CDD1D), np.uint64(0x369DEA0F31A53F85)


@inline_jit
def count_columns(scaler: Floats) -> int:
    """Return the length of the vectors that `encode_entries` now writes."""
    return min(1 + int(scaler[-1, _COUNT]), MAX_COLUMNS)


@shared_jit
def encode_entries(
    scaler: Floats,
    entries: Floats,
    stored_entries: Floats,
    stored_sign: int,
    numbers: Floats,
    categories: Ints,
) -> int:
    """Encode a call's `entries`, and the `stored_entries` of its item or profile.

    Standardised numbers are added to `numbers`, so a missing one is 0, the mean. A number that was
    never learned is skipped, as is a stored one that `entries` has too. `categories` receives the
    categories and then the numbers' bins, as far as they fit. Those of `stored_entries` are
    multiplied by `stored_sign`. Returns the number of categories.
    """
    count = 0
    for stage in range(4):
        is_stored, is_number_stage = stage % 2 == 1, stage >= 2
        row, sign = (stored_entries, stored_sign) if is_stored else (entries, 1)
        for start in range(0, len(row), 2):
            key, value = int(row[start]), row[start + 1]
            if key == 0:
                break
            if key % KIND_COUNT == CATEGORY and not is_number_stage:
                count = _append_category(categories, count, sign * key)
            if key % KIND_COUNT == CATEGORY or not is_number_stage:
                continue
            field = scaler[_find_row(scaler, key)]
            if field[_KEY] != key or (is_stored and _has_key(entries, key)):
                continue
            score = (value - field[_MEAN]) / math.sqrt(field[_VARIANCE] + 1e-60)
            score = min(max(score, -_MAX_SCORE), _MAX_SCORE)
            numbers[int(field[_COLUMN])] += field[_SIGN] * score
            if key % KIND_COUNT == NUMBER:
                score_bin = math.floor(_BINS_PER_UNIT * score / math.sqrt(1.0 + abs(score) / 4))
                magnitude_bin = 2 * math.floor(math.log2(abs(value) + 1e-30)) + (value < 0)
                for code in (2 * score_bin, 2 * magnitude_bin + 1):
                    count = _append_category(categories, count, sign * _hash_bin(key, code))
    return count


@shared_jit
def update_scaler(scaler: Floats, entries: Floats) -> None:
    """Add the numbers among `entries` to the statistics of their fields."""
    for start in range(0, len(entries), 2):
        key, value = int(entries[start]), entries[start + 1]
        if key % KIND_COUNT < NUMBER:
            continue
        field = scaler[_find_row(scaler, key)]
        if field[_KEY] != key:
            _assign_column(scaler, field, key)
        _restart_after_early_outlier(field, value)
        deviation = value - field[_MEAN]
        if field[_COUNT] >= _WARM_UP_COUNT and field[_VARIANCE] > 0:
            max_deviation = _MAX_SCORE * math.sqrt(field[_VARIANCE])
            deviation = min(max(deviation, -max_deviation), max_deviation)
        field[_COUNT] = min(field[_COUNT] + 1, _MAX_COUNT)
        rate = 1.0 / field[_COUNT]
        field[_MEAN] += rate * deviation
        field[_VARIANCE] = (1.0 - rate) * (field[_VARIANCE] + rate * deviation * deviation)


@kernel
def update_scaler_with_rows(scaler: Floats, rows: Floats) -> None:
    """Call `update_scaler` for each of `rows`."""
    for entries in rows:
        update_scaler(scaler, entries)


@kernel
def encode_request_features(
    scaler: Floats,
    context_entries: Floats,
    profile_entries: Floats,
    users: Ints,
    derived_categories: Ints,
    is_learned: Flags,
) -> tuple[Floats, Ints]:
    """Return `Requests.numbers` and `Requests.categories`.

    `profile_entries` is by user, and the other arrays by request. A derived category of 0 is none.
    A request that `is_learned` marks updates `scaler` first, so no row depends on a later one.
    """
    max_entry_count, max_category_count = 0, 0
    for user in users:
        while (
            2 * max_entry_count < profile_entries.shape[1]
            and (profile_entries[user, 2 * max_entry_count])
        ):
            max_entry_count += 1
    max_entry_count += context_entries.shape[1] // 2
    numbers = np.zeros((len(users), MAX_COLUMNS if max_entry_count else 1), np.float32)
    categories = np.zeros((len(users), CATEGORIES_PER_ENTRY * max_entry_count + 1), np.int32)
    for i, user in enumerate(users):
        context, profile = context_entries[i], profile_entries[user, : 2 * max_entry_count]
        if is_learned[i]:
            update_scaler(scaler, context)
            update_scaler(scaler, profile)
        numbers[i, 0], categories[i, 0] = 1.0, derived_categories[i]
        count = int(derived_categories[i] != 0)
        count += encode_entries(scaler, context, profile, 1, numbers[i], categories[i, count:])
        max_category_count = max(max_category_count, count)
    return numbers[:, : count_columns(scaler)].copy(), categories[:, :max_category_count].copy()


@inline_jit
def encode_item(
    scaler: Floats,
    attribute_entries: Floats,
    candidate_entries: Floats,
    index: int,
    numbers: Floats,
    categories: Ints,
) -> int:
    """Write an item's `numbers` and `categories`, and return the number of categories.

    Its candidate features are row `index` of `candidate_entries`, unless that is empty. The
    categories of its attributes are negated, to distinguish them from those.
    """
    entries = candidate_entries[index] if candidate_entries.size else attribute_entries[:0]
    for column in range(len(numbers)):
        numbers[column] = column == 0
    return encode_entries(scaler, entries, attribute_entries, -1, numbers, categories)


@kernel
def encode_item_rows(
    scaler: Floats, attribute_entries: Floats, candidate_entries: Floats
) -> tuple[Floats, Ints]:
    """Return the numbers and the padded categories of each row of `attribute_entries`."""
    numbers = np.empty((len(attribute_entries), MAX_COLUMNS), np.float32)
    categories = np.zeros((len(attribute_entries), MAX_ITEM_CATEGORIES), np.int32)
    for i, entries in enumerate(attribute_entries):
        encode_item(scaler, entries, candidate_entries, i, numbers[i], categories[i])
    return numbers, np.abs(categories)


@inline_jit
def trim_categories(categories: Ints) -> Ints:
    """Return `categories` without their padding."""
    count = 0
    while count < len(categories) and categories[count]:
        count += 1
    return categories[:count]


@inline_jit
def is_bin(category: int) -> bool:
    """Return whether the positive `category` is the bin of a number."""
    return category % KIND_COUNT != CATEGORY


@inline_jit
def _hash_bin(key: int, code: int) -> int:
    """Return a multiple of `KIND_COUNT` up to 2²⁴, which fits exactly in a float32."""
    return (mix_hashes(key, code) % 2**22 + 1) * KIND_COUNT


@inline_jit
def mix_hashes(first: int, second: int) -> int:
    """Return a 48-bit hash of two integers below 2³¹ in magnitude."""
    # The products overflow, which is defined only for unsigned integers.
    mixed = np.uint64(np.int64(first) * 2**31 + second) * _FIRST_MULTIPLIER
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _SECOND_MULTIPLIER
    return np.int64(mixed >> np.uint64(16))  # type: ignore[return-value]


@inline_jit
def _append_category(categories: Ints, count: int, category: int) -> int:
    if count == len(categories):
        return count
    categories[count] = category
    return count + 1


@inline_jit
def _has_key(entries: Floats, key: int) -> bool:
    is_found = False
    for start in range(0, len(entries), 2):
        is_found |= entries[start] == key
    return is_found


@inline_jit
def _find_row(scaler: Floats, key: int) -> int:
    """Return the row of `key`, or else the row with the lowest count among those it may take."""
    min_row = key // KIND_COUNT % _TABLE_SIZE
    for probe in range(_PROBE_COUNT):
        row = (key // KIND_COUNT + probe) % _TABLE_SIZE
        if scaler[row, _KEY] == key:
            return row
        if scaler[row, _COUNT] < scaler[min_row, _COUNT]:
            min_row = row
    return min_row


@inline_jit
def _assign_column(scaler: Floats, field: Floats, key: int) -> None:
    scaler[-1, _COUNT] += 1
    column, sign = int(scaler[-1, _COUNT]), 1
    if column >= MAX_COLUMNS:
        column = _RESERVED_COLUMNS + (column - MAX_COLUMNS) % (MAX_COLUMNS - _RESERVED_COLUMNS)
        sign = mix_hashes(key, 0) % 2 * 2 - 1
    field[_KEY], field[_COLUMN], field[_SIGN] = key, column, sign
    for column in range(_COUNT, len(field)):
        field[column] = 0.0


@inline_jit
def _restart_after_early_outlier(field: Floats, value: float) -> None:
    """Forget a field's statistics if its early values keep differing by far less than its scale.

    Clipping needs a scale, so it cannot protect the first values.
    """
    change, field[_LAST_VALUE] = abs(value - field[_LAST_VALUE]), value
    if change == 0 or field[_CHANGES] >= _EARLY_CHANGE_COUNT:
        return
    is_small = change < _SMALL_CHANGE * math.sqrt(field[_VARIANCE])
    field[_CHANGES] += 1
    field[_SMALL_CHANGES] = field[_SMALL_CHANGES] + 1 if is_small else 0
    if field[_SMALL_CHANGES] >= _WARM_UP_COUNT:
        field[_COUNT] = field[_VARIANCE] = field[_SMALL_CHANGES] = 0.0
