"""Streaming replay against Vowpal Wabbit: reward and speed on NYC, and reward on other logs."""

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from benchmarks.vowpal import run_vowpal_replay
from localecb import load_scenario, read_log
from localecb.evaluation.replay.runner import run_replay, warm_up_replay
from localecb.evaluation.replay.streaming import build_stream, compute_normalised_reward
from support.data import AUTHORS_EMBEDDING_SETTINGS, DATA_DIRECTORY, NYC_LOG_PATH
from support.reference import DOCS

VOWPAL = "Vowpal Wabbit"


def measure_policy(log, policy, seed_count):
    """Return the mean and std of `nar`, and the mean microseconds per event with all training."""
    nars, event_microseconds = [], []
    for seed in range(seed_count):
        stream = build_stream(log.with_settings({"seed": seed}))
        if policy == VOWPAL:
            chosen_indices, duration_seconds = run_vowpal_replay(stream, seed)
        else:
            warm_up_replay(stream, policy)
            chosen_indices, _, duration_seconds = run_replay(stream, policy)
        nars.append(compute_normalised_reward(stream, chosen_indices)[-1])
        event_microseconds.append(1e6 * duration_seconds / stream.is_scored.sum())
    return np.mean(nars), np.std(nars, ddof=1), np.mean(event_microseconds)


def make_minimal_log(log):
    """Return the user, item and timestamp columns of `log`, under the default scenario."""
    user_ids = np.array(log.user_ids)[log.user_indices]
    item_ids = np.array(log.item_ids)[log.item_indices]
    return read_log(
        pa.table({"user_id": user_ids, "item_id": item_ids, "timestamp": log.timestamps})
    )


def save_figure(results):
    """Write the README's figure. `results` maps a label to (nar, microseconds per event)."""
    figure = Figure(figsize=(8, 1.7), dpi=110, layout="constrained")
    titles = "Reward on NYC check-ins (random is 1)", "Microseconds per event, with learning"
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, values in zip(
        panels, titles, zip(*results.values(), strict=True), strict=True
    ):
        bars = axes.barh(list(results), values, color=["tab:blue", "silver"])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=title, xticks=[], frame_on=False, xmargin=0.12)
        axes.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "images/replay.png")


def main():
    """Print the tables for NYC and for the other logs, and write the README's figure."""
    nyc = read_log(NYC_LOG_PATH, "foursquare")
    policies = [VOWPAL, *nyc.scenario.policy_names]
    print("| Policy | nar | ± | µs per event | Events/s against Vowpal Wabbit |")
    rows = [(policy, nyc, policy) for policy in policies]
    rows.append(
        (
            "hyperbandit, authors' embeddings",
            nyc.with_settings(AUTHORS_EMBEDDING_SETTINGS),
            "hyperbandit",
        )
    )
    results = {}
    for label, log, policy in rows:
        nar, std, microseconds = measure_policy(log, policy, 5)
        results[label] = nar, microseconds
        speedup = results[VOWPAL][1] / microseconds
        print(
            f"| {label} | {nar:.2f} | {std:.2f} | {microseconds:.0f} | {speedup:.1f}× |", flush=True
        )

    save_figure({label: results[label] for label in ("localecb", VOWPAL)})

    venues = read_log(NYC_LOG_PATH, load_scenario("foursquare", ["columns.item_id=venueId"]))
    tokyo_scenario = load_scenario("foursquare", ["replay.history_days=1"])
    other_logs = {
        "NYC, a seventh of the users": make_minimal_log(nyc.take(nyc.user_indices % 7 == 3)),
        "NYC, 30,000 rows from the middle": make_minimal_log(nyc.take(slice(60_000, 90_000))),
        "NYC venues, a seventh of the users": make_minimal_log(
            venues.take(venues.user_indices % 7 == 4)
        ),
        "Tokyo sample": read_log(DATA_DIRECTORY / "foursquare/tky-head.csv.gz", tokyo_scenario),
        "KuaiRand": read_log(DATA_DIRECTORY / "kuairand/log.csv.gz", "kuairand"),
    }
    print(f"\n| Log | {' | '.join(policies)} | Lead |")
    for label, log in other_logs.items():
        nars = [measure_policy(log, policy, 3)[0] for policy in policies]
        cells = " | ".join(f"{nar:.2f}" for nar in nars)
        print(f"| {label} | {cells} | {nars[-1] / nars[0] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
