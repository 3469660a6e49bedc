"""Packing user rows is lossless, and does not affect what a model learns."""

import numpy as np
import pytest

from localecb import Recommender
from localecb.core.packing import RowPacker
from localecb.model import state
from support.data import assert_same_state, make_check_in_log, make_impression_log

DEFAULT_ROW = {
    "int64_vector": np.array([[-1, 2**40]], np.int64),
    "float32_matrix": np.arange(70, dtype=np.float32).reshape(1, 7, 10),
    "int32_scalar": np.zeros(1, np.int32),
}
ROW_COUNT = 50
MASK_WORDS_PER_ROW = 3


@pytest.mark.parametrize("changed_share", [0.0, 0.1, 1.0])
def test_unpack_restores_packed_rows_bit_for_bit(changed_share):
    rng, packer = np.random.default_rng(0), RowPacker(DEFAULT_ROW)
    rows = {name: default.repeat(ROW_COUNT, 0) for name, default in DEFAULT_ROW.items()}
    changed_word_count = 0
    for values in rows.values():
        words = values.reshape(-1).view(np.uint32)
        is_changed = rng.random(len(words)) < changed_share
        words[is_changed] ^= rng.integers(1, 2**32, is_changed.sum(), np.uint32)
        changed_word_count += is_changed.sum()
    packed_rows = packer.pack(rows)
    assert sum(map(len, packed_rows)) == 4 * (changed_word_count + ROW_COUNT * MASK_WORDS_PER_ROW)
    unpacked = packer.unpack([b"", *packed_rows])
    for name, values in rows.items():
        assert unpacked[name].tobytes() == DEFAULT_ROW[name].tobytes() + values.tobytes()


@pytest.mark.parametrize(
    "log", [make_check_in_log(user_count=3000, row_count=9000), make_impression_log(users=3000)]
)
def test_trained_model_does_not_depend_on_user_batch_size(log, monkeypatch):
    expected = Recommender.train(log).model
    monkeypatch.setattr(state, "USER_BATCH_SIZE", 100)
    assert_same_state(expected, Recommender.train(log).model)
