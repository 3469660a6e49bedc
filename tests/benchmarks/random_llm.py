"""The reward that is lost on the full NYC log by augmenting it with random LLM responses."""

import tempfile

from benchmarks.replay import measure_policy
from localecb import read_log
from support.data import NYC_LOG_PATH
from support.processes import run_localecb
from support.random_llm import RandomLlm


def main():
    """Print each policy's `nar` without and with the augmentation, and the relative change."""
    with tempfile.TemporaryDirectory() as home, RandomLlm() as llm:
        settings = (
            f"augment.endpoint={llm.url}",
            "augment.encoder=sentence-transformers/all-MiniLM-L6-v2",
        )
        options = [f"--set={setting}" for setting in settings]
        result = run_localecb(
            "augment", NYC_LOG_PATH, "--scenario", "foursquare", "--home", home, *options
        )
        logs = read_log(NYC_LOG_PATH, "foursquare"), read_log(NYC_LOG_PATH, result["scenario"])
        for policy in ("hyperbandit", "localecb"):
            original, augmented = (measure_policy(log, policy, 2)[0] for log in logs)
            change = augmented / original - 1
            print(f"| {policy} | {original:.2f} | {augmented:.2f} | {change:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
