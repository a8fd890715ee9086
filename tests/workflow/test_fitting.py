import multiprocessing
import os
import pickle
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import (
    Dataset,
    LearningOperator,
    LoaderBase,
    Vocabulary,
    Workflow,
    ops,
)
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.dataset.reader import Reader
from merlin.loader.errors import UsageWarning
from merlin.loader.graph import summaries
from tests.processes import dask_client
from tests.workflow.helpers import assert_same, lists, loaded

pytestmark = pytest.mark.filterwarnings("error::merlin.loader.errors.LoaderWarning")


class Center(LearningOperator):
    def summarize(self, col_selector, batch):
        return {n: (batch[n].values.sum(dtype="f8"), batch.num_rows) for n in col_selector.names}

    def merge(self, first, second):
        return {name: tuple(np.add(first[name], second[name])) for name in first}

    def finish(self, summary):
        return {name: total / rows for name, (total, rows) in summary.items()}

    def transform(self, col_selector, batch):
        return {name: batch[name].values - self.learned[name] for name in col_selector.names}


def ranked(values):
    counts = Counter(value for value in values if value is not None)
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def pairs(vocabulary):
    return list(zip(vocabulary.ids.tolist(), vocabulary.counts.tolist(), strict=True))


@pytest.fixture
def passes(monkeypatch):
    """The columns of each pass over the rows."""
    seen, stream = [], Reader.stream_encoded

    def spy(self, group, rows):
        if group == 0 and rows > 100:
            seen.append(self.schema.column_names)
        return stream(self, group, rows)

    monkeypatch.setattr(Reader, "stream_encoded", spy)
    return seen


@pytest.mark.parametrize("kind", ["int8", "int64", "uint64", "string", "binary"])
@pytest.mark.parametrize("group_rows", [997, 10**6])
def test_ids_are_ordered_by_count_then_value_whatever_the_layout(tmp_path, kind, group_rows):
    rng, rows = np.random.default_rng(0), 300_000 if kind in ("int64", "string") else 5000
    ids = rng.zipf(1.2, rows) % 100_003 * rng.choice([-1, 1], rows)
    ids = pa.array(ids.astype(kind if "int" in kind else int), mask=rng.random(rows) < 0.1)
    ids = ids if "int" in kind else ids.cast("string").cast(kind)
    pq.write_table(pa.table({"id": ids}), tmp_path / "a.parquet", row_group_size=group_rows)
    workflow = Workflow(["id"] >> ops.Categorify()).fit(tmp_path / "a.parquet")
    assert pairs(workflow.vocabulary("id")) == ranked(ids.to_pylist())


@pytest.mark.parametrize("written", [{}, {"dictionary_pagesize_limit": 200}])
@pytest.mark.parametrize("task_rows", [700, 5000])
def test_strings_are_counted_in_their_dictionaries(tmp_path, monkeypatch, written, task_rows):
    class Seeing(ops.Categorify):
        def summarize(self, col_selector, batch):
            assert len(batch["word"].values) == batch.num_rows
            return super().summarize(col_selector, batch)

    monkeypatch.setattr(summaries, "_TASK_ROWS", task_rows)
    words = [None if one % 7 == 0 else str(one) for one in np.random.default_rng(0).zipf(1.3, 3000)]
    bags = [words[row : row + row % 4] for row in range(3000)]
    table, path = pa.table({"word": words, "filled": words, "bag": bags}), tmp_path / "a.parquet"
    pq.write_table(table, path, data_page_size=100, write_batch_size=100, **written)
    whole = Dataset(path, fill_null={"filled": "1"})
    some = [row for row, word in enumerate(words) if word not in (None, "2")]
    for data, rows in (whole, range(3000)), (whole.filter([("word", "!=", "2")]), some):
        workflow = Workflow(table.column_names >> ops.Categorify()).fit(data)
        assert pairs(workflow.vocabulary("word")) == ranked(words[row] for row in rows)
        assert pairs(workflow.vocabulary("filled")) == pairs(workflow.vocabulary("word"))
        assert pairs(workflow.vocabulary("bag")) == ranked(one for at in rows for one in bags[at])
    assert pairs(Workflow(["word"] >> Seeing()).fit(whole).vocabulary("word")) == ranked(words)


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows: rows,
        lambda rows: rows.filter([("row", "not in", list(range(600, 1500)))]),
        lambda rows: rows.split([0.7, 0.3], seed=1)[0].filter([("row", ">", 9)]),
        lambda rows: rows.sample(0.6, seed=1),
        lambda rows: rows.head(2500),
    ],
)
def test_a_fit_has_the_same_batches_whichever_decoder_reads(tmp_path, monkeypatch, choose):
    """Or its last bits would depend on whether the kernels are compiled yet."""
    table, path = pa.table({"row": range(3000), "word": ["a", "b"] * 1500}), tmp_path / "a.parquet"
    pq.write_table(table, path, data_page_size=100, write_batch_size=100)

    def batches(decoder):
        monkeypatch.setenv("MERLIN_LOADER_DECODER", decoder)
        data = choose(Dataset(path))
        parts = contents_of(data).reader(data.schema).stream_encoded(0, 700)
        return [part.expanded()["row"].to_list() for part in parts]

    assert len(ours := batches("auto")) > 2
    assert ours == batches("pyarrow")


