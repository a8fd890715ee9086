import shutil

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from merlin.loader import Dataset, LoaderBase
from tests.pipeline.support import (
    ROW_BYTES,
    batches,
    flat,
    grouped,
    ids,
    on_ranks,
    reads,
    stored,
    write_files,
)

layouts = st.lists(st.integers(0, 14), min_size=1, max_size=7)
buffers = st.sampled_from([1, 15 * ROW_BYTES, 40 * ROW_BYTES, "256MB"])
endings = st.sampled_from([{}, {"drop_last": True}, {"pad_last": True}])


def add_noise(batch):
    return {**batch, "noise": batch.rng.random(batch.num_rows)}


def contents(step):
    features, _ = step
    return {name: column.to_list() for name, column in features.items()}, features.rng.random()


def fits(rows, ranks, batch):
    """Whether every rank can have a row in every step."""
    return rows >= ranks * -(-rows // (ranks * batch))


def restored(loader, state):
    loader.load_state_dict(state)
    return loader


@settings(max_examples=25)
@given(layouts, st.integers(1, 3), st.integers(3, 9), st.booleans(), endings, buffers, st.data())
def test_restoring_at_any_step_gives_identical_batches(
    groups, ranks, batch, shuffle, ending, buffer_size, data
):
    if not (ending or fits(sum(groups), ranks, batch)):
        ending = {"pad_last": True}
    assume("drop_last" not in ending or sum(groups) >= ranks * batch)
    dataset, rank = grouped(groups), data.draw(st.integers(0, ranks - 1))

    def make(**options):
        options |= {"global_size": ranks, "global_rank": rank, "transforms": [add_noise], **ending}
        return LoaderBase(dataset, batch, shuffle, **options)

    loader, expected = make(buffer_size=buffer_size), []
    states = [stored(loader)]
    for step in loader.epochs(2):
        expected.append(contents(step))
        states.append(stored(loader))
    other = make(num_threads=3)  # Its own buffer size gives way to the state's.
    for position, state in enumerate(states[: len(loader) + 1]):
        other.load_state_dict(state)
        assert stored(other) == state
        for index, step in enumerate(other.epochs(2 - other.epoch), position):
            assert contents(step) == expected[index]
            assert stored(other) == states[index + 1]
        assert stored(other) == states[-1]


@settings(max_examples=50)
@given(layouts, st.booleans(), endings, st.integers(1, 2), st.data())
def test_a_chain_of_resizes_gives_each_row_once(groups, shuffle, ending, parts, data):
    dataset, rows, state, seen = grouped(groups), sum(groups), None, []
    for last in (False, False, False, True):
        ranks, batch = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 6))
        assume("drop_last" not in ending or rows >= ranks * batch)
        options = {"shuffle": shuffle, "parts_per_chunk": parts, "buffer_size": data.draw(buffers)}
        options |= ending or {"pad_last": not fits(rows, ranks, batch)}
        loaders = on_ranks(dataset, ranks, batch, **options)
        if state:
            loaders = [restored(loader, state) for loader in loaders]
        steps = None if last else data.draw(st.integers(0, 4))
        taken = [batches(loader, steps) for loader in loaders]
        seen += flat(flat(taken))
        state = stored(loaders[0])
        assert len(set(map(len, taken))) == 1
        assert all(stored(loader) == state for loader in loaders)
        if state["epoch"]:
            break
    assert len(seen) == len(set(seen))
    assert rows - len(seen) < (ranks * batch if "drop_last" in ending else 1)


def test_a_job_that_restarts_after_every_step_of_a_resized_epoch_loses_nothing():
    dataset, options = grouped([9, 14, 6, 11]), {"shuffle": True, "buffer_size": 20 * ROW_BYTES}
    first = on_ranks(dataset, 3, 2, **options)[0]
    batches(first, 2)
    state = stored(first)
    expected = batches(restored(LoaderBase(dataset, 5, **options), state))
    for batch in expected:
        loader = restored(LoaderBase(dataset, 5, **options), state)
        assert ids(next(loader)) == batch
        state = stored(loader)
    assert (state["epoch"], state["stages"]) == (1, [])


