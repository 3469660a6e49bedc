"""A ranker with the fault that the file at $RANKER_FAULT_FILE names at the time of each call."""

import os
from pathlib import Path

import numpy as np

from localecb.rankers import ArraySpec, Ranker


def get_fault():
    return Path(os.environ["RANKER_FAULT_FILE"]).read_text()


def raise_if_faulty(method):
    if get_fault() == method:
        raise ZeroDivisionError("injected fault")


class Faulty(Ranker):
    name = "faulty"

    def declare_state(self):
        raise_if_faulty("declare_state")
        return {
            "counts": ArraySpec("arm", (2,), np.int8 if get_fault() == "dtype" else np.float32, 1),
            "segment_clicks": ArraySpec("segment"),
            "total_clicks": ArraySpec("model", (1,)),
        }

    def predict(self, state, batch):
        raise_if_faulty("predict")
        if get_fault() == "write":
            state["counts"][0] = 0
        clicks, impressions = state["counts"][batch.arm].T
        mean = clicks / impressions
        faulty_means = {"nan": mean * np.nan, "shape": mean[:, None], "batch": mean / len(mean)}
        return faulty_means.get(get_fault(), mean), impressions**-0.5

    def update(self, scope, state, batch):
        raise_if_faulty("update")
        clicks = batch.weight * batch.reward
        if scope == "model":
            state["total_clicks"] += clicks.sum()
        elif scope == "segment":
            np.add.at(state["segment_clicks"], batch.segment, clicks)
        else:
            if get_fault() == "other rows":
                clicks = clicks * state["counts"][:, 1].mean()
            np.add.at(state["counts"], batch.arm, np.column_stack([clicks, batch.weight]))

    def fit(self, state, log):
        raise_if_faulty("fit")
