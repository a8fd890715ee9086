"""Steps that run before the mix give what they would give after it, with fewer values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, col, ops
from merlin.loader.pipeline import pushdown
from merlin.loader.program.codes import Find
from tests.dataset.reading import write
from tests.sources.parquet.files import contents

ROWS = 3000
WORDS = [f"word {number}" for number in range(40)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)

    def words(count):
        return pa.array(rng.choice([*WORDS, "new", "é"], count), mask=rng.random(count) < 0.1)

    offsets = np.cumsum([0, *rng.integers(0, 6, ROWS)], dtype=np.int32)
    columns = {
        "user": rng.integers(0, 30, ROWS),
        "time": np.arange(ROWS),
        "item": rng.integers(0, 50, ROWS, np.int32),
        "word": words(ROWS),
        "rare": [f"{row:08}" for row in range(ROWS)],  # Its chunks give up their dictionaries.
        "tags": pa.ListArray.from_arrays(offsets, words(offsets[-1])),
    }
    options = {"dictionary_pagesize_limit": 1000, "data_page_size": 500, "write_batch_size": 50}
    return write(
        tmp_path_factory.mktemp("data") / "a.parquet", columns, row_group_size=1100, **options
    )


def with_history(dataset, column, length=8):
    return dataset.with_history(column, by="user", order_by="time", length=length)


def pushed(loader):
    return set(loader._runtime.config.pushdown._inputs.values())


def epoch(loader):
    return [{name: plain(one) for name, one in batch.items()} for batch, _ in loader]


def plain(column):
    """Whether a column without nulls has a `valid` depends on its neighbours in the window."""
    *same, valid, offsets = contents(column)
    return same, offsets, valid if valid and 0 in valid[1] else None


CASES = {
    "codes": (lambda rows: rows, ["word", "tags"] >> ops.Categorify(WORDS), {"word", "tags"}),
    "hashes": (
        lambda rows: rows,
        ["word", "rare"] >> ops.HashBucket(1000) >> ops.Stack("both"),
        {"word", "rare"},
    ),
    "filled": (
        lambda rows: rows,
        ["word"] >> ops.FillMissing("word 1") >> ops.Categorify(WORDS),
        {"word"},
    ),
    "padded": (lambda rows: rows, ["tags"] >> ops.Categorify(WORDS) >> ops.Padding(3), {"tags"}),
    "also as text": (
        lambda rows: rows,
        (["rare"] >> ops.HashBucket(9) >> ops.Rename(postfix="_hash")) + ["rare"],
        set(),
    ),
    "an expression": (
        lambda rows: rows,
        ["word"] >> ops.Compute(known=col("word").is_in(WORDS[:9]), absent=col("word").is_null()),
        {"word"},
    ),
    "history": (
        lambda rows: with_history(rows, "item"),
        ["item", "item_history"] >> ops.Categorify(range(45)) >> ops.Padding(8),
        {"item_history"},
    ),
    "history of strings": (
        lambda rows: with_history(rows, "word"),
        ["word", "word_history"] >> ops.Categorify(WORDS) >> ops.Padding(8),
        {"word", "word_history"},
    ),
    "short history": (  # Its codes would take more room than its lists.
        lambda rows: with_history(rows, "item", 1),
        ["item_history"] >> ops.Categorify(range(45)),
        set(),
    ),
}
LOADERS = {
    "in order": ({}, {"buffer_size": 4000}),
    "whole groups": ({}, {"shuffle": True, "pad_last": True}),
    "cut groups": ({}, {"shuffle": True, "buffer_size": 30_000}),
    "cached": ({"cache": "memory"}, {"shuffle": True, "buffer_size": 30_000}),
    "filtered": ({"filters": [("item", ">", 9)]}, {"shuffle": True, "buffer_size": 30_000}),
    "a rank": ({}, {"shuffle": True, "global_size": 7, "global_rank": 3, "pad_last": True}),
}


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("case", CASES)
def test_batches_are_the_same_wherever_the_steps_run(path, monkeypatch, case, how):
    (derive, graph, expected), (reading, loading) = CASES[case], LOADERS[how]
    dataset = derive(Dataset(path, **reading))
    early = LoaderBase(dataset, 128, transforms=graph, seed=1, **loading)
    found = epoch(early)
    assert pushed(early) == expected - ({"item_history"} if how == "cached" else set())
    monkeypatch.setattr(pushdown, "_can_move", lambda step: False)
    late = LoaderBase(dataset, 128, transforms=graph, seed=1, **loading)
    assert found == epoch(late)
    assert not pushed(late)


def test_an_id_is_looked_up_once_for_a_dictionary_and_an_event_once_for_its_lists(
    path, monkeypatch
):
    sizes, apply = [], Find.apply

    def counting(self, xp, x):
        sizes.append(x.size)
        return apply(self, xp, x)

    monkeypatch.setattr(Find, "apply", counting)
    epoch(LoaderBase(Dataset(path), 128, transforms=["tags"] >> ops.Categorify(WORDS)))
    assert 0 < sum(sizes) <= 3 * 43
    sizes.clear()
    graph = ["word_history"] >> ops.Categorify(WORDS)
    epoch(LoaderBase(with_history(Dataset(path), "word"), 128, transforms=graph))
    assert 0 < sum(sizes) <= ROWS


def test_a_history_that_comes_as_plain_lists_is_not_widened_in_the_window(path, tmp_path):
    rows = with_history(Dataset(path, columns=["user", "time", "item"]), "item")
    rows.to_parquet(tmp_path / "stored")

    def is_pushed(dataset):
        graph = ["item_history"] >> ops.HashBucket(2**40)
        with LoaderBase(dataset, 128, shuffle=True, transforms=graph) as loader:
            next(iter(loader))
            return bool(pushed(loader))

    assert is_pushed(with_history(rows, "time", 1))
    assert is_pushed(rows.with_aggregates({"total": col("item").sum()}, "user", "time"))
    assert not is_pushed(rows.with_history("user", by="item", order_by="time", length=8))
    assert not is_pushed(Dataset([rows, Dataset(tmp_path / "stored")]))


def test_a_value_that_no_row_gives_out_is_no_error(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [0, 1, 2], "text": ["1", "no number", "3"]})
    dataset = Dataset(path, filters=[("id", "!=", 1)])
    ((batch, _),) = LoaderBase(dataset, 3, transforms=["text"] >> ops.Cast("int64"))
    assert batch["text"].to_list() == [1, 3]


def test_a_request_gets_the_codes_that_training_got(path):
    dataset = Dataset(path, columns=["word", "tags"])
    workflow = Workflow(["word", "tags"] >> ops.Categorify(min_count=70)).fit(dataset)
    loader = LoaderBase(dataset, ROWS, transforms=workflow)
    ((batch, _),), served = loader, workflow.transform(pq.read_table(path))
    assert all(batch[name].to_list() == served[name].to_list() for name in ("word", "tags"))
    assert "Categorify" in str(loader.stats())


def test_a_batch_is_padded_alike_from_windows_with_and_without_nulls(tmp_path):
    lists = [[row, None if row < 50 else 1, 2][: row % 4] for row in range(ROWS)]
    path = write(tmp_path / "a.parquet", {"row": range(ROWS), "ids": lists}, row_group_size=50)
    loader = LoaderBase(path, 70, False, transforms=[ops.Padding(3, -1)], buffer_size="16KB")
    padded = [batch["ids"] for batch, _ in loader]
    expected = [[one is not None for one in row] + [False] * (3 - len(row)) for row in lists]
    assert [row for column in padded for row in column.valid.tolist()] == expected
    assert [row[0] for column in padded for row in column.to_list()] == [
        row[0] if row else -1 for row in lists
    ]