def test_two_ranks_of_batch_two_continue_as_four_of_batch_one():
    before = on_ranks(grouped([10, 14]), 2, 2, shuffle=True)
    seen = flat(flat(batches(loader, 3) for loader in before))
    after = on_ranks(grouped([10, 14]), 4, 1, shuffle=True)
    rest = [batches(restored(loader, stored(before[0]))) for loader in after]
    assert list(map(len, rest)) == [3] * 4
    assert sorted(seen + flat(flat(rest))) == list(range(24))
    fresh = on_ranks(grouped([10, 14]), 4, 1, shuffle=True)[0]
    fresh.set_epoch(1)
    assert batches(after[0]) == batches(fresh)


def test_a_rank_left_without_rows_by_a_resize_gets_a_typed_empty_batch():
    dataset = Dataset({"id": range(9), "tags": [["a"]] * 9})
    loader = LoaderBase(dataset, 8)
    next(loader)
    [(features, _)] = restored(on_ranks(dataset, 2, 8)[1], stored(loader))
    assert (features["id"].shape, features["id"].dtype) == ((0,), "int64")
    assert features["tags"].offsets.tolist() == [0]


def test_too_few_rows_for_a_step_after_a_resize_end_the_epoch():
    loader = LoaderBase(grouped([10]), 4, drop_last=True)
    batches(loader, 1)
    other = restored(LoaderBase(grouped([10]), 7, drop_last=True), stored(loader))
    assert (batches(other), other.epoch) == ([], 1)
    assert ids(restored(other, stored(loader)).peek()) == list(range(7))


def test_random_operators_do_not_repeat_their_draws_after_a_resize():
    loader = LoaderBase(grouped([12]), 2, transforms=[add_noise])
    before = next(loader)[0]["noise"].to_list()
    other = restored(LoaderBase(grouped([12]), 5, transforms=[add_noise]), stored(loader))
    assert not set(before) & set(next(other)[0]["noise"].to_list())


def test_set_epoch_keeps_a_restored_position_only_within_its_epoch():
    loader, other = (LoaderBase(grouped([9, 8]), 4, shuffle=True) for _ in range(2))
    epochs = [batches(loader) for _ in range(3)]
    loader.set_epoch(1)
    batches(loader, 2)
    restored(other, stored(loader)).set_epoch(1)
    assert batches(other) == epochs[1][2:]
    restored(other, stored(loader)).set_epoch(2)
    assert batches(other) == epochs[2]


def test_the_state_keeps_the_seed_that_seed_fn_gave():
    loader = LoaderBase(grouped([9, 8]), 4, True, lambda: 2**64 - 1)
    next(loader)
    other = restored(LoaderBase(grouped([9, 8]), 4, True, lambda: 5), stored(loader))
    assert batches(other) == [ids(next(loader)) for _ in range(4)]


@pytest.mark.parametrize("batch", [1000, 700])
@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_reads_only_the_current_window_and_a_little_ahead(shuffle, batch):
    options = {"shuffle": shuffle, "buffer_size": 4000 * ROW_BYTES, "num_threads": 1}
    loader = LoaderBase(grouped([250] * 240), 1000, **options)
    seen = set(flat(batches(loader, 30)))
    dataset = grouped([250] * 240)
    other = restored(LoaderBase(dataset, batch, **options), stored(loader))
    assert reads(dataset) == []
    batches(other, 1)
    assert 1 <= len(reads(dataset)) <= 48
    assert not any(seen.issuperset(range(250 * g, 250 * g + 250)) for g in reads(dataset))


def test_the_data_may_have_moved(tmp_path):
    loader = LoaderBase(write_files(tmp_path / "old", [[9, 4], [7]]), 3, shuffle=True)
    next(loader)
    state, rest = stored(loader), [ids(next(loader)) for _ in range(6)]
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    assert batches(restored(LoaderBase(tmp_path / "new", 3, shuffle=True), state)) == rest
