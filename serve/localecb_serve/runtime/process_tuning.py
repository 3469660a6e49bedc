"""Thread, garbage collector and scheduler settings that keep request latency low."""

import gc
import os
import sys

from threadpoolctl import threadpool_limits

_BACKGROUND_NICENESS = min(os.getpriority(os.PRIO_PROCESS, 0) + 10, 19)
"""Relative to the process's niceness, since Ray by default starts every worker at 15."""


def tune_for_serving() -> None:
    """Configure this process for low latency. Call it after loading the long-lived objects."""
    threadpool_limits(1)
    # A commit acquires the GIL a dozen times, and by default would wait 5 ms for it each time.
    sys.setswitchinterval(0.0005)
    # Requests create few reference cycles, and a full collection would stall all of them.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def lower_thread_priority() -> None:
    """Raise the calling thread's niceness, so that request threads run first on a busy core."""
    if os.getpriority(os.PRIO_PROCESS, 0) < _BACKGROUND_NICENESS:
        os.setpriority(os.PRIO_PROCESS, 0, _BACKGROUND_NICENESS)