def test_limits_apply_by_column():
    data = {"a": [1, 1, 1, 2, 2, 3], "b": list("xxyyzw"), "c": [5, 5, 6, 6, 7, 8]}
    operator = ops.Categorify(freq_threshold={"a": 2}, max_size={"b": 3}, dtype="int32")
    workflow = Workflow(list(data) >> operator).fit(data)
    assert [list(workflow.vocabulary(name)) for name in data] == [[1, 2], list("xyw"), [5, 6, 7, 8]]
    assert workflow.transform(data)["b"].to_list() == [1, 1, 2, 2, 0, 3]
    assert workflow.transform(data)["a"].dtype == workflow.output_schema["a"].dtype == np.int32
    assert workflow.output_schema["a"].int_domain[:2] == (0, 2)


def test_nulls_and_padding_are_not_counted():
    data = Dataset({"seen": [[4, None], None, [4, 9, 9, 9]]}, fill_null=7)
    workflow = Workflow(["seen"] >> ops.Padding(3, 5) >> ops.Categorify()).fit(data)
    assert pairs(workflow.vocabulary("seen")) == [(4, 2), (9, 2)]


def test_only_the_counted_columns_are_read(passes):
    data = Dataset(
        {"item": [7, 3, 3], "history": [[7, 7, 7], [8], []], "y": [0, 1, 0]}, targets="y"
    )
    operator = ops.Categorify(shared="items", count_columns="item")
    workflow = Workflow(["item", "history"] >> operator).fit(data)
    assert passes == [["item"]]
    assert workflow.vocabulary("items") is workflow.vocabulary("history")
    assert lists(loaded(data, workflow))["history"] == [[2, 2, 2], [0], []]


def test_there_is_one_pass_for_each_level(passes):
    data = Dataset({"a": [1, 1, 2], "b": [1.0, 2.0, 6.0], "c": [4, 4, 5], "unused": [0, 0, 0]})
    graph = (["a"] >> ops.Categorify() >> Center()) + (["b"] >> Center())
    result = (
        Workflow(graph + (["c"] >> ops.Categorify())).fit(data).transform({"a": 2, "b": 1, "c": 5})
    )
    assert passes == [["a", "b", "c"], ["a"]]
    assert lists(result) == {"a": [pytest.approx(2 / 3)], "b": [-2], "c": [2]}
    passes.clear()
    Workflow([ops.Categorify(columns="a"), ops.Categorify(columns="c")]).fit(data)
    assert passes == [["a", "c"]]


def test_a_wrong_name_is_found_before_any_pass(passes):
    with pytest.raises(ValueError, match="prise"):
        Workflow((["a"] >> ops.Categorify()) + ["prise"]).fit({"a": [1], "price": [2]})
    assert not passes


