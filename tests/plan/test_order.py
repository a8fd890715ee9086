from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from merlin.loader.plan import derive_key, group_order, row_order

keys = st.integers(0, 2**64 - 1)


@given(st.integers(0, 300), keys)
def test_orders_are_permutations(count, key):
    assert sorted(group_order(count, key)) == list(range(count))
    assert sorted(row_order(count, key, 3)) == list(range(count))


@given(keys)
def test_each_run_of_sixteen_groups_has_one_from_every_sixteenth_of_the_data(key):
    runs = np.array(group_order(256, key)).reshape(16, 16)
    assert (np.sort(runs // 16) == np.arange(16)).all()


@pytest.mark.parametrize("count", [20, 100, 1000])
def test_short_runs_balance_the_two_halves_of_the_data(count):
    for key in range(10):
        late = np.array(group_order(count, derive_key(key))) >= count // 2
        assert (np.convolve(late, np.ones(8), "valid") == 4).all()


def test_any_group_can_come_first():
    firsts = Counter(group_order(6, derive_key(seed))[0] for seed in range(400))
    assert min(firsts[group] for group in range(6)) >= 30


def test_all_orders_of_a_groups_rows_are_equally_likely():
    orders = Counter(tuple(row_order(3, derive_key(seed), 0)) for seed in range(1800))
    assert len(orders) == 6
    assert 240 < min(orders.values()) <= max(orders.values()) < 360


def test_keys_come_from_tuples_rather_than_sums_or_digits():
    pairs = [(0, 1), (1, 0), (1, 11), (11, 1), (-1, 2)]
    assert len({derive_key(*pair) for pair in pairs}) == len(pairs)
