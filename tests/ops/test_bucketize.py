from bisect import bisect_right

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader.ops import Bucketize
from tests.graph.running import apply, with_nulls


@settings(max_examples=20)
@given(
    st.lists(st.integers(-800, 800).map(lambda quarters: quarters / 4), min_size=1).map(sorted),
    st.sampled_from(["int8", "uint8", "int64", "float32"]),
)
def test_a_bucket_counts_the_boundaries_at_or_below_the_value(boundaries, dtype):
    values = np.arange(-128, 128).astype(dtype)
    expected = [bisect_right(boundaries, value) for value in values.tolist()]
    assert apply(Bucketize(boundaries), values).to_list() == expected


@pytest.mark.parametrize("count", [64, 65, 300])
def test_many_boundaries(count):
    values = np.arange(-1, count + 1)
    assert apply(Bucketize(range(count)), values).to_list() == [*range(count + 1), count]


def test_a_float32_on_a_boundary_is_not_below_it():
    assert apply(Bucketize([0.1, 0.7]), np.array([0.1, 0.7], "float32")).to_list() == [1, 2]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_are_compared_exactly(dtype):
    values = np.array([2**60, 2**60 + 1], dtype)
    assert apply(Bucketize([2**60 + 1]), values).to_list() == [0, 1]


def test_infinite_boundaries_work_on_integers():
    assert apply(Bucketize([-np.inf, 0, np.inf]), [-5, 5]).to_list() == [1, 2]


def test_nan_becomes_a_null_and_not_the_last_bucket():
    result = apply(Bucketize([0]), [np.nan, None, np.inf])
    assert (result.to_list(), with_nulls(result)) == ([2, 2, 1], [None, None, 1])


@pytest.mark.parametrize("boundaries", [[], [2, 1], [np.nan], 3, [[1]], ["a"]])
def test_bad_boundaries_are_refused(boundaries):
    with pytest.raises(ValueError, match="ascending"):
        Bucketize(boundaries)