def test_fitting_changes_neither_the_graph_nor_an_earlier_loader():
    operator, first = ops.Categorify(), Dataset({"a": [5, 6], "b": [6, 6]})
    graph = (["a"] >> operator) + (["b"] >> operator)
    workflow = Workflow(graph).fit(first)
    loader = LoaderBase(first, 2, transforms=workflow)
    workflow.fit({"a": [6], "b": [1]})
    loader.input_schema = first.schema
    for each in loader, pickle.loads(pickle.dumps(loader)):
        assert lists(each.peek()[0]) == {"a": [1, 2], "b": [1, 1]}
    for unfitted in graph, Workflow(graph):
        with pytest.raises(ValueError, match="not been fitted"):
            LoaderBase(first, 2, transforms=unfitted)
    with pytest.raises(ValueError, match=r"Categorify learns from data.*Workflow\(graph\).fit"):
        graph.transform({"a": [1], "b": [1]})


@pytest.mark.parametrize("name", [int, str])
def test_partial_fit_appends_ids_and_keeps_every_code(tmp_path, name):
    def day(*ids, x=0.0):
        return {"id": list(map(name, ids)), "x": [x] * len(ids)}

    graph = (["id"] >> ops.Categorify(min_count=2, max_size=4)) + (["x"] >> Saved())
    Workflow(graph).partial_fit(day(1, 1, 2, 2, 2, 3, 4, x=1.0)).save(tmp_path)
    workflow = Workflow.load(tmp_path, operators=[Saved])
    before = workflow.vocabulary("id")
    workflow.partial_fit(day(1, 1, 4, 5, 5, 5, 6, x=9.0))
    assert pairs(workflow.vocabulary("id")) == [
        (name(i), n) for i, n in [(2, 3), (1, 4), (5, 3), (4, 2)]
    ]
    workflow.partial_fit(day(*[3] * 9))
    assert lists(workflow.transform(day(2, 4, 3, x=1.0))) == {"id": [1, 4, 0], "x": [0, 0, 0]}
    assert workflow.output_schema["id"].int_domain.max == 4
    assert pairs(before) == [(name(2), 3), (name(1), 2)]


class Saved(Center):
    def config(self):
        return {}


def test_a_failed_partial_fit_leaves_the_fit():
    workflow = Workflow(["id"] >> ops.Categorify(dtype="int8")).fit({"id": [1, 2]})
    with pytest.raises(ValueError, match="int8 cannot hold the code"):
        workflow.partial_fit({"id": range(500)})
    with pytest.raises(ValueError, match=r"lacks the columns \['id'\]"):
        workflow.partial_fit({"other": [1]})
    assert pairs(workflow.vocabulary("id")) == [(1, 1), (2, 1)]


def test_negatives_are_encoded_but_not_counted():
    data, sampler = Dataset({"item": [7, 7, 3]}), ops.NegativeSampler([3, 7], 2, "others")
    workflow = Workflow(["item"] >> sampler >> ops.Categorify(shared="item")).fit(data)
    assert pairs(workflow.vocabulary("item")) == [(7, 2), (3, 1)]
    assert lists(loaded(data, workflow))["others"] == [[2, 2], [2, 2], [1, 1]]
    assert lists(workflow.transform({"item": 3})) == {"item": [2]}
    assert lists(workflow.transform({"item": 7}, training=True)) == {
        "item": [1],
        "others": [[2, 2]],
    }
    with pytest.raises(ValueError, match="only with training=True"):
        workflow.transform({"item": 7}, columns="others")
    with pytest.raises(ValueError, match=r"nothing to learn \['others'\] from"):
        Workflow(["item"] >> sampler >> ops.Categorify()).fit(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Categorify([1], min_count=2), "min_count applies to a vocabulary that is"),
        (lambda: ops.Categorify(min_count=2, freq_threshold=2), "only one"),
        (lambda: ops.Categorify(count_columns="a"), "needs shared="),
        (lambda: ops.Categorify(shared=True), "name of the vocabulary"),
        (
            lambda: Workflow(["a"] >> ops.Categorify(max_size={"b": 1})).fit({"a": [1]}),
            "column 'b'",
        ),
        (lambda: ops.Categorify(max_size=0), "max_size"),
        (lambda: ops.Categorify(dtype="float32"), "Codes are integers"),
        (lambda: ops.Categorify(pd.Series([7, 7, 9]).value_counts()), "counts.index"),
        (lambda: ops.Categorify({"a": pd.Series(list("aab")).value_counts()}), "counts.index"),
        (lambda: Workflow(["f"] >> ops.Categorify()).fit({"f": [1.5]}), "'f' is float64"),
        (lambda: Workflow(["a"] >> ops.Categorify()).fit(Dataset({"a": [1]}).head(0)), "no rows"),
        (
            lambda: Workflow(["a", "b"] >> ops.Categorify(shared="x")).fit({"a": [1], "b": ["1"]}),
            "cannot hold both",
        ),
        (
            lambda: Workflow(sum([name] >> ops.Categorify(shared="x") for name in "ab")),
            "Two nodes have",
        ),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_an_error_names_the_operator_and_leaves_no_thread():
    class Broken(Center):
        def summarize(self, col_selector, batch):
            raise KeyError("oops")

    threads = threading.active_count()
    with pytest.raises(KeyError) as caught:
        Workflow(["a"] >> Broken()).fit({"a": np.zeros(500_000)})
    assert "While fitting Broken, on columns ['a']." in caught.value.__notes__
    assert threading.active_count() <= threads


