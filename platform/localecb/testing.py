"""The contract tests for rankers. They need pytest.

A plug-in's test suite subclasses `RankerContract`:

    class TestMyRanker(RankerContract):
        ranker_name = "my-ranker"
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from localecb.core.jit import Floats, Ints
from localecb.core.messages import RankRequest
from localecb.core.tables import DEFAULT_ROW, Arrays
from localecb.core.types import Outcomes, Requests
from localecb.ensemble.ranker_adapter import UPDATE_SCOPES
from localecb.logs.loading import read_log
from localecb.model.model import Model
from localecb.model.state import ModelState
from localecb.pipeline import ranking
from localecb.pipeline.learning import make_outcomes
from localecb.rankers import OutcomeBatch
from localecb.recommender import Recommender
from localecb.scenario import Scenario
from localecb.scenario.scenario import ENSEMBLE
from localecb.simulation.city import City

type ClickRate = Callable[[RankRequest, str], float]

_ITEM_IDS = list("abcdefgh")
_BLOCK_LENGTH = 20
_SHARD_COUNT = 3


def simulate_clicks(
    recommender: Recommender,
    get_click_rate: ClickRate,
    request_count: int,
    first_day: float = 0.0,
    k: int = 1,
) -> Floats:
    """Rank and learn for five users in two cities, at 400 requests per simulated day.

    Returns the highest true click rate in each slate, of shape (request_count,).
    """
    # With the recommender's own seed, one random number would decide both a slate and its click.
    rng, best_rates = np.random.default_rng([0, 1]), []
    for block in range(request_count // _BLOCK_LENGTH):
        timestamp = _format_day(first_day + block / 20)
        slates = recommender.rank_batch(
            {
                "user_id": int(rng.integers(5)),
                "k": k,
                "context": {"city": str(rng.choice(["x", "y"]))},
                "timestamp": timestamp,
            }
            for _ in range(_BLOCK_LENGTH)
        )
        rates = [{item: get_click_rate(s.request, item) for item in s.item_ids} for s in slates]
        recommender.learn_batch(
            slates, [{item: float(rng.random() < p) for item, p in r.items()} for r in rates]
        )
        best_rates += [max(slate_rates.values()) for slate_rates in rates]
    return np.array(best_rates)


def make_click_rate(best_item_id: str) -> ClickRate:
    """Return a click rate of 0.7 for `best_item_id` and 0.1 for every other item."""
    return lambda request, item_id: 0.7 if item_id == best_item_id else 0.1


class RankerContract:
    """The tests that every ranker must pass, when it ranks alone and in the ensemble."""

    ranker_name: ClassVar[str]
    settings: ClassVar[Mapping[str, Any]] = {}
    """Dotted settings for every test, such as a `train_every` that suits a few hundred requests."""

    @pytest.fixture(params=["alone", "ensemble"])
    def scenario(self, request: pytest.FixtureRequest) -> Scenario:
        weights = {f"ensemble.weights.{self.ranker_name}": 0.25}
        scenario = Scenario().with_settings({**weights, **self.settings})
        return scenario.with_policy(self.ranker_name if request.param == "alone" else ENSEMBLE)

    @pytest.fixture
    def untrained(self, scenario: Scenario) -> Recommender:
        recommender = Recommender(scenario, seed=0)
        for item_id in _ITEM_IDS:
            recommender.put_item(item_id)
        return recommender

    @pytest.fixture
    def trained(self, untrained: Recommender) -> Recommender:
        simulate_clicks(untrained, make_click_rate("c"), 200, k=3)
        return untrained

    def test_tuning_space_names_existing_settings(self, scenario: Scenario) -> None:
        unknown_keys = scenario.get_tuning_space(True).keys() - scenario.to_flat_dict().keys()
        assert not unknown_keys, f"the tuning space names unknown settings: {unknown_keys}"

    def test_learns_the_best_arm(self, untrained: Recommender) -> None:
        click_rate = simulate_clicks(untrained, make_click_rate("c"), 4000)[-300:].mean()
        assert click_rate > 0.6, f"the click rate is {click_rate:.2f}, and the best arm's is 0.7"

    def test_ranks_unknown_users_items_and_contexts(self, trained: Recommender) -> None:
        candidates = ["new", "a", "b", "newer"]
        for context in (None, {}, {"city": None}, {"city": "never seen", "other": 2.5}):
            for user_id in ("unknown", None):
                items = trained.rank(user_id, 3, context=context, candidates=candidates).items
                assert len(items) == 3
                assert all(np.isfinite(i["score"]) and 0 < i["propensity"] <= 1 for i in items)
        assert trained.rank(1, candidates=["a"], exclude=["a"]).items == []

    def test_explanation_names_the_ranker_and_sums_to_the_score(self, trained: Recommender) -> None:
        is_alone = trained.model.scenario.ranker_names == [self.ranker_name]
        for item in trained.rank(1, 8, explain=True).items:
            explanation, score = item["explanation"], pytest.approx(item["score"], abs=1e-4)
            assert self.ranker_name in explanation
            assert sum(explanation.values()) == score
            assert not is_alone or explanation[self.ranker_name] == pytest.approx(item["score"])

    def test_prediction_does_not_depend_on_the_batch(self, trained: Recommender) -> None:
        requests = _make_requests()
        together = self._predict(trained.model, trained.model, requests)
        apart = [self._predict(trained.model, trained.model, [request]) for request in requests]
        np.testing.assert_allclose(np.hstack(apart), together, rtol=1e-4, atol=1e-6)
        assert (together[1] >= 0).all(), "a standard deviation is negative"

    def test_replica_predicts_from_public_arrays_alone(self, trained: Recommender) -> None:
        model = trained.model
        selection = model.state.layout.get_prediction_selection(self.ranker_name)
        replica = Model(model.scenario, ModelState(model.scenario, selection))
        replica.state.set_shared_rows(model.state.get_shared_rows(model.row_counts))
        np.testing.assert_array_equal(
            self._predict(model, replica, _make_requests()),
            self._predict(model, model, _make_requests()),
        )

    def test_sharded_update_equals_a_single_process(self, trained: Recommender) -> None:
        model, layout = trained.model, trained.model.state.layout
        adapter = layout.adapters[self.ranker_name]
        arrays, requests, outcomes = _make_block(model)
        keys = {
            "user": requests.user[outcomes.request],
            "segment": requests.segment[outcomes.request],
            "arm": outcomes.arm,
            "model": np.full(len(outcomes.arm), _SHARD_COUNT),
        }
        owners = np.column_stack([keys[scope] % _SHARD_COUNT for scope in UPDATE_SCOPES])
        is_known = np.column_stack([keys[scope] != DEFAULT_ROW for scope in UPDATE_SCOPES])

        expected = {name: array.copy() for name, array in arrays.items()}
        policy = layout.build_policy(expected)
        inputs = layout.compute_update_inputs(policy, expected, requests, outcomes)
        layout.apply_updates(policy, expected, requests, outcomes, inputs, is_known)

        inputs = adapter.compute_update_inputs(arrays, OutcomeBatch(requests, outcomes))
        for shard in range(_SHARD_COUNT):
            shard_arrays = {name: arrays[name].copy() for name in adapter.array_names.values()}
            owned_rows = {}
            for name, array in shard_arrays.items():
                if layout.specs[name].scope in ("model", "published"):
                    owned_rows[name] = np.full(len(array), shard == 0)
                else:
                    owned_rows[name] = np.arange(len(array)) % _SHARD_COUNT == shard
                    array[~owned_rows[name]] = array[DEFAULT_ROW]
            adapter.update(shard_arrays, requests, outcomes, inputs, is_known & (owners == shard))
            for name, is_owned in owned_rows.items():
                # A kernel may defer work on its private arrays until an arm's last outcome.
                if not (adapter.is_compiled and layout.specs[name].is_private):
                    np.testing.assert_allclose(
                        shard_arrays[name][is_owned],
                        expected[name][is_owned],
                        rtol=1e-3,
                        atol=1e-5,
                        err_msg=f"{name} depends on rows that its shard does not own",
                    )

    def test_learning_leaves_the_default_rows_unchanged(self, untrained: Recommender) -> None:
        state = untrained.model.state
        default_rows = state.tables.take("arm", 0) | state.tables.take("segment", 0)
        simulate_clicks(untrained, make_click_rate("c"), 100, k=3)
        assert_same_arrays(
            state.tables.take("arm", 0) | state.tables.take("segment", 0), default_rows
        )

    def test_erased_user_is_predicted_like_an_unknown_one(self, trained: Recommender) -> None:
        trained.erase_user(1)
        erased, unknown = (
            self._predict(trained.model, trained.model, [_make_request(user_id)])
            for user_id in ("1", "unknown")
        )
        np.testing.assert_array_equal(erased, unknown)

    def test_resuming_after_saving_equals_an_uninterrupted_run(
        self, trained: Recommender, tmp_path: Path
    ) -> None:
        trained.save(tmp_path / "model")
        resumed = Recommender.load(tmp_path / "model", seed=1)
        for recommender in (Recommender(trained.model, seed=1), resumed):
            simulate_clicks(recommender, make_click_rate("c"), 200, first_day=1, k=3)
        assert_same_arrays(get_state_arrays(resumed.model), get_state_arrays(trained.model))

    @pytest.mark.parametrize("has_rewards", [True, False])
    def test_training_is_reproducible(self, scenario: Scenario, has_rewards: bool) -> None:
        city, rng = City(users=20, items=30), np.random.default_rng(0)
        table = city.log(city.visits(300, 0, 14, rng), 2, rng)
        if not has_rewards:
            table = table.select(["user_id", "item_id", "timestamp"])
        first, second = (Recommender.train(read_log(table, scenario)) for _ in range(2))
        assert_same_arrays(get_state_arrays(first.model), get_state_arrays(second.model))
        assert len(first.rank(table["user_id"][0].as_py(), 5).items) == 5

    def _predict(self, model: Model, replica: Model, requests: list[RankRequest]) -> Floats:
        """Plan `requests` on `model`, and return the predictions of `replica`."""
        user_rows = model.state.get_user_rows([request.user_id for request in requests])
        rng = np.random.default_rng(0)
        plan = ranking.plan_ranking(model, requests, user_rows, 0.0, rng, self.ranker_name)
        return ranking.predict_rewards(replica, self.ranker_name, plan.scoring_request)


def get_state_arrays(model: Model) -> Arrays:
    """Return every learned array of `model`: shared rows, trainers, and users sorted by id."""
    arrays = model.state.get_shared_rows(model.row_counts)
    for ranker_name, trainer_state in model.get_trainer_states().items():
        arrays |= {f"{ranker_name} trainer: {name}": a for name, a in trainer_state.items()}
    user_ids = sorted(i for batch_ids, _ in model.state.iterate_users() for i in batch_ids)
    return arrays | model.state.get_user_rows([None, *user_ids])


def assert_same_arrays(actual: Arrays, expected: Arrays) -> None:
    """Assert that `actual` and `expected` have the same names and exactly the same values."""
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        assert np.array_equal(array, expected[name]), f"{name} differs"


def _format_day(day: float) -> str:
    return (datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)).isoformat()


def _make_request(user_id: str | None, city: str = "x") -> RankRequest:
    return RankRequest.model_validate(
        {"user_id": user_id, "context": {"city": city}, "timestamp": _format_day(0.4)}
    )


def _make_requests() -> list[RankRequest]:
    return [_make_request(str(user), "xy"[user % 2]) for user in range(6)]


def _make_block(model: Model) -> tuple[Mapping[str, Any], Requests, Outcomes]:
    """Return arrays and random outcomes in which users, segments and arms all repeat."""
    rank_requests, rng = [_make_request(None), *_make_requests()], np.random.default_rng(0)
    user_rows = model.state.get_user_rows([request.user_id for request in rank_requests])
    requests = ranking.encode_requests(model, rank_requests, user_rows, 0.0)[0]
    indices: Ints = requests.user.repeat(4)
    arms = rng.integers(1, len(model.catalogue), len(indices), np.int32)
    rewards = rng.choice(model.scenario.reward.range, len(indices))
    outcomes = make_outcomes(model, indices, arms, rewards, np.zeros_like(indices))
    return model.state.get_arrays(user_rows), requests, outcomes
