"""Migrations of saved models and snapshots from each released format.

Each step changes the manifest in memory, as the model is opened. The files stay as they are, so
the manifest says how to read them: `renamed_arrays` maps stored names to current ones, and
`initial_arrays` names arrays that are not stored and take their initial values.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

type Manifest = dict[str, Any]

_FORMAT_1_RANKERS = ("semi-ts", "full-cf", "full-linucb", "hyperbandit")
_FORMAT_1_HISTORY_SIGNALS = (
    *("arm rate, unknown", "arm rate, known"),
    *("arm rate in this part of the day, unknown", "arm rate in this part of the day, known"),
    *("popularity, unknown", "popularity, known"),
    *("likeness to the user's taste, unknown", "likeness to the user's taste, known"),
    *("arm rate on this kind of day", "arm's hours", "user's rate with such arms"),
    *("user's rate with the arm", "skips", "skips since the last positive", "last skip, hours"),
    *("hours of skips", "known", "positives", "share of the user's positives", "recent positives"),
    *("last positive, hours", "last positive, days", "last positive, weeks", "user's hours"),
    *("user's hours, twice daily", "user's kind of day", "arm's hours, once the user's are known"),
)
_FORMAT_1_USER_ARRAYS = [
    *("taste.areas", "taste.listed_areas", "taste.profile_key"),
    *("full-cf.user_evidence", "full-cf.user_vector"),
    *("habits.arms", "habits.memory", "habits.totals"),
    *("taste.mass", "taste.profile_vector", "taste.taste", "taste.visits"),
]
"""Format 1 did not store the order in which a user's arrays are packed."""
_ARRAYS_SINCE_FORMAT_1 = [
    *("id_fields.sketches", "learning.decision_count"),
    *("influence.anomaly_length", "influence.anonymous_scores"),
    *("influence.recent_users", "influence.user_scores"),
    *("features.visit_times", "features.profile_entries", "features.item_entries"),
    *("features.item_scaler", "features.request_scaler", "features.impression_count"),
    *("full-linucb.cells", "full-linucb.slot_keys", "full-linucb.slot_priorities"),
    *("full-linucb.slot_coefficients", "full-linucb.slot_factors", "full-linucb.feature_decay_day"),
    *("full-linucb.combination_weights", "full-linucb.combination_covariance"),
]
_RENAMED_SINCE_FORMAT_1 = {
    "taste.taste": "features.user_embedding",
    "taste.mass": "features.embedding_weight",
    "taste.areas": "features.visited_areas",
    "taste.visits": "features.area_visits",
    "taste.listed_areas": "features.profile_areas",
    "taste.profile_key": "features.profile_key",
    "taste.profile_vector": "features.profile_vector",
    "taste.embedding": "features.item_embedding",
    "taste.trial": "features.trial_impressions",
    "habits.arms": "history.arms",
    "habits.memory": "history.arm_history",
    "habits.totals": "history.user_totals",
    "habits.rhythm": "history.fourier_sums",
    "habits.arm_rates": "history.arm_rates",
    "habits.arm_day": "history.arm_day",
    "habits.overall_rates": "history.overall_rates",
    "habits.overall_day": "history.overall_day",
    "blend.weights": "stacking.weights",
    "blend.covariance": "stacking.covariance",
    "full-cf.user_evidence": "full-cf.user_precision",
    "full-cf.arm_evidence": "full-cf.arm_precision",
    "full-linucb.evidence": "full-linucb.counters",
    "full-linucb.discounted_on": "full-linucb.last_decay_day",
    "hyperbandit.evidence": "hyperbandit.counters",
    "buffer.taste": "buffer.user_embedding",
}


def _migrate_format_1(manifest: Manifest, directory: Path) -> None:
    manifest["scenario"]["full_linucb"]["whole_context"] = False
    manifest["user_arrays"] = _FORMAT_1_USER_ARRAYS
    manifest["initial_arrays"] = _ARRAYS_SINCE_FORMAT_1
    manifest["renamed_arrays"] = _RENAMED_SINCE_FORMAT_1
    manifest["signals"] = [*_FORMAT_1_RANKERS, "bias", *_FORMAT_1_HISTORY_SIGNALS]
    manifest["rankers"] = {name: {"state_version": 1} for name in _FORMAT_1_RANKERS}
    manifest["rankers"]["hyperbandit"]["trainer_file"] = "hypernetwork.safetensors"
    manifest["journal_coverage"] = {
        identity: {"traffic": [offset, None]}
        for identity, offset in manifest.pop("journal_offsets").items()
    }
    if (path := directory / "learner.msgpack").exists():
        progress = msgspec.msgpack.decode(path.read_bytes())
        cursor = {
            "position": [progress["offset"], None],
            "traffic_start": progress["traffic_after"],
            "known_traffic": [progress["known_until"], None],
        }
        exclusions = progress["left_out"]
        manifest["snapshot"] = {
            "cursor": cursor,
            "time": progress["time"],
            "exclusions": exclusions,
        }


MIGRATIONS: dict[int, Callable[[Manifest, Path], None]] = {1: _migrate_format_1}
"""By format version, the step to the next version."""
