"""The order of work in the batcher and the time slicer, and the growth of a replica's tables."""

import asyncio
import time

from localecb.core.tables import PUBLIC_ARRAYS
from localecb.core.types import ItemStatus
from localecb.model.catalogue import CatalogueEntry
from localecb_serve.runtime.batcher import Batcher
from localecb_serve.runtime.time_slicing import TimeSlicer
from localecb_serve.state import replication
from support.data import make_recommender


def make_batcher(batches):
    """Return a batcher that appends each batch to `batches`, and returns the items as results."""

    async def record_batch(items, start_next_batch):
        batches.append(items)
        await asyncio.sleep(0)
        return items

    return Batcher(record_batch, max_batch_size=4, max_cost=10)


def test_batcher_splits_a_call_into_ordered_parts_within_the_limits():
    async def submit_parts():
        costs = [6, 6, 30, 1, 1, 1, 1, 1]
        return await asyncio.gather(*make_batcher([]).submit_in_parts(range(8), costs))

    assert asyncio.run(submit_parts()) == [[0], [1], [2], [3, 4, 5, 6], [7]]


def test_batcher_prioritizes_cheap_calls_without_starving_costly_ones():
    async def count_batches_before_cheap_calls():
        batches = []
        batcher = make_batcher(batches)
        costly_calls = asyncio.gather(*(batcher.submit(["costly"], 10) for _ in range(32)))
        batch_counts = []
        async with asyncio.timeout(30):
            while not costly_calls.done():
                start_index = len(batches)
                await batcher.submit(["cheap"], 0.1)
                batch_counts.append(batches.index(["cheap"], start_index) - start_index)
        return batch_counts

    batch_counts = asyncio.run(count_batches_before_cheap_calls())
    assert len(batch_counts) > 10
    assert max(batch_counts) <= 1


def test_batcher_keeps_calls_without_a_cost_in_order():
    async def collect_batches():
        batches = []
        batcher = make_batcher(batches)
        await asyncio.gather(*map(batcher.submit, ([0, 1, 2], [3, 4], [5], [6, 7])))
        return batches

    assert asyncio.run(collect_batches()) == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_time_slicer_interleaves_callers():
    async def run_two_callers():
        slicer, order = TimeSlicer(), []

        def process_slow_item(item):
            time.sleep(0.003)
            order.append(item)
            return item.upper()

        calls = (slicer.map_items(process_slow_item, list(items)) for items in ("abc", "x"))
        return await asyncio.gather(*calls), order

    assert asyncio.run(run_two_callers()) == ([list("ABC"), ["X"]], list("axbc"))


def test_applying_changes_copies_no_table_after_rows_are_reserved():
    source = make_recommender().model
    publisher = replication.ChangePublisher(source)
    full_state, cursor = publisher.get_changes_since(None, PUBLIC_ARRAYS), publisher.cursor
    replica = replication.build_model(full_state, PUBLIC_ARRAYS)
    source.put_entries([CatalogueEntry(f"new {i}", ItemStatus.LISTED, {}) for i in range(50)])
    source.add_segments(range(1, 50))
    publisher.publish([])
    changes = publisher.get_changes_since(cursor, PUBLIC_ARRAYS)
    replication.reserve_rows(replica, changes)
    arrays = dict(replica.state.get_arrays())
    replication.apply_changes(replica, changes)
    assert replica.row_counts == source.row_counts
    assert all(array is arrays[name] for name, array in replica.state.get_arrays().items())
