"""Each command's duration, on a log of 100,000 rows and a journal of 10,000 decisions."""

import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from pyarrow import csv

from benchmarks.workload import Workload, format_table
from localecb.journal.store import Journal, get_default_journal_url
from support.processes import LOCALECB_COMMAND
from support.traffic import add_traffic

_ARM_COUNTS = 25, 3215, 32_000
_LOG_COMMANDS = (
    "init log.csv",
    "prepare log.csv",
    "replay log.csv --policy localecb",
    "train log.csv",
)
_JOURNAL_COMMANDS = (
    *("tune log.csv --trials 4", "status", "evaluate --target challenger", "export", "snapshot"),
    *("retrain", "promote --target 2 --force", "rollback", "buckets", "compact"),
)


def _time_command(command, directory):
    """Run `localecb COMMAND` in `directory`, and return the seconds from its start to its exit."""
    start_time = time.perf_counter()
    subprocess.run(
        [*LOCALECB_COMMAND, *command.split()], cwd=directory, check=True, capture_output=True
    )
    return round(time.perf_counter() - start_time, 2)


def build_tables():
    """Run the benchmark, and return its Markdown table under the name of its marker in the docs."""
    durations = defaultdict(list)
    for arm_count in _ARM_COUNTS:
        workload = Workload(arm_count, user_count=3000)
        with tempfile.TemporaryDirectory() as directory:
            csv.write_csv(workload.make_log(10_000), Path(directory) / "log.csv")
            for command in ("--help", *_LOG_COMMANDS):
                durations[command].append(_time_command(command, directory))
            journal = Journal(
                get_default_journal_url(Path(directory) / ".localecb", "localecb"), "localecb"
            )
            journal.create_tables()
            add_traffic(journal, workload.city, 10_000, first_day=14, k=10)
            for command in _JOURNAL_COMMANDS:
                durations[command].append(_time_command(command, directory))
    header = ("Seconds", *(f"{arm_count:,} arms" for arm_count in _ARM_COUNTS))
    rows = [(f"`{command}`", *seconds) for command, seconds in durations.items()]
    return {"commands": format_table(header, rows)}
