"""Strings are counted as `Counter` counts them, and sorted as Python sorts bytes."""

import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader.kernels import count_strings
from merlin.loader.kernels.count_strings import StringCountTable, sort_strings
from tests.kernels.standing_in import standing_in


def words(rng, count, longest=20):
    """Of so few letters that many repeat, begin alike, or differ only by zeros at the end."""
    letters = np.array([0, 0, 97, 255], np.uint8)
    return [rng.choice(letters, size).tobytes() for size in rng.integers(0, longest, count)]


def counted(parts):
    table, expected = StringCountTable(pa.large_binary()), Counter()
    for strings, counts in parts:
        table.add(pa.array([b"skipped", *strings], pa.large_binary())[1:], counts)
        for string, count in zip(
            strings, [1] * len(strings) if counts is None else counts, strict=True
        ):
            expected[string] += count
    strings, counts = table.items()
    assert sorted(zip(strings.to_pylist(), counts, strict=True)) == sorted(expected.items())


@pytest.mark.parametrize("calls_before_the_kernel", [0, 3, 99])
def test_strings_are_counted_while_the_table_grows(calls_before_the_kernel):
    rng, calls = np.random.default_rng(0), itertools.count()
    parts = [([], None), ([b"", b""], None), (words(rng, 500), rng.integers(1, 2**40, 500))]
    parts += [([], None), (words(rng, 15_000), None), ([b"x" * 10**6] * 2, np.array([2, 3]))]
    with standing_in(lambda: next(calls) < calls_before_the_kernel):
        counted(parts)


def test_strings_with_one_hash_stay_apart(monkeypatch):
    def last_slot(text, offsets):
        return np.full(len(offsets) - 1, 2**64 - 1, np.uint64)

    monkeypatch.setattr(count_strings, "hash_strings", last_slot)
    counted([(words(np.random.default_rng(0), 5000), None)])


@pytest.mark.parametrize(("prefix", "longest"), [(b"", 9), (b"", 20), (b"item-\0", 14)])
def test_strings_are_sorted_by_their_bytes(prefix, longest):
    strings = list({prefix + word: 0 for word in words(np.random.default_rng(0), 9000, longest)})
    order = sort_strings(pa.array([b"skipped", *strings], pa.large_binary())[1:])
    assert len(strings) > 1024
    assert [strings[place] for place in order] == sorted(strings)
