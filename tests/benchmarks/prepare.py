"""`localecb prepare` against the same steps in pandas: seconds, and peak PSS over all processes."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from localecb import City
from support.processes import LOCALECB_COMMAND

PANDAS_SCRIPT = """
import sys
import pandas as pd

log = pd.read_csv(sys.argv[1], dtype=str, keep_default_na=False)
for name in log.columns:
    log[name] = log[name].str.strip()
log["timestamp"] = pd.to_datetime(log["timestamp"], format="ISO8601", utc=True, errors="coerce")
for name in ("reward", "position", "propensity"):
    log[name] = pd.to_numeric(log[name], errors="coerce")
is_valid = (log.item_id != "") & log.timestamp.notna() & log.reward.between(0, 1)
is_valid &= log.position.between(0, 1000) & log.propensity.between(0, 1, "right")
log[is_valid].to_parquet(sys.argv[2])
log[~is_valid].to_json(sys.argv[2] + ".rejected", orient="records", lines=True)
"""


def measure_command(command):
    """Run `command`, and return a table cell with its duration and its process tree's peak PSS."""
    start_time, peak_bytes = time.perf_counter(), 0
    root_process = psutil.Popen(command, stdout=sys.stderr)
    while root_process.poll() is None:
        total_bytes = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (root_process, *root_process.children(recursive=True)):
                total_bytes += process.memory_full_info().pss
        peak_bytes = max(peak_bytes, total_bytes)
        time.sleep(0.25)
    assert root_process.returncode == 0
    return f"{time.perf_counter() - start_time:.1f} s, {peak_bytes / 2**30:.2f} GiB"


def main():
    """Print the table for CSV files of 1 and 10 million rows."""
    city, rng = City(users=200_000, items=3215, areas=50), np.random.default_rng(0)
    million_rows = city.log(city.visits(100_000, 0, 28, rng), 10, rng)
    timestamps = pc.strftime(million_rows["timestamp"], "%Y-%m-%dT%H:%M:%SZ")
    million_rows = million_rows.set_column(2, "timestamp", timestamps)
    print("| Rows | localecb | pandas |")
    for millions in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory) / "log.csv"
            csv.write_csv(pa.concat_tables([million_rows] * millions), log_path)
            localecb_cell = measure_command(
                [*LOCALECB_COMMAND, "prepare", log_path, "--home", directory]
            )
            pandas_cell = measure_command(
                [sys.executable, "-c", PANDAS_SCRIPT, log_path, f"{directory}/out.parquet"]
            )
            print(f"| {millions} million | {localecb_cell} | {pandas_cell} |", flush=True)


if __name__ == "__main__":
    main()
