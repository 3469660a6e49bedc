"""Compiles the Numba kernels ahead of their first use. The machine code is cached on disk."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from localecb.core.jit import is_kernel_cached
from localecb.evaluation.replay.runner import warm_up_replay
from localecb.evaluation.replay.streaming import build_stream
from localecb.logs.loading import read_log
from localecb.logs.log import Log
from localecb.pipeline.training import train_model
from localecb.recommender import Recommender
from localecb.scenario import load_scenario
from localecb.scenario.ranker_registry import get_signal_source_names
from localecb.simulation.city import City
from localecb_jobs.runtime.context import Job, Result

_SERVING_KERNELS = (
    "draw_slates",
    "apply_outcomes",
    "compute_list_signals",
    "compute_listnet_loss",
    "_solve_all",
)
_TRAINING_KERNEL, _REPLAY_KERNEL = "fit_rows", "_replay_rows"


def run_compile(job: Job) -> Result:
    """Compile the serving and the training kernels, in two parallel processes."""
    job.print_log("Compiling the kernels that are not cached yet.")
    context = multiprocessing.get_context("spawn")
    # The workers take this process's threshold, since Numba allocates many long-lived objects.
    with ProcessPoolExecutor(2, context, gc.set_threshold, gc.get_threshold()) as executor:
        tasks = _compile_serving_kernels, _compile_training_kernels
        for future in [executor.submit(task) for task in tasks]:
            future.result()
    return {"compiled": True}


def announce_compilation(job: Job) -> None:
    """Warn of the delay, if the training kernels are not cached."""
    if not is_kernel_cached(_TRAINING_KERNEL):
        job.print_log(
            "The first run on a machine compiles its kernels, which takes about a minute."
        )


def compile_for_serving(job: Job) -> None:
    """Compile the serving kernels, unless they are cached.

    Call it before Ray starts, or each of Ray's processes compiles the same kernels concurrently.
    """
    if not all(map(is_kernel_cached, _SERVING_KERNELS)):
        job.print_log(
            "The first service on a machine compiles its kernels, which takes about a minute."
        )
        _compile_serving_kernels()


def compile_for_replay(job: Job) -> None:
    """Compile the training and replay kernels, unless they are cached."""
    if not all(map(is_kernel_cached, (_TRAINING_KERNEL, _REPLAY_KERNEL))):
        announce_compilation(job)
        _compile_training_kernels()


def _compile_serving_kernels() -> None:
    # The ten requests below fill the hypernetwork's buffer, so that its kernels run too.
    recommender = Recommender(load_scenario(None, ["hyperbandit.train_every=10"]))
    for item in range(3):
        recommender.put_item(item, {"category": item // 2})
    slates = recommender.rank_batch([{"user_id": user, "explain": True} for user in range(10)])
    recommender.learn_batch(slates, [{}] * len(slates))
    for ranker_name in get_signal_source_names():
        recommender.rank(ranker=ranker_name)


def _compile_training_kernels() -> None:
    train_model(_simulate_small_log())
    warm_up_replay(build_stream(_simulate_small_log()), "localecb")


def _simulate_small_log() -> Log:
    city, rng = City(users=5, items=30), np.random.default_rng(0)
    table = city.log(city.visits(100, 0, 14, rng), 1, rng)
    return read_log(table.select(["user_id", "item_id", "timestamp"]))
