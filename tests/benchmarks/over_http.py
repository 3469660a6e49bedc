"""Replays NYC's first scored events in process and over HTTP, learning each before the next."""

import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from localecb import Recommender, read_log
from localecb.evaluation.replay.streaming import build_stream
from support.data import NYC_LOG_PATH
from support.processes import Service, run_localecb

EVENT_COUNT = 10_000


def format_local_time(timestamp, utc_offset_minutes):
    """Return Unix `timestamp` as RFC 3339 text with the given offset."""
    zone = timezone(timedelta(minutes=int(utc_offset_minutes)))
    return datetime.fromtimestamp(timestamp, zone).isoformat()


def load_events():
    """Return the training table, and each scored event's request with its rewarded item."""
    stream = build_stream(read_log(NYC_LOG_PATH, "foursquare"))
    log, rows = stream.log, np.flatnonzero(stream.is_scored)[:EVENT_COUNT]
    user_ids, item_ids = np.array(log.user_ids), np.array(log.item_ids)
    history_rows = slice(rows[0])
    history = {
        "user_id": user_ids[log.user_indices[history_rows]],
        "item_id": item_ids[log.item_indices[history_rows]],
        "timestamp": log.timestamps[history_rows],
        "utc_offset": log.utc_offset_minutes[history_rows],
    }
    events = [
        (
            {
                "user_id": str(user_ids[log.user_indices[row]]),
                "k": 1,
                "candidates": item_ids[stream.candidates[row]].tolist(),
                "timestamp": format_local_time(log.timestamps[row], log.utc_offset_minutes[row]),
            },
            item_ids[stream.candidates[row][stream.rewards[row]][0]],
        )
        for row in rows
    ]
    return pa.table(history), events


def main():
    """Print the normalised reward of both replays."""
    history, events = load_events()
    recommender, hit_count = Recommender.train(history), 0
    for request, rewarded_item in events:
        slate = recommender.rank(**request)
        is_hit = slate.item_ids[0] == rewarded_item
        hit_count += is_hit
        recommender.learn(slate, {slate.item_ids[0]: is_hit})
    print(f"in-process: nar {25 * hit_count / EVENT_COUNT:.2f}", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(history, Path(directory) / "history.parquet")
        run_localecb("train", Path(directory) / "history.parquet", "--home", directory)
        with Service(directory) as service:
            client, hit_count, start_time = service.client, 0, time.perf_counter()
            for event_count, (request, rewarded_item) in enumerate(events, 1):
                ranking = client.rank(**request)
                chosen_item = ranking["items"][0]["item_id"]
                is_hit = chosen_item == rewarded_item
                hit_count += is_hit
                client.feedback(ranking["decision_id"], {chosen_item: float(is_hit)}, final=True)
                assert any(client.status()["learned"] == event_count for _ in range(10_000))
    milliseconds = 1000 * (time.perf_counter() - start_time) / EVENT_COUNT
    print(f"over HTTP: nar {25 * hit_count / EVENT_COUNT:.2f}, {milliseconds:.0f} ms per event")


if __name__ == "__main__":
    main()
