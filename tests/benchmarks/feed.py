"""Re-ranking an upstream model's candidates in the simulated feed, and the cold start of items."""

import numpy as np

from benchmarks.classification import format_request_time
from benchmarks.workload import format_score_table
from localecb import Recommender
from localecb.simulation.feed import Feed, format_item_id
from support.data import make_scenario

REQUEST_COUNT, LATE_REQUEST_COUNT, SLATE_LENGTH = 10_000, 2000, 10
EMBEDDING_SOURCES = {"put_item": "by `put_item`", "features": "as candidate features"}
IRRELEVANT_ATTRIBUTES = {
    None: "None",
    "price": "A random price",
    "brand": "A random category of 50 values",
}
_CATEGORY_COUNT, _ITEMS_PER_CATEGORY = 5, 20
_TRAINING_REQUEST_COUNT, _TEST_REQUEST_COUNT = 3000, 1000


def simulate_requests(seed=0, request_count=REQUEST_COUNT):
    """Return the feed, and the first `request_count` of its `REQUEST_COUNT` requests."""
    feed = Feed(seed=seed)
    requests = feed.generate_requests(REQUEST_COUNT, np.random.default_rng([seed, 1]))
    return feed, requests._make(column[:request_count] for column in requests)


def summarize_slates(requests, slates):
    """Return the true click rate of `slates` over all `requests`, and over the last 2,000."""
    click_rates = requests.compute_click_rates(slates)
    return float(click_rates.mean()), float(click_rates[-LATE_REQUEST_COUNT:].mean())


def measure_localecb(
    embedding_source="put_item",
    settings=None,
    seed=0,
    ranker="localecb",
    request_count=REQUEST_COUNT,
    recommender=None,
):
    """Return `summarize_slates` for localecb. `embedding_source` is in `EMBEDDING_SOURCES`."""
    includes_embeddings = {"put_item": False, "features": True}[embedding_source]
    feed, requests = simulate_requests(seed, request_count)
    scenario = make_scenario({"seed": seed, **(settings or {})})
    recommender = recommender or Recommender(scenario, seed=seed)
    rng, slates, listed_items = np.random.default_rng([seed, 2]), [], set()
    for index, day in enumerate(requests.days):
        if not includes_embeddings:
            live_items = set(feed.find_live_items(day))
            for item in sorted(live_items - listed_items):
                recommender.put_item(format_item_id(item), feed.get_item_attributes(item))
            for item in sorted(listed_items - live_items):
                recommender.retire_item(format_item_id(item))
            listed_items = live_items
        body = feed.build_request(
            requests, index, SLATE_LENGTH, includes_embeddings=includes_embeddings
        )
        slate = recommender.rank(ranker=ranker, **body)
        candidate_ids = [candidate["item_id"] for candidate in body["candidates"]]
        slates.append(list(map(candidate_ids.index, slate.item_ids)))
        clicks = rng.random(SLATE_LENGTH) < requests.click_probabilities[index, slates[-1]]
        recommender.learn(slate, dict(zip(slate.item_ids, clicks.tolist(), strict=True)))
    return summarize_slates(requests, np.array(slates))


def measure_references(seed=0, request_count=REQUEST_COUNT):
    """Return `summarize_slates` for the upstream order, a random order and the oracle."""
    _, requests = simulate_requests(seed, request_count)
    slates = {
        "upstream": requests.select_upstream_slates(SLATE_LENGTH),
        "random": np.tile(np.arange(SLATE_LENGTH), (len(requests.days), 1)),
        "oracle": requests.select_oracle_slates(SLATE_LENGTH),
    }
    return {name: summarize_slates(requests, each) for name, each in slates.items()}


def measure_cold_start(irrelevant_attribute=None, settings=None, seed=0, ranker="localecb"):
    """Return how often the pick among new items, one per category, has the rewarded category.

    The context determines that category. The model first learns on other items, and learns
    nothing from the new ones. `irrelevant_attribute` is in `IRRELEVANT_ATTRIBUTES`.
    """
    recommender = Recommender(make_scenario({"seed": seed, **(settings or {})}), seed=seed)
    rng, attribute_rng = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])

    def put_items(prefix):
        item_ids = [f"{prefix}-{category}" for category in range(_CATEGORY_COUNT)]
        for category, item_id in enumerate(item_ids):
            irrelevant_values = {
                "price": int(attribute_rng.integers(100)) + 0.99,
                "brand": f"brand-{attribute_rng.integers(50)}",
            }
            attributes = {"category": f"category-{category}"}
            if irrelevant_attribute:
                attributes[irrelevant_attribute] = irrelevant_values[irrelevant_attribute]
            recommender.put_item(item_id, attributes)
        return item_ids

    def rank_items(item_ids, index):
        category = rng.integers(_CATEGORY_COUNT)
        slate = recommender.rank(
            k=1,
            ranker=ranker,
            context={"interest": f"interest-{category}"},
            candidates=rng.permutation(item_ids).tolist(),
            timestamp=format_request_time(index),
        )
        return slate, float(slate.item_ids == [item_ids[category]])

    known_ids = np.array([put_items(f"known-{i}") for i in range(_ITEMS_PER_CATEGORY)])
    for index in range(_TRAINING_REQUEST_COUNT):
        item_ids = [rng.choice(category_ids) for category_ids in known_ids.T]
        slate, reward = rank_items(item_ids, index)
        recommender.learn(slate, {slate.item_ids[0]: reward})
    test_indices = range(_TRAINING_REQUEST_COUNT, _TRAINING_REQUEST_COUNT + _TEST_REQUEST_COUNT)
    return float(np.mean([rank_items(put_items(f"new-{i}"), i)[1] for i in test_indices]))


def build_tables():
    """Return the tables `feed` and `cold-start`."""
    references = measure_references()
    upstream_rate, late_upstream_rate = references["upstream"]
    click_rates = {
        "Random": references["random"],
        "Sorted by `upstream_score`": references["upstream"],
        **{
            f"localecb, embeddings {title}": measure_localecb(source)
            for source, title in EMBEDDING_SOURCES.items()
        },
        "Oracle": references["oracle"],
    }
    rows = [
        (
            title,
            *(f"{rate:.2%}", f"{rate / upstream_rate - 1:+.0%}"),
            *(f"{late_rate:.2%}", f"{late_rate / late_upstream_rate - 1:+.0%}"),
        )
        for title, (rate, late_rate) in click_rates.items()
    ]
    header = "Slates", "Click rate", "Lift", f"Last {LATE_REQUEST_COUNT:,} requests", "Lift"
    accuracies = [
        (title, measure_cold_start(name)) for name, title in IRRELEVANT_ATTRIBUTES.items()
    ]
    return {
        "feed": format_score_table(header, rows),
        "cold-start": format_score_table(("Irrelevant attribute", "Accuracy"), accuracies),
    }
