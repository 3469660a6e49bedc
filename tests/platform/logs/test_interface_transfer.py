"""The transformation of other interfaces' feedback, and KuaiRec's resampled stream."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from localecb import InputError, read_log
from localecb.evaluation.replay.resampling import compute_periods
from localecb.evaluation.replay.streaming import build_stream
from localecb.simulation.city import START_TIMESTAMP
from support.data import make_scenario


@pytest.fixture
def link_settings(tmp_path):
    """Settings that link the venue `cafe` to three items, of which one has too few reviews."""
    (tmp_path / "links.csv").write_text(
        "source_id,item_id,reviews\ncafe,tea,5\ncafe,cake,2\ncafe,soup,1\n"
    )
    return {"interfaces.links": str(tmp_path / "links.csv")}


def make_two_interface_table():
    """The service has 2 slots and a click rate of 10%; search has 10 slots and 40%."""
    rows = [("service", "tea", n % 2, n % 10 == 0) for n in range(1000)]
    rows += [("search", "cafe", n % 10, n // 10 % 5 < 2) for n in range(5000)]
    names = ("interface", "item_id", "position", "reward")
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    timestamps = START_TIMESTAMP + np.arange(6000.0)
    return pa.table(columns | {"user_id": ["u"] * 6000, "timestamp": timestamps})


def test_venue_feedback_becomes_item_feedback_at_the_service_click_rate(link_settings):
    table = make_two_interface_table()
    log = read_log(table, make_scenario(link_settings))
    assert (log.item_ids[1:], len(log)) == (["cake", "tea"], 1000 + 2 * 5000)
    assert log.rewards[:1000].sum() == 100
    assert log.rewards[1000:].mean() == pytest.approx(0.1, abs=0.01)
    assert log.positions[1000:1020:2].tolist() == [0] * 5 + [1] * 5
    same_seed_log = read_log(table, make_scenario(link_settings))
    other_seed_log = read_log(table, make_scenario(link_settings | {"seed": 1}))
    assert (same_seed_log.rewards == log.rewards).all()
    assert (other_seed_log.rewards != log.rewards).any()


def test_interface_without_links_raises_input_error(link_settings):
    scenario = make_scenario(link_settings | {"interfaces.service": ["search"]})
    with pytest.raises(InputError, match=r"interfaces\.service"):
        read_log(make_two_interface_table(), scenario)


def test_kuairec_is_resampled_to_sixteen_weeks_with_negatives_from_other_periods(tmp_path):
    rng, monday = np.random.default_rng(0), np.datetime64("2020-08-09T16:00", "s").astype(float)
    columns = {
        "user_id": rng.integers(4, size=6000),
        "video_id": rng.integers(120, size=6000),
        "timestamp": monday + rng.uniform(-3, 10, 6000) * 86400,
        "watch_ratio": rng.uniform(0, 4, 6000),
    }
    csv.write_csv(pa.table(columns), tmp_path / "small_matrix.csv")
    tags = [f"[{video % 60}, 99]" for video in range(120)]
    csv.write_csv(
        pa.table({"video_id": range(120), "feat": tags}), tmp_path / "item_categories.csv"
    )

    log = read_log(tmp_path / "small_matrix.csv", "kuairec")
    assert (len(log.item_ids) - 1, log.rewards.sum()) == (60, (columns["watch_ratio"] > 2).sum())
    stream, positives = build_stream(log), log.select_positives()
    week = positives.take(abs(positives.timestamps - monday - 3.5 * 86400) < 3.5 * 86400)
    periods, positive_arms = compute_periods(stream.log), stream.candidates[stream.rewards]
    assert (np.bincount(periods) == 17 * np.bincount(compute_periods(week))).all()
    users = stream.log.user_indices
    positive_keys = set(zip(users, periods, positive_arms, strict=True))
    for row in range(0, len(positive_arms), 50):
        user, negative_arms = users[row], stream.candidates[row][~stream.rewards[row]]
        assert all((user, periods[row], arm) not in positive_keys for arm in negative_arms)
        assert set(negative_arms) <= set(positive_arms[users == user])
