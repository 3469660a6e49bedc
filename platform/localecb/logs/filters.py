"""Filters for rows that must not be learned: those of erased users, and duplicates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localecb.core.coverage import ErasurePositions
from localecb.core.jit import Flags
from localecb.logs.log import Log

_DUPLICATE_WINDOW_SECONDS = 3600.0
"""Rows further apart than this are distinct, since two logs may both number requests from 1."""


def drop_erased_rows(table: pa.Table, erasures: ErasurePositions) -> pa.Table:
    """Drop each erased user's rows up to their erasure, or all if `table` has no timestamps."""
    erased_user_ids = pa.array(erasures.keys(), pa.string())
    erasure_indices = pc.index_in(table["user_id"].cast(pa.string()), erased_user_ids)
    is_erased = erasure_indices.is_valid().to_numpy()
    if "timestamp" in table.column_names and pa.types.is_timestamp(table["timestamp"].type):
        # The last element, at index -1, is for the users who were not erased.
        erased_at = np.array([*(position.timestamp for position in erasures.values()), -np.inf])
        timestamps = table["timestamp"].cast(pa.int64()).to_numpy() / 1e6
        is_erased = timestamps <= erased_at[erasure_indices.fill_null(-1).to_numpy()]
    return table.filter(~is_erased) if is_erased.any() else table


def drop_duplicate_impressions(log: Log) -> Log:
    """Keep one row for each request id, user and item: the one with the highest reward."""
    if log.request_indices is None or log.rewards is None:
        return log
    # The log is in time order, which a stable sort preserves within each key.
    order = np.lexsort((log.item_indices, log.user_indices, log.request_indices))
    is_duplicate: Flags = (log.request_indices[order][1:] > 0) & (
        np.diff(log.timestamps[order]) <= _DUPLICATE_WINDOW_SECONDS
    )
    for column in (log.request_indices, log.user_indices, log.item_indices):
        is_duplicate &= np.diff(column[order]) == 0
    if not is_duplicate.any():
        return log
    is_first = np.r_[True, ~is_duplicate]
    order_by_reward = order[np.lexsort((-log.rewards[order], is_first.cumsum()))]
    return log.take(np.sort(order_by_reward[is_first]))
