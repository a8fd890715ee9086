import random
import threading

import numpy as np
import pytest

from merlin.loader import LoaderBase
from tests.pipeline.support import ROW_BYTES, batches, flat, grouped, ids, on_ranks


@pytest.mark.parametrize("groups", [20, 32])
@pytest.mark.parametrize("buffer_size", [1, 30 * ROW_BYTES, "256MB"])
def test_each_rank_sees_both_labels_of_sorted_data_and_other_rows_next_epoch(groups, buffer_size):
    for loader in on_ranks(grouped([7] * groups), 2, 16, shuffle=True, buffer_size=buffer_size):
        first, second = (np.array(flat(batches(loader))) for _ in range(2))
        assert 0.4 <= np.mean(first < 7 * groups // 2) <= 0.6
        assert set(first) != set(second)


def test_every_batch_of_sorted_data_has_nearly_the_true_label_rate():
    loader = LoaderBase(grouped([128] * 64), 256, shuffle=True, buffer_size=16 * 128 * ROW_BYTES)
    rates = np.mean(np.array(batches(loader)) < 0.3 * 128 * 64, axis=1)
    assert np.abs(rates - 0.3).max() < 0.07


def test_global_generators_and_other_loaders_are_independent_of_the_order():
    dataset = grouped([9, 14, 6])
    plain = batches(LoaderBase(dataset, 4, shuffle=True))
    disturbed = []
    for step in LoaderBase(dataset, 4, shuffle=True):
        np.random.random()  # noqa: NPY002
        batches(LoaderBase(dataset, 5, shuffle=True, seed=1))
        disturbed.append(ids(step))
    assert disturbed == plain

    before = repr(np.random.get_state()), random.getstate()  # noqa: NPY002
    batches(LoaderBase(dataset, 4, shuffle=True))
    assert (repr(np.random.get_state()), random.getstate()) == before  # noqa: NPY002


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_order_is_the_same_when_the_first_read_ends_last(shuffle):
    groups, turns, others_began = [9, 14, 6, 11], iter(range(4)), threading.Event()

    def hold_the_first(_):
        turn = next(turns)
        if turn == 3:
            others_began.set()
        assert turn or others_began.wait(60)

    slow = LoaderBase(grouped(groups, hold_the_first), 4, shuffle, num_threads=4)
    assert batches(slow) == batches(LoaderBase(grouped(groups), 4, shuffle, num_threads=1))


def test_seeds_and_epochs_never_stand_in_for_each_other():
    loaders = [LoaderBase(grouped([30]), 30, shuffle=True, seed=seed) for seed in (0, 1, -1)]
    assert len({tuple(flat(batches(loader))) for loader in loaders for _ in range(3)}) == 9


def test_seed_fn_is_called_once_an_epoch():
    calls = []
    loader = LoaderBase(grouped([9, 8]), 4, True, lambda: calls.append(loader.epoch) or 7)
    seeded = LoaderBase(grouped([9, 8]), 4, True, seed=7)
    for epoch in range(2):
        loader.set_epoch(epoch)
        loader.peek()
        loader.state_dict()
        assert batches(loader) == batches(seeded)
    assert calls == [0, 1]


def test_parts_per_chunk_mixes_groups_whatever_the_buffer():
    loader = LoaderBase(grouped([8] * 6), 6, shuffle=True, parts_per_chunk=3, buffer_size=1)
    assert min(len({row // 8 for row in batch}) for batch in batches(loader)) >= 3
