"""Id-like context fields are excluded from segment keys, and categorical fields are not."""

import numpy as np
import pyarrow as pa
import pytest

from localecb import Recommender
from localecb.core.messages import RankRequest
from localecb.pipeline import ranking
from support.city_traffic import learn_in_blocks
from support.data import format_day, make_impression_log, make_recommender, make_scenario


def find_segment(model, **context):
    request = RankRequest(context=context, timestamp=format_day(14.5))
    user_rows = model.state.get_user_rows([None])
    return ranking.encode_requests(model, [request], user_rows, 0)[0].segment[0]


def learn_contexts(recommender, contexts, block_length=100):
    slates = recommender.rank_batch(
        {"k": 1, "context": context, "timestamp": format_day(14.5)} for context in contexts
    )
    learn_in_blocks(recommender, slates, [{}] * len(slates), block_length)


def assert_segments_ignore_session_field(recommender):
    learn_contexts(recommender, [{"area": "new", "session": "first"}])
    segment = find_segment(recommender.model, area="new", session="second")
    assert segment == find_segment(recommender.model, area="new") != 0


@pytest.mark.parametrize(
    ("session_length", "block_length", "max_segments"),
    [(1, 10, 150), (1, 500, 9), (2, 50, 900), (8, 100, 1900)],
)
def test_online_session_ids_do_not_exhaust_the_segment_limit(
    session_length, block_length, max_segments, tmp_path
):
    recommender = make_recommender("semi-ts")
    contexts = [{"area": f"a{i % 8}", "session": f"s{i // session_length}"} for i in range(2500)]
    learn_contexts(recommender, contexts, block_length)
    assert len(recommender.model.segments) <= max_segments
    recommender.save(tmp_path / "model")
    assert_segments_ignore_session_field(Recommender.load(tmp_path / "model"))


@pytest.mark.parametrize("context_columns", [None, ["area", "session"]])
@pytest.mark.parametrize("session_count", [100, 3000])
def test_session_ids_in_a_log_create_no_segments(session_count, context_columns):
    log = make_impression_log(3000, k=1, areas=1)
    sessions = pa.array([f"s{i * session_count // 3000}" for i in range(3000)])
    scenario = make_scenario({"columns.context": context_columns}, "semi-ts")
    expected_keys = Recommender.train(log, make_scenario(policy="semi-ts")).model.segments.keys
    recommender = Recommender.train(log.append_column("session", sessions), scenario)
    assert recommender.model.segments.keys == expected_keys
    assert_segments_ignore_session_field(recommender)


@pytest.mark.parametrize(
    ("name", "value_count", "segment_by"),
    [("store", 300, None), ("area", 1000, None), ("store", 1000, ["store"])],
)
def test_high_cardinality_categories_keep_their_segments(name, value_count, segment_by):
    recommender = make_recommender("semi-ts", {"semi_ts.segment_by": segment_by})
    values = np.random.default_rng(0).integers(value_count, size=3000).tolist()
    learn_contexts(recommender, [{name: f"v{value}"} for value in values])
    assert len(recommender.model.segments) - 1 == len(set(values))
    assert find_segment(recommender.model, **{name: f"v{values[0]}"}) == 1
