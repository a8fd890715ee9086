"""Batches with a budget of tokens keep every promise of a loader."""

import hashlib
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Operator, ops
from merlin.loader.dataset.reader import Reader
from merlin.loader.pipeline import bundles, position, sections
from tests.pipeline.support import batches, flat, ids, on_ranks, stored, write_files


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("merlin.loader.pipeline.config._WINDOW_BATCHES", 1)


def lists_of(lengths):
    """Every item of a row is the row's id."""
    rows, offsets = np.arange(len(lengths)), np.append(0, np.cumsum(lengths, dtype=np.int64))
    return pa.table(
        {"id": rows, "item": pa.LargeListArray.from_arrays(offsets, np.repeat(rows, lengths))}
    )


def zipf(rows, power=1.5, cap=2048):
    return np.minimum(np.random.default_rng(0).zipf(power, rows), cap)


def checked(loader, lengths, steps=None):
    """The ids of each step, which must be within the limits and have their own items."""
    found = []
    for step in islice(loader, steps):
        found.append(own := ids(step))
        items = step[0]["item"].values
        assert items[: lengths[own].sum()].tolist() == np.repeat(own, lengths[own]).tolist()
        assert step[0].num_rows <= loader.batch_size
        assert len(items) <= loader.max_tokens["item"]
    return found


@pytest.mark.parametrize("seed", range(16))
def test_every_row_comes_once_through_kills_and_resizes(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.pipeline.packed_plan._ORDERED_ROWS", 150)
    rng = np.random.default_rng(seed)
    layout = [rng.integers(0, 90, rng.integers(1, 4)).tolist() for _ in range(rng.integers(1, 5))]
    lengths = np.minimum(rng.zipf(1.4, sum(map(sum, layout))) - 1, 80)
    lengths = np.sort(lengths) if seed % 3 == 0 else lengths
    data = Dataset(write_files(tmp_path / "data", layout, lists_of(lengths)))
    shuffle, seen, state = seed % 4 > 0, [], None
    for is_last in False, False, False, True:
        ranks, rows = rng.integers(1, 5), rng.choice([2, 9, 1000])
        options = {
            "shuffle": shuffle,
            "max_tokens": {"item": rng.choice([80, 300])},
            "buffer_size": rng.choice([6000, 10**6]),
            "pad_last": True,
        }
        loaders = on_ranks(data, ranks, rows, **options)
        steps = None if is_last else rng.integers(0, 4)
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        given = [checked(loader, lengths, steps) for loader in loaders]
        assert len(set(map(len, given))) == 1
        seen += flat(flat(given))
        state = stored(loaders[0])
        assert all(stored(loader) == state for loader in loaders)
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(len(lengths)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [1, 3])
def test_len_is_exact_and_a_resume_gives_the_same_batches(ranks, shuffle, tmp_path):
    lengths = zipf(600, cap=100)
    data = Dataset(write_files(tmp_path / "data", [[100] * 6], lists_of(lengths)))
    options = {"shuffle": shuffle, "max_tokens": {"item": 250}, "buffer_size": 30_000}
    options["transforms"] = ["id", "item"] >> ops.NegativeSampler(range(999), 2, "others")

    def contents(loader, steps=None):
        return [(ids(step), step[0]["others"].to_list()) for step in islice(loader, steps)]

    epochs = []
    for loader in on_ranks(data, ranks, 40, num_threads=3, **options):
        epochs.append(whole := [contents(loader) for _ in range(2)])
        assert list(map(len, whole)) == [len(loader)] * 2
        assert loader.stats()["rows"] == sum(len(own) for own, _ in flat(whole))
        loader.set_epoch(1)
        first = contents(loader, 5)
        assert ids(loader.peek()) == whole[1][5][0]
        resumed = on_ranks(data, ranks, 40, num_threads=1, **options)[loader.global_rank]
        resumed.load_state_dict(stored(loader))
        assert first + contents(pickle.loads(pickle.dumps(resumed))) == whole[1]
    one, other = ([own for whole in epochs for own, _ in whole[epoch]] for epoch in range(2))
    assert sorted(flat(one)) == sorted(flat(other)) == list(range(600))
    if shuffle:
        assert not set(map(frozenset, one)) & set(map(frozenset, other))
    else:
        assert flat(one) == list(range(600))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("power", "rows"), [(1.1, 3000), (1.5, 40_000)])
def test_batches_are_full_and_ranks_are_balanced(power, rows, is_sorted):
    lengths = np.sort(zipf(rows, power)) if is_sorted else zipf(rows, power)
    data = Dataset(lists_of(lengths))
    for ranks in 1, 3, 8:
        loaders = on_ranks(
            data, ranks, 512, shuffle=True, max_tokens={"item": 16384}, buffer_size="6MB"
        )
        tokens = np.array([[len(step["item"].values) for step, _ in one] for one in loaders])
        assert tokens.sum() == lengths.sum()
        assert tokens.max() <= 16384
        assert tokens.mean() >= 0.9 * 16384
        assert tokens.max(0).sum() <= 1.05 * tokens.mean(0).sum()


