import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader.ops import HashBucket
from tests.graph.running import apply

GOLDEN, WORD = 0x9E3779B97F4A7C15, 2**64


def scramble(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB % WORD
    return value ^ value >> 31


def text_hash(text):
    data = text.encode()
    state = (len(data) + 1) * GOLDEN % WORD
    for start in range(0, len(data) + 1, 8):
        state = scramble(state ^ int.from_bytes(data[start : start + 8], "little"))
    return state


def test_buckets_never_change():
    """Trained models depend on these."""
    assert apply(HashBucket(2**63), [0]).to_list() == [0xE220A8397B1DCDAF % 2**63]  # SplitMix64.
    assert apply(HashBucket(1000), [0, 1, -1, 2**40]).to_list() == [535, 465, 936, 641]
    assert apply(HashBucket(1000), ["", "a", "12345678", "naïve café"]).to_list() == [
        535,
        378,
        820,
        108,
    ]


@settings(max_examples=20)
@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.integers(1, 2**63))
def test_integers_follow_the_definition(values, count):
    expected = [scramble((value + GOLDEN) % WORD) % count for value in values]
    assert apply(HashBucket(count), values).to_list() == expected


@settings(max_examples=20)
@given(st.lists(st.text(max_size=20), min_size=1))
def test_strings_follow_the_definition(texts):
    expected = [text_hash(text) % 1009 for text in texts]
    assert apply(HashBucket(1009), texts).to_list() == expected
    assert apply(HashBucket(1009), [text.encode() for text in texts]).to_list() == expected


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint8", "uint32", "uint64"])
def test_the_width_of_an_integer_does_not_matter(dtype):
    values = [0, 127] if dtype.startswith("u") else [-128, -1, 127]
    hashed = apply(HashBucket(10**9), np.array(values, dtype))
    assert hashed.to_list() == apply(HashBucket(10**9), values).to_list()


def test_regular_ids_spread_evenly():
    counts = np.bincount(apply(HashBucket(16), np.arange(16_000) * 1024).values, minlength=16)
    assert 850 < counts.min() <= counts.max() < 1150


@pytest.mark.parametrize("count", [0, 2.5, 2**63 + 1])
def test_a_bad_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="num_buckets"):
        HashBucket(count)
