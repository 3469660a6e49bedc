"""The catalogue's incremental index, and the cost of pins and of invalid messages."""

import numpy as np
import pytest
from pydantic import ValidationError

from localecb.core.messages import Feedback, RankRequest
from localecb.core.types import ItemStatus
from localecb.model import catalogue as catalogue_module
from localecb.model.catalogue import Catalogue, CatalogueEntry
from localecb.pipeline import ranking
from support.data import make_recommender


class ReadCountingList(list):
    """A list that counts the elements read from it."""

    read_count = 0

    def __getitem__(self, index):
        self.read_count += 1
        return super().__getitem__(index)

    def __iter__(self):
        self.read_count += len(self)
        return super().__iter__()


def build_catalogue(entries):
    catalogue = Catalogue("category")
    for entry in entries:
        catalogue.put(entry)
    return catalogue


def test_incrementally_updated_index_equals_a_rebuilt_index():
    rng, catalogue = np.random.default_rng(0), Catalogue("category")
    for _ in range(300):
        attributes = {"category": int(rng.integers(4)), "tags": rng.integers(5, size=3).tolist()}
        listed_arms, listed_arms_copy = catalogue.listed_arms, catalogue.listed_arms.copy()
        entry = CatalogueEntry(str(rng.integers(30)), int(rng.integers(3)), attributes)
        catalogue.put(entry if rng.random() < 0.8 else entry._replace(attributes={}))
        expected = build_catalogue(catalogue.entries[1:])
        assert np.array_equal(listed_arms, listed_arms_copy)
        assert np.array_equal(catalogue.listed_arms, expected.listed_arms)
        assert catalogue.retired_ids == expected.retired_ids
        assert np.array_equal(
            catalogue.match_attributes(attributes), expected.match_attributes(attributes)
        )
        groups, expected_groups = (
            [(name, text, arms.tolist()) for name, text, arms in each.find_groups(attributes)]
            for each in (catalogue, expected)
        )
        assert groups == expected_groups
        category_pairs = set(zip(catalogue.arm_categories, expected.arm_categories, strict=True))
        assert (
            len(category_pairs)
            == len(set(catalogue.arm_categories))
            == len(set(expected.arm_categories))
        )


def test_put_reads_only_the_changed_item(monkeypatch):
    catalogue = build_catalogue(
        CatalogueEntry(str(i), ItemStatus.LISTED, {"category": i}) for i in range(999)
    )
    assert len(catalogue.listed_arms) == 999
    read_values, to_text_list = [], catalogue_module.to_text_list

    def record_read(value):
        read_values.append(value)
        return to_text_list(value)

    monkeypatch.setattr(catalogue_module, "to_text_list", record_read)
    catalogue.put(CatalogueEntry("5", ItemStatus.RETIRED, {"category": "new"}))
    assert (len(catalogue.listed_arms), catalogue.retired_ids) == (998, {"5"})
    assert set(read_values) == {5, "new"}


def test_get_changes_since_reads_only_changed_entries_in_arm_order():
    catalogue = build_catalogue(CatalogueEntry(str(i), ItemStatus.LISTED, {}) for i in range(999))
    revision = catalogue.revision
    for item_id in ("new", "7", "3", "7"):
        catalogue.put(CatalogueEntry(item_id, ItemStatus.RETIRED, {}))
    catalogue.entries = ReadCountingList(catalogue.entries)
    assert [entry.item_id for entry in catalogue.get_changes_since(revision)] == ["3", "7", "new"]
    assert catalogue.get_changes_since(catalogue.revision) == []
    assert catalogue.entries.read_count == 3


def test_pins_read_only_pinned_and_shown_ids():
    model = make_recommender(items=range(500)).model
    item_ids = model.catalogue.arms.keys = ReadCountingList(model.catalogue.arms.keys)
    pinned_ids = ["unknown", "499", "other unknown", "3"]
    pins = [{"item_id": item_id, "position": i} for i, item_id in enumerate(pinned_ids)]
    request = RankRequest(k=6, pinned=pins)
    rng = np.random.default_rng(0)
    plan, (slate,) = ranking.rank_requests(model, [request], 0.0, rng, "localecb")
    assert [item["item_id"] for item in slate[:4]] == pinned_ids
    assert plan.find_indices(0, [*pinned_ids, "absent"]).tolist() == [500, 499, 501, 3, -1]
    assert item_ids.read_count <= len(pins) + request.k


@pytest.mark.parametrize(
    ("message_type", "fields"),
    [
        (RankRequest, {"candidates": [None] * 5000}),
        (RankRequest, {"exclude": [None] * 5000}),
        (RankRequest, {"pinned": [{}] * 5000}),
        (RankRequest, {"context": dict.fromkeys(map(str, range(5000)), ())}),
        (RankRequest, {"filter": dict.fromkeys(map(str, range(5000)), ())}),
        (RankRequest, dict.fromkeys(map(str, range(5000)))),
        (Feedback, {"decision_id": "d", "rewards": [dict.fromkeys(map(str, range(99)))] * 1000}),
        (Feedback, {"decision_id": "d", "seen": [None] * 1000}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_validation_builds_few_errors_for_many_invalid_values(message_type, fields):
    with pytest.raises(ValidationError) as error_info:
        message_type.model_validate(fields)
    assert error_info.value.error_count() < 100
