"""Vowpal Wabbit on the streaming protocol, with the best of the settings that were tried."""

import time

import numpy as np
from vowpalwabbit import Workspace

from localecb.evaluation.replay.resampling import compute_periods

SETTINGS = "--cb_explore_adf -b 22 -q UA -q PA --squarecb --gamma_scale 1000 --quiet"


def run_vowpal_replay(stream, seed):
    """Replay `stream`, and return the chosen candidate indices and the duration in seconds.

    The features are the user, the period, the item, and whether the item is in the user's history.
    """
    log, rng = stream.log, np.random.default_rng(seed)
    day_part_count = len(log.scenario.features.day_parts)
    periods = compute_periods(log).tolist()
    new_actions = [f"|A a{item}" for item in range(len(log.item_ids))]
    # Feature names are hashed, so renaming "known" would change the results.
    history_actions = [f"{action} |H known" for action in new_actions]
    histories = [set() for _ in log.user_ids]
    chosen_indices, uniform_samples = np.zeros(len(log), np.int32), rng.random(len(log)).tolist()
    rows = zip(
        log.user_indices.tolist(),
        log.item_indices.tolist(),
        periods,
        stream.candidates.tolist(),
        strict=True,
    )

    start_time = time.perf_counter()
    workspace = Workspace(f"{SETTINGS} --random_seed {seed}")
    for row, (user, item, period, candidates) in enumerate(rows):
        if not stream.is_scored[row]:
            histories[user].add(item)
            continue
        shared = f"shared |U u{user} |P p{period} d{period % day_part_count}"
        actions = [
            (history_actions if arm in histories[user] else new_actions)[arm] for arm in candidates
        ]
        examples = workspace.parse([shared, *actions])
        probabilities, remainder = workspace.predict(examples), uniform_samples[row]
        # Inverse transform sampling.
        indices = (
            i
            for i, probability in enumerate(probabilities)
            if (remainder := remainder - probability) < 0
        )
        chosen_indices[row] = index = next(indices, len(probabilities) - 1)
        # Setting the label on the parsed example avoids parsing it a second time.
        examples[index + 1].set_label_string(
            f"0:{-int(stream.rewards[row, index])}:{probabilities[index]}"
        )
        workspace.learn(examples)
        workspace.finish_example(examples)
    workspace.finish()
    return chosen_indices, time.perf_counter() - start_time
