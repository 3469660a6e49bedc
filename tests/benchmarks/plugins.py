"""The cost of adding each example plug-in to the default ensemble."""

import tempfile
import time
from pathlib import Path

from benchmarks.workload import format_table
from localecb import Recommender, load_scenario, read_log
from localecb.evaluation.replay.runner import run_replay, warm_up_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from support.data import AUTHORS_EMBEDDING_SETTINGS, NYC_LOG_PATH, make_impression_log
from support.plugins import EXAMPLE_PACKAGES, install_packages, use_plugins

_ROW_COUNTS = (50_000, 500_000)
_CALL_COUNT = 2000


def _measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def _measure_ensemble(settings):
    """Return the cells of one row, for the default scenario with `settings`."""
    scenario, cells = load_scenario().with_settings(settings), []
    Recommender.train(read_log(make_impression_log(), scenario)).rank("user-1")
    for row_count in _ROW_COUNTS:
        log = read_log(make_impression_log(row_count // 5, 5, users=3000, items=3215), scenario)
        seconds, recommender = _measure_seconds(Recommender.train, log)
        cells.append(f"{row_count / seconds:,.0f}")
    seconds, _ = _measure_seconds(
        lambda: [recommender.rank(f"user-{user}") for user in range(_CALL_COUNT)]
    )
    cells.append(f"{_CALL_COUNT / seconds:,.0f}")

    scenario = load_scenario("foursquare").with_settings(AUTHORS_EMBEDDING_SETTINGS | settings)
    stream = build_stream(read_log(NYC_LOG_PATH, scenario))
    warm_up_replay(stream, "localecb")
    result = run_replay(stream, "localecb")
    reward = compute_normalised_reward(stream, result.chosen_indices)[-1]
    return *cells, f"{len(stream.log) / result.duration_seconds:,.0f}", f"{reward:.2f}"


def build_tables():
    """Run the benchmark, and return its Markdown table under the name of its marker in the docs."""
    with (
        tempfile.TemporaryDirectory() as directory,
        use_plugins(install_packages(Path(directory), EXAMPLE_PACKAGES)),
    ):
        rows = [("None", *_measure_ensemble({}))]
        for package in EXAMPLE_PACKAGES:
            settings = {f"ensemble.weights.{package.name}": 0.25}
            rows.append((f"`{package.name}`", *_measure_ensemble(settings)))
    training_headers = (f"Rows/s, training on {row_count:,}" for row_count in _ROW_COUNTS)
    headers = "Plug-in", *training_headers, "`rank` calls/s", "Rows/s, replaying NYC", "NYC's nar"
    return {"plugins": format_table(headers, rows)}
