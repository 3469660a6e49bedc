"""The lifetime of an embedded Ray cluster."""

import subprocess
import sys

PROGRAM = """
import multiprocessing, psutil
from localecb_jobs.runtime.ray_cluster import connect_to_ray

with connect_to_ray():
    lock = multiprocessing.Lock()  # Starts Python's resource tracker, as a progress bar would.
print([child.name() for child in psutil.Process().children() if "ray" in child.name()])
"""


def test_embedded_cluster_kills_ray_processes_and_no_others():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "[]\n")
    assert "resource_tracker" not in process.stderr
