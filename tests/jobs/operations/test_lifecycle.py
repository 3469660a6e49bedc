"""A 30-day run of `python -m support.lifecycle`."""

from support.lifecycle import check_outcome, run_lifecycle


def test_reward_and_disk_usage_are_stable_through_retraining_outage_and_rollback(tmp_path):
    check_outcome(run_lifecycle(tmp_path, days=30, retention_days=6, seed=0))