def test_every_batch_draws_on_all_the_rows_in_a_mixed_order():
    lengths = np.arange(4000) % 2 * 3
    for own in batches(LoaderBase(lists_of(lengths), 4000, True, max_tokens={"item": 600})):
        assert np.bincount(lengths[own]).tolist() == [200, 0, 0, 200]
        assert np.bincount(np.array(own[:200]) // 1000).min() > 20


def test_in_order_a_batch_takes_rows_for_as_long_as_they_fit():
    loader = LoaderBase(lists_of([3, 2, 4, 0, 1, 1, 1, 1, 5]), 3, max_tokens={"item": 5})
    assert batches(loader) == [[0, 1], [2, 3, 4], [5, 6, 7], [8]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_few_rows_reach_every_rank_or_are_refused(shuffle):
    options = {"shuffle": shuffle, "max_tokens": {"item": 10}}
    given = list(map(batches, on_ranks(lists_of([1, 0, 2, 1]), 4, 8, **options)))
    assert sorted(given) == [[[0]], [[1]], [[2]], [[3]]]
    with pytest.raises(ValueError, match=r"8 rows or 10 items .* empty batch"):
        on_ranks(lists_of([10, 10, 10]), 2, 8, **options)
    dropping = on_ranks(lists_of([10, 10, 10]), 2, 8, drop_last=True, **options)
    assert len(set(flat(flat(map(batches, dropping))))) == 2
    assert list(LoaderBase(lists_of(np.zeros(0, int)), 8, **options)) == []


def test_batches_are_split_if_more_of_them_do_not_fit(monkeypatch):
    deal = sections.deal_rows
    monkeypatch.setattr(sections, "deal_rows", lambda *a: None if a[2] == 3 else deal(*a))
    lengths = np.full(9, 2)
    loaders = on_ranks(lists_of(lengths), 3, 9, shuffle=True, max_tokens={"item": 10})
    given = flat(checked(loader, lengths) for loader in loaders)
    assert (sorted(map(len, given)), sorted(flat(given))) == ([2, 3, 4], list(range(9)))


@pytest.mark.parametrize(
    ("cut", "each"),
    [
        (ops.ListSlice(-4), 4),
        (ops.ListSlice(1, -8), 3),
        (ops.RandomCrop(6), 6),
        (ops.Padding(2), 2),
    ],
    ids=repr,
)
def test_rows_count_as_the_graph_cuts_them(cut, each):
    graph = ["item"] >> ops.HashBucket(9) >> cut >> ops.Rename(name="code")
    loader = LoaderBase(lists_of([12] * 24), 99, transforms=graph, max_tokens={"code": 12})
    assert [step["code"].values.size for step, _ in loader] == [12] * (2 * each)


def test_pad_last_fixes_every_shape_and_filler_is_no_label():
    lengths = zipf(200, cap=20) + 1
    table = lists_of(lengths)
    table = table.append_column("word", table["item"].cast(pa.large_list(pa.string())))
    graph = ["id"] + (["item", "word"] >> ops.NextItem("next"))
    loader = LoaderBase(table, 16, True, transforms=graph, max_tokens={"item": 64}, pad_last=True)
    for step in loader:
        (features, following), own = step, ids(step)
        real, offsets = (lengths[own] - 1).sum(), features["item"].offsets
        assert np.diff(offsets)[: len(own)].tolist() == (lengths[own] - 1).tolist()
        assert (len(offsets), offsets[-1]) == (17, 64)
        for column in features["item"], features["word"], following:
            assert column.offsets.tolist() == offsets.tolist()
            assert column.valid.tolist() == [True] * real + [False] * (64 - real)
        assert following.values[real:].tolist() == [-100] * (64 - real)
    assert loader.stats()["rows"] == 200


@pytest.mark.parametrize("counted", [[], ["item"] >> ops.Padding(4)], ids=["left out", "padded"])
def test_pad_last_fills_ragged_columns_whatever_becomes_of_the_counted_one(counted):
    graph = (["item"] >> ops.Rename(name="other")) + counted
    options = {"transforms": graph, "max_tokens": {"item": 8}, "pad_last": True}
    loader = LoaderBase(lists_of([4, 1, 2, 3, 4, 2]), 4, **options)
    assert {(step.num_rows, step["other"].values.size) for step, _ in loader} == {(4, 8)}


class CountFiller(Operator):
    def transform(self, col_selector, batch):
        return {"filler": np.full(batch.num_rows, batch.filler_rows)}


@pytest.mark.parametrize("draws", [False, True])
def test_padded_steps_are_the_same_whether_they_are_made_together_or_alone(draws, monkeypatch):
    table = lists_of(zipf(300, cap=20) - 1)
    words = [None if row % 5 == 0 else str(row) for row in range(300)]
    table = table.append_column("word", pa.array(words))
    table = table.append_column("price", pa.array(words).cast("float32"))
    table = table.append_column("deep", [[[[x] * 2 for x in one] for one in table[1].to_pylist()]])
    graph = ["id", "deep"] + (["word"] >> ops.HashBucket(9)) + (["price"] >> ops.LogOp())
    graph += ["price"] >> ops.FillMissing(3) >> ops.Rename(name="filled")
    graph += ["item"] >> ops.RandomCrop(20) if draws else ["item"]
    if draws:
        graph += (["id"] >> ops.NegativeSampler(range(999), 2, "others")) + (
            ["id"] >> CountFiller()
        )
    options = {"transforms": graph, "max_tokens": {"item": 40}, "pad_last": True}

    def epoch():
        loader, steps = LoaderBase(table, 16, True, **options), []
        for step, _ in loader:
            assert not draws or step["filler"][0] == (~step["__mask__"].values).sum()
            steps.append((step.to_dict(), [step[name].to_list() for name in step]))
        assert loader.stats()["rows"] == 300
        return steps

    together, make = [], bundles._BundleMaker.make
    monkeypatch.setattr(bundles, "_APART_SECONDS", 100)
    monkeypatch.setattr(bundles._BundleMaker, "make", lambda *a: together.append(a[1]) or make(*a))
    bundled = epoch()
    assert max(map(len, together)) > 5
    monkeypatch.setattr(bundles._BundleMaker, "steps_at_once", lambda _: 1)
    np.testing.assert_equal(bundled, epoch())


@pytest.mark.parametrize(
    ("other", "batch_size", "most"),
    [
        ([2, 3, 4, 0, 0, 1] * 9, 99, None),  # Never longer than the counted lists.
        ([1] * 53 + [5], 5, None),  # Any four rows fit.
        ([3, 4, 4, 1, 1, 1] * 9, 4, 10),
        ([1] * 53 + [9], 99, 25),
    ],
)
def test_pad_last_refuses_at_once_another_list_that_may_not_fit(other, batch_size, most):
    table = lists_of([2, 4, 4, 0, 1, 1] * 9).append_column("other", lists_of(other)["item"])
    options = {"shuffle": True, "max_tokens": {"item": 8}, "pad_last": True}
    if most:
        with pytest.raises(ValueError, match=f"may have {most} items in 'other'.*Padding"):
            LoaderBase(table, batch_size, **options)
        options["transforms"], batch_size = [ops.ListSlice(2, columns="other")], 5
    loader = LoaderBase(table, batch_size, **options)
    assert {len(step["other"].values) for step, _ in loader} == {8}


def test_pad_last_refuses_the_whole_of_a_sequence_that_is_counted_in_part():
    data = Dataset({"user": [1] * 5 + [2] * 5, "item": range(10)}).sequences("user")
    graph = (["item"] >> ops.Rename(name="whole")) + (["item"] >> ops.Padding(2))
    with pytest.raises(ValueError, match="10 items in 'whole'"):
        LoaderBase(data, 9, transforms=graph, max_tokens={"item": 8}, pad_last=True)


def test_pad_last_refuses_lists_of_unknown_lengths_unless_they_are_cut():
    tags = ops.JoinExternal({"id": [0, 1, 2], "tags": [[1] * 9, [], [2]]}, "id")
    table, options = lists_of([1, 2, 3]), {"max_tokens": {"item": 8}, "pad_last": True}
    with pytest.raises(ValueError, match="any number of items in 'tags'"):
        LoaderBase(table, 3, transforms=[tags], **options)
    loader = LoaderBase(table, 3, transforms=[tags, ops.ListSlice(4)], **options)
    assert {len(step["tags"].values) for step, _ in loader} == {8}


def test_a_group_of_long_lists_is_measured_in_small_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.dataset.lengths._READ_BYTES", 40_000)
    path, asked, stream = tmp_path / "lists.parquet", {}, Reader.stream
    pq.write_table(lists_of([1] * 900 + [500] * 100), path, row_group_size=100)
    monkeypatch.setattr(Reader, "stream", lambda *a: asked.update([a[1:]]) or stream(*a))
    LoaderBase(Dataset(path), 9, max_tokens={"item": 500})
    assert asked[9] * 500 * 8 <= 40_000


def test_lengths_are_read_once_for_files_and_never_for_sequences(tmp_path, monkeypatch):
    path, reads, stream = tmp_path / "lists.parquet", [], Reader.stream
    monkeypatch.setattr(Reader, "stream", lambda *a: reads.append(a) or stream(*a))
    for lengths in [3, 3, 1], [1, 3, 3]:
        pq.write_table(lists_of(lengths), path)
        loaders = [LoaderBase(Dataset(path), 9, max_tokens={"item": 4}) for _ in range(2)]
        assert len(reads) == 1
        assert len(checked(loaders[1], np.array(lengths))) == 2
        reads.clear()
    log = Dataset({"user": [1, 1, 1, 2, 3, 3], "item": range(6), "time": range(6)})
    kept = log.sequences("user", max_length=2).filter([("user", "!=", 3)])
    histories = log.with_history("item", "user", "time", 9)
    for data, name, counts in (kept, "item", [1, 2]), (histories, "item_history", [2, 2]):
        loader = LoaderBase(data, 9, True, max_tokens={name: 2})
        assert sorted(len(step[name].values) for step, _ in loader) == counts
    assert not reads


def test_planning_holds_no_memory_for_every_row(tmp_path):
    rows, path = 1_000_000, tmp_path / "lists.parquet"
    lists = pa.ListArray.from_arrays(np.arange(rows + 1), np.zeros(rows, np.int8))
    pq.write_table(pa.table({"item": lists}), path, row_group_size=10_000)
    options = {"shuffle": True, "max_tokens": {"item": 999}, "buffer_size": "400KB"}
    LoaderBase(Dataset(path), 1000, **options).peek()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        with LoaderBase(Dataset(path), 1000, **options) as loader:
            next(loader)
        assert tracemalloc.get_traced_memory()[1] < 2 * rows
    finally:
        tracemalloc.stop()


def test_a_state_within_an_epoch_needs_the_same_lengths():
    def loader(**options):
        return LoaderBase(lists_of([3] * 9), 2, **options)

    budget, fixed = loader(max_tokens={"item": 6}), loader()
    cut = loader(max_tokens={"item": 6}, transforms=[ops.ListSlice(2)])
    fixed.load_state_dict(stored(budget))
    budget.load_state_dict(stored(fixed))
    next(budget), next(fixed)
    assert (stored(budget)["stages"], stored(fixed)["stages"]) == ([[1, 2, 1, 6]], [[1, 2, 1]])
    assert (stored(budget)["version"], stored(fixed)["version"]) == (3, 2)
    for saved, other, message in [
        (budget, fixed, "with max_tokens\\."),
        (fixed, budget, "without max_tokens"),
        (budget, cut, "other lengths"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(stored(saved))


@pytest.mark.parametrize(("shuffle", "digest"), [(False, "5bf6f2be0037"), (True, "ee1a6bdcf85e")])
def test_a_position_means_the_same_rows_in_every_release(shuffle, digest, tmp_path, monkeypatch):
    monkeypatch.undo()
    lengths = np.sort(np.arange(1, 3001) ** 3 % 9973 // (1 + np.arange(3000) % 50 * 9))
    data = Dataset(write_files(tmp_path / "data", [[500] * 6], lists_of(lengths)))
    first = LoaderBase(data, 99, shuffle, max_tokens={"item": 9999}, global_size=3, global_rank=0)
    state = stored(first) | {"window_rows": 1000, "stages": [[3, 99, 4, 9999]]}
    del state["checksum"]
    later = LoaderBase(data, 50, shuffle, max_tokens={"item": 12_000})
    later.load_state_dict(state | {"checksum": position._checksum(state)})
    assert hashlib.sha256(str(batches(later)).encode()).hexdigest()[:12] == digest


def doubled(batch):
    return {"item": [each * 2 for each in batch["item"].to_list()]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": {"item": 4}}, "5 items in 'item'.* allows a batch 4.*ListSlice"),
        ({"max_tokens": 9}, "one column of lists"),
        ({"max_tokens": {"item": 9, "other": 9}}, "one column of lists"),
        ({"max_tokens": {"item": 0}}, "max_tokens"),
        ({"max_tokens": {"id": 9}}, "'id' is neither"),
        ({"max_tokens": {"items": 9}}, "items"),
        ({"max_tokens": {"item": 9}, "transforms": [doubled]}, "made its lists longer"),
        ({"max_tokens": {"item": 9}, "transforms": [doubled], "pad_last": True}, "longer"),
        ({"max_tokens": {"item": 9}, "pad_last": True, "batch_size": 1}, "at least 2"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_an_error(options, message):
    rows = {"id": [0, 1], "item": [[1] * 5, [2]]}
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        list(LoaderBase(rows, **{"batch_size": 4} | options))


def test_a_sample_that_changes_with_the_epoch_is_refused():
    data = Dataset(lists_of([1] * 9)).sample(0.5, redraw=True)
    with pytest.raises(ValueError, match="redraw"):
        LoaderBase(data, 4, True, max_tokens={"item": 9})