def test_a_vocabulary_is_accepted_wherever_ids_are():
    data = {"a": ["x", "y", "y"], "b": [["z", "x"], [], ["x"]]}
    ids = Vocabulary.count(data, ["a", "b"], min_count=2)
    assert pairs(ids) == [("x", 3), ("y", 2)]
    graph = ["a"] >> ops.NegativeSampler(ids, 1, "other", columns="a")
    graph = (
        graph
        >> ops.EmbeddingOperator(np.eye(2), "a", id_lookup_table=ids)
        >> ops.Categorify(ids, columns="a")
    )
    assert lists(graph.transform({"a": ["y"]})) == {
        "a": [2],
        "other": [["x"]],
        "embeddings": [[0, 1]],
    }
    assert pickle.loads(pickle.dumps(ids)) == ids


def test_decode_gives_ids_and_none():
    data = Dataset({"seen": [[2**62 + 1, 5], [5]]})
    workflow = Workflow(["seen"] >> ops.Categorify(start=2, unknown=1) >> ops.Padding(3, 9)).fit(
        data
    )
    codes = workflow.transform({"seen": [2**62 + 1, 77]})["seen"]
    assert workflow.decode("seen", codes) == [[2**62 + 1, None, None]]
    assert workflow.decode("seen", np.int32([[2, 0], [-100, 3]])) == [[5, None], [None, 2**62 + 1]]
    assert (workflow.decode("seen", np.int64(2)), workflow.decode("seen", [])) == (5, [])
    with pytest.raises(ValueError, match="No id has the code 4"):
        workflow.decode("seen", [4])
    with pytest.raises(ValueError, match=r"no vocabulary 'sen', only \['seen'\]"):
        workflow.decode("sen", [1])


def test_a_later_day_is_read_with_the_fitted_types(tmp_path):
    days = {"hex": "68fd1e64\n12345678", "digits": "12345678\n87654321", "reals": "12e3\n1.50"}
    for name, rows in days.items():
        (tmp_path / f"{name}.csv").write_text(f"id\n{rows}\n")

    def day(name, **options):
        return Dataset(tmp_path / f"{name}.csv", cache_dir=tmp_path / "cache", **options)

    workflow = Workflow(["id"] >> ops.HashBucket(10**6)).fit(day("hex"))
    assert loaded(day("digits"), workflow)["id"][0] == loaded(day("hex"), workflow)["id"][1]
    with pytest.raises(ValueError, match=r"dtypes=\{'id': str\}"):
        loaded(day("reals"), workflow)
    workflow.fit(day("hex", dtypes={"id": "hex"}))
    with pytest.raises(ValueError, match="'hex'"):
        loaded(day("digits"), workflow)


def test_a_later_day_gets_the_fitted_unit_and_fill_null():
    first = {"at": pa.array([2000], pa.timestamp("ms")), "n": pa.array([None], pa.int16())}
    later = {"at": pa.array([2], pa.timestamp("s")), "n": pa.array([None], pa.int64())}
    train = Dataset(first, fill_null=-1)
    workflow = Workflow(["at", "n"]).fit(train)
    assert_same(loaded(Dataset(later), workflow), loaded(train, workflow))
    with pytest.warns(UsageWarning, match="fill_null is not used"):
        assert lists(loaded(Dataset(later, fill_null={"n": 5}), workflow))["n"] == [-1]
    with pytest.raises(ValueError, match="same number of axes"):
        loaded(Dataset(later | {"n": [[1]]}), workflow)


