"""Compresses user rows. There are millions, so each stores only its differences from the default.

A user's arrays are concatenated as 32-bit words. The packed form is a bitmask with one bit per
word, set if the word differs from the default row, followed by those words. Empty bytes represent
the default row.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from localecb.core.jit import Ints, copy_vector, kernel
from localecb.core.tables import Arrays


class RowPacker:
    """Packs and unpacks the rows of the arrays in `default_row`, each of which has one row."""

    def __init__(self, default_row: Arrays) -> None:
        # The widest types come first, so that every array is aligned.
        self.array_names = sorted(default_row, key=lambda name: (-default_row[name].itemsize, name))
        self._default_words = self._concatenate_words(default_row)
        word_counts = (default_row[name].nbytes // 4 for name in self.array_names)
        self._word_offsets = np.array([0, *accumulate(word_counts)])
        self._array_layouts = [
            (name, default_row[name].shape[1:], default_row[name].dtype, 4 * int(word_offset))
            for name, word_offset in zip(self.array_names, self._word_offsets, strict=False)
        ]

    def pack(self, rows: Arrays) -> list[bytes]:
        """Return the packed form of each row. `rows` must have every array in `array_names`."""
        words, byte_offsets = _pack_rows(
            self._concatenate_words(rows), self._default_words, self._word_offsets
        )
        buffer = words.tobytes()
        return [buffer[start:end] for start, end in pairwise(byte_offsets.tolist())]

    def unpack(self, packed_rows: Sequence[bytes]) -> Arrays:
        """Return arrays with one row for each of `packed_rows`."""
        row_count = len(packed_rows)
        packed_words = np.frombuffer(b"".join(packed_rows), np.uint32)
        byte_counts = np.fromiter(map(len, packed_rows), np.int64)
        words = _unpack_rows(packed_words, byte_counts, self._default_words, self._word_offsets)
        return {
            name: np.ndarray((row_count, *shape), dtype, words, row_count * byte_offset)
            for name, shape, dtype, byte_offset in self._array_layouts
        }

    def _concatenate_words(self, rows: Arrays) -> Ints:
        return np.concatenate([rows[name].ravel().view(np.uint32) for name in self.array_names])


@kernel
def _pack_rows(words: Ints, default_words: Ints, word_offsets: Ints) -> tuple[Ints, Ints]:
    """Return the packed rows, concatenated, and the byte offsets of their boundaries.

    `words` holds all rows of the first array, then all rows of the second, and so on.
    `word_offsets` are the boundaries of the arrays within one row.
    """
    row_count, mask_count = len(words) // len(default_words), (len(default_words) + 31) // 32
    packed = np.empty(row_count * (mask_count + len(default_words)), np.uint32)
    byte_offsets, row, end = np.zeros(row_count + 1, np.int64), np.empty_like(default_words), 0
    for row_index in range(row_count):
        for array_index in range(len(word_offsets) - 1):
            offset = word_offsets[array_index]
            width = word_offsets[array_index + 1] - word_offsets[array_index]
            copy_vector(words[row_count * offset + row_index * width :][:width], row[offset:])
        start, end = end, end + mask_count
        for mask_index in range(mask_count):
            mask = 0
            for i in range(32 * mask_index, min(32 * mask_index + 32, len(default_words))):
                packed[end] = row[i]
                mask |= int(row[i] != default_words[i]) << (i & 31)
                end += int(row[i] != default_words[i])
            packed[start + mask_index] = mask
        byte_offsets[row_index + 1] = 4 * end
    return packed[:end], byte_offsets


@kernel
def _unpack_rows(packed: Ints, byte_counts: Ints, default_words: Ints, word_offsets: Ints) -> Ints:
    """Invert `_pack_rows`. `byte_counts` holds the length of each packed row."""
    row_count, mask_count = len(byte_counts), (len(default_words) + 31) // 32
    words = np.empty(row_count * len(default_words), np.uint32)
    row, start = np.empty_like(default_words), 0
    for row_index in range(row_count):
        copy_vector(default_words, row)
        read_index = start + mask_count
        for mask_index in range(mask_count if byte_counts[row_index] else 0):
            mask, i = int(np.int64(packed[start + mask_index])), 32 * mask_index
            while mask:
                row[i] = packed[read_index] if mask & 1 else row[i]
                read_index, mask, i = read_index + (mask & 1), mask >> 1, i + 1
        start += byte_counts[row_index] // 4
        for array_index in range(len(word_offsets) - 1):
            offset = word_offsets[array_index]
            width = word_offsets[array_index + 1] - word_offsets[array_index]
            copy_vector(
                row[offset : offset + width], words[row_count * offset + row_index * width :]
            )
    return words
