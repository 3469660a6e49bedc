"""The simulated feed."""

import json
from datetime import datetime

import numpy as np
import pytest
from scipy.special import logit

from localecb import InputError
from localecb.simulation.city import START_TIMESTAMP
from localecb.simulation.feed import Feed


def generate_requests(seed=0):
    feed = Feed(seed=seed)
    return feed, feed.generate_requests(500, np.random.default_rng(1))


def test_seed_determines_the_requests():
    first, second, other = (generate_requests(seed)[1] for seed in (0, 0, 1))
    assert all(map(np.array_equal, first, second, strict=True))
    assert not np.allclose(first.click_probabilities, other.click_probabilities)


def test_candidates_are_distinct_and_at_most_two_days_old():
    feed, requests = generate_requests()
    ages_days = requests.days[:, None] - feed.arrival_days[requests.items]
    assert 0 <= ages_days.min() < 0.01
    assert 1.99 < ages_days.max() < 2
    for day, items in zip(requests.days, requests.items.tolist(), strict=True):
        assert len(set(items).intersection(feed.find_live_items(day))) == 200


def test_log_odds_are_linear_in_quality_affinity_distance_and_age():
    feed, requests = generate_requests()
    terms = [
        np.ones(requests.items.shape),
        feed.qualities[requests.items],
        np.einsum("rd,rcd->rc", feed.preferences[requests.users], feed.embeddings[requests.items]),
        np.log1p(requests.distances_km),
        requests.days[:, None] - feed.arrival_days[requests.items],
    ]
    design = np.stack(terms, 2).reshape(-1, len(terms))
    weights = np.linalg.lstsq(design, logit(requests.click_probabilities).ravel())[0]
    assert weights == pytest.approx([-3, 1, 1, -0.5, -0.35])


def test_upstream_order_is_between_random_and_the_oracle():
    _, requests = generate_requests()
    upstream_rates = requests.compute_click_rates(requests.select_upstream_slates(10))
    oracle_rates = requests.compute_click_rates(requests.select_oracle_slates(10))
    assert oracle_rates == pytest.approx(np.sort(requests.click_probabilities)[:, -10:].mean(1))
    assert 2 * requests.click_probabilities.mean() < upstream_rates.mean()
    assert upstream_rates.mean() < oracle_rates.mean() / 1.3


@pytest.mark.parametrize("includes_embeddings", [False, True])
def test_request_is_json_with_each_candidates_features(includes_embeddings):
    feed, requests = generate_requests()
    body = feed.build_request(requests, 7, 10, includes_embeddings=includes_embeddings)
    assert json.loads(json.dumps(body)) == body
    seconds = datetime.fromisoformat(body["timestamp"]).timestamp() - START_TIMESTAMP
    assert seconds / 86400 == pytest.approx(requests.days[7])
    item = requests.items[7, 3]
    features = {
        "upstream_score": requests.upstream_scores[7, 3],
        "distance": requests.distances_km[7, 3],
    }
    if includes_embeddings:
        features["embedding"] = feed.embeddings[item].tolist()
    assert body["candidates"][3] == {"item_id": f"item-{item}", "features": features}


@pytest.mark.parametrize("settings", [{"items_per_day": 100}, {"user_count": 0}])
def test_invalid_sizes_are_rejected(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Feed(**settings)