def test_a_later_data_set_may_gain_or_lose_targets():
    rows = {"a": [4, 5], "y": [3, 0]}
    graph = (["a"] >> ops.Categorify()) + (["y"] >> ops.Clip(0, 1))
    workflow = Workflow(graph).fit(Dataset(rows, targets="y"))
    assert lists(loaded(Dataset(rows), workflow)) == {"a": [1, 2], "y": [1, 0]}
    assert lists(loaded(Dataset({"a": [5]}), workflow)) == {"a": [2]}
    workflow = Workflow(["a"] >> ops.Categorify()).fit(rows)
    assert LoaderBase(Dataset(rows, targets="y"), 2, transforms=workflow).peek()[1].tolist() == [
        3,
        0,
    ]


def test_operators_can_follow_a_workflow_in_a_list():
    data = Dataset({"a": [4, 5, 5], "unused": [0, 0, 0], "y": [1, 0, 1]}, targets="y")
    workflow = Workflow(["a"] >> ops.Categorify()).fit(data)
    after = [lambda batch: {"b": 2 * batch["a"].values}, ops.Clip(0, 3, columns="b")]
    assert lists(loaded(data, [workflow, *after])) == {"b": [3, 2, 2], "y": [1, 0, 1]}
    with pytest.raises(TypeError, match="comes first"):
        loaded(data, [*after, workflow])


def end_a_worker(folder, column):
    """Ends the first worker process that calls it, which its nanny then starts again."""
    if (
        multiprocessing.current_process().name.startswith("Dask")
        and not (folder / "ended").exists()
    ):
        (folder / "ended").touch()
        os._exit(1)
    return column


@pytest.mark.heavy
def test_a_cluster_gives_the_same_bits(tmp_path, passes):
    dask = pytest.importorskip("dask.dataframe")
    rng = np.random.default_rng(0)
    ids = pa.array(rng.zipf(1.3, 400_000))
    table = pa.table({"id": ids, "word": ids.cast("string"), "x": rng.normal(5, 2, len(ids))})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=30_000)
    graph = (["id", "word"] >> ops.Categorify()) + (["x"] >> ops.Normalize())
    with dask_client() as client:
        remote = Workflow(graph).fit(tmp_path / "a.parquet", client=client)
        assert not passes
        frame = dask.from_pandas(pd.DataFrame({"id": [4, 5, 5, 6]}), npartitions=3)
        counted = Workflow(["id"] >> ops.Categorify()).fit(frame, client=client).vocabulary("id")
        dying = Workflow(["x"] >> ops.LambdaOp(partial(end_a_worker, tmp_path)) >> ops.Normalize())
        client.cluster.scale(1)
        while len(client.nthreads()) > 1:
            time.sleep(0.01)
        survived = dying.fit(tmp_path / "a.parquet", client=client).transform(table[:99])
    assert (tmp_path / "ended").exists()
    assert_same(
        survived,
        Workflow(["x"] >> ops.Normalize()).fit(tmp_path / "a.parquet").transform(table[:99]),
    )
    assert pairs(counted) == [(5, 2), (4, 1), (6, 1)]
    local = Workflow(graph).fit(tmp_path / "a.parquet")
    assert all(remote.vocabulary(name) == local.vocabulary(name) for name in ("id", "word"))
    assert_same(remote.transform(table[:99]), local.transform(table[:99]))


@pytest.mark.parametrize(
    ("make", "argument", "value"),
    [
        (ops.Normalize, "out_dtype", "f8"),
        (ops.NormalizeMinMax, "out_dtype", "f8"),
        (ops.Categorify, "start", 5),
        (partial(ops.Bucketize, quantiles=2), "out_dtype", "i1"),
    ],
)
def test_columns_picks_some_of_a_dict_when_learning_too(make, argument, value):
    rows = {"a": [1, 2, 3], "b": [4, 5, 6]}
    picked, plain = (
        Workflow([make(**{argument: given}, columns="a")]).fit(rows).transform(rows)
        for given in ({"a": value, "b": value}, value)
    )
    assert picked["a"].to_list() == plain["a"].to_list() != rows["a"]
    assert picked["a"].dtype == plain["a"].dtype
    assert picked["b"].to_list() == rows["b"]
