import datetime as dt
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import (
    ColumnSelector,
    Dataset,
    LoaderBase,
    Operator,
    Workflow,
    col,
    count,
    ops,
    when,
)
from tests.equality import assert_equal
from tests.workflow.helpers import assert_same, lists, loaded

SHOP = {"user": [1, 2], "item": [7, 9], "history": [[7, 9], []], "y": [3.0, 0.0]}


@pytest.fixture(scope="module")
def shop():
    codes = ["user", "item", "history"] >> ops.Categorify()
    return Workflow(codes + (["y"] >> ops.Clip(0, 1))).fit(Dataset(SHOP, targets="y"))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([9, 7], [[2, 1]] * 3),
        ([], [[]] * 3),
        (None, [[]] * 3),
        (np.array([9, 7, 7]), [[2, 1, 1]] * 3),
        ([[9], None, []], [[2], [], []]),
        (np.array([[9], [7], [7]]), [[2], [1], [1]]),
    ],
)
def test_one_user_goes_with_many_candidates(shop, history, expected):
    batch = shop.transform({"user": np.int32(2), "item": [9, 8, 7], "history": history})
    assert lists(batch) == {"user": [2] * 3, "item": [2, 0, 1], "history": expected}


def test_targets_are_transformed_if_they_are_there(shop):
    assert lists(shop.transform(SHOP))["y"] == [1, 0]


def test_one_tower_needs_only_its_inputs(shop):
    assert lists(shop.transform({"item": [9, 7]}, columns="item")) == {"item": [2, 1]}
    with pytest.raises(ValueError, match=r"lacks the columns \['user', 'history'\]"):
        shop.transform({"item": [9]})
    with pytest.raises(ValueError, match=r"lacks the columns \['y'\]"):
        shop.transform({"item": [9]}, columns=["item", "y"])
    with pytest.raises(KeyError, match="itme"):
        shop.transform(SHOP, columns="itme")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": [1, 2, 3]}, "'user' has 2, 'item' has 3"),
        ({"item": [1.5, 2]}, "'item'.*1.5"),
        ({"item": ["a", "b"]}, "'item'.*not int64"),
        ({"item": [1, "b"]}, "'item'"),
        ({"item": 2**70}, "'item'"),
        ({"item": [[1], [2]]}, "'item'.*shape"),
        ({"item": {"a": 1}}, "'item'.*struct"),
        ({"item": dt.datetime(2024, 1, 1)}, "'item'.*got times"),
        ({"history": 7}, "'history'.*shape"),
        ({"history": {7, 9}}, "'history'.*no order"),
    ],
)
def test_a_bad_request_is_refused_by_column(shop, change, message):
    with pytest.raises(ValueError, match=message):
        shop.transform(SHOP | change)


def test_no_rows_give_no_rows(shop):
    for request in [], pa.table(SHOP)[:0], {"user": 1, "item": [], "history": [7]}:
        assert shop.transform(request)["history"].shape == (0, None)


def test_threads_share_a_workflow(shop):
    def serve(number):
        return shop.transform(
            {"item": [7, 9][number % 2], "user": 1}, ["item", "user"][: 1 + number % 2]
        )

    with ThreadPoolExecutor(4) as pool:
        codes = [batch["item"][0] for batch in pool.map(serve, range(400))]
    assert codes == [1, 2] * 200


def test_the_result_is_the_callers_own():
    values = np.array([1, 2])
    Workflow(["a"]).fit({"a": values}).transform({"a": values})["a"].values[:] = 0
    assert values.tolist() == [1, 2]


def test_a_users_operator_runs_once_and_without_the_target():
    calls = []

    def double(batch):
        calls.append(list(batch))
        return {"twice": 2 * batch["user"].values}

    graph = (ColumnSelector("user") >> double) + (
        ColumnSelector("y") >> (lambda batch: {"y": batch["y"].values > 0})
    )
    workflow = Workflow(graph + ColumnSelector("item")).fit(Dataset(SHOP, targets="y"))
    calls.clear()
    assert lists(workflow.transform({"user": 4, "item": 1})) == {"twice": [8], "item": [1]}
    assert lists(workflow.transform({"item": 1}, columns="item")) == {"item": [1]}
    assert calls == [["user"]]
    assert lists(workflow.transform(SHOP))["y"] == [True, False]


def test_a_feature_that_is_made_from_the_target_needs_it():
    workflow = Workflow(["y", "user"] >> ops.Stack("both")).fit(Dataset(SHOP, targets="y"))
    with pytest.raises(ValueError, match=r"lacks the columns \['y'\]"):
        workflow.transform({"user": 1})


def test_a_users_operator_can_be_for_training_only():
    class Noise(Operator):
        training_only = True

        def transform(self, col_selector, batch):
            return {"user": batch["user"].values + 100}

    workflow = Workflow(["user"] >> Noise()).fit(SHOP)
    assert [workflow.transform({"user": 1}, training=t)["user"][0] for t in (False, True)] == [
        1,
        101,
    ]


def test_routed_ids_come_with_a_request():
    from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig

    tables = ShardedEmbedding([FeatureConfig("item", TableConfig("items", 3, 4))])
    workflow = Workflow(["item"] >> ops.Categorify() >> ops.Preprocess(tables)).fit(SHOP)
    assert tables.lookup(workflow.transform({"item": [9, 7]})["routed"])["item"].shape == (2, 4)


def test_structs_and_maps_are_taken_as_they_are_stored():
    kind = pa.map_(pa.string(), pa.int64())
    table = pa.table(
        {
            "user": [{"age": 31, "seen": [{"id": 4}, {"id": 5}]}, None],
            "counts": pa.array([[("a", 1), ("b", 2)], []], kind),
        }
    )
    data = Dataset(table)
    workflow = Workflow(data.schema.column_names).fit(data)
    for request in table, table.to_pylist(), table.to_pydict(), table.to_pandas():
        assert_same(workflow.transform(request), loaded(data, workflow))
    record = {"user": table["user"][0].as_py(), "counts": {"a": 1, "b": 2}}
    flat = {"user.age": 31, "user.seen.id": [4, 5], "counts": [("a", 1), ("b", 2)]}
    for request in record, flat:
        assert_same(workflow.transform(request), loaded(data.head(1), workflow))


def test_a_sparse_vector_from_spark_is_filled_in():
    members = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    kind = pa.struct(members | {"values": pa.list_(pa.float64())})
    table = pa.table({"v": pa.array([{"type": 0, "size": 3, "indices": [2], "values": [9]}], kind)})
    workflow = Workflow(["v.values"]).fit(table)
    for request in table, table.to_pylist()[0], table.to_pandas().iloc[0]:
        assert workflow.transform(request)["v.values"].to_list() == [[0, 0, 9]]


def test_cells_are_read_as_in_the_file(tmp_path):
    header = ["city", "genres", "n", "ids", "hex", "price"]
    rows = [
        ["Oslo", "Action|Crime", "3", "1 2", "ff", "2,5"],
        ["", "", "NA", "", "", "-"],
        ["NA", "Drama", "-999", "7", "10", "1.000,5"],
    ]
    (tmp_path / "a.csv").write_text("".join(";".join(row) + "\n" for row in [header, *rows]))
    options = {"list_sep": {"genres": "|", "ids": " "}, "null_values": ["-", "-999"]}
    data = Dataset(tmp_path / "a.csv", dtypes={"hex": "hex"}, cache_dir=tmp_path, **options)
    graph = (["city", "genres"] >> ops.Categorify(start=2, unknown=1)) + header[2:]
    Workflow(graph).fit(data).save(tmp_path / "saved")
    workflow = Workflow.load(tmp_path / "saved")
    expected = loaded(data, workflow)
    frame = pd.DataFrame(rows, columns=header)
    for request in frame, frame.to_dict("records"), frame.to_dict("list"):
        assert_same(workflow.transform(request), expected)
    for row, record in enumerate(frame.to_dict("records")):
        one = {name: column[row : row + 1] for name, column in expected.items()}
        assert_same(workflow.transform(record), one)
    typed = {"city": "NA", "genres": ["Drama"], "n": -999, "ids": [7], "hex": 16, "price": 1000.5}
    assert_same(workflow.transform(typed), one)


def test_an_empty_string_of_json_lines_is_a_string(tmp_path):
    records = [{"city": "", "day": "2024-01-02"}, {"city": None, "day": None}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    data = Dataset(tmp_path / "a.jsonl", cache_dir=tmp_path)
    workflow = Workflow((["city"] >> ops.Categorify()) + ["day"]).fit(data)
    assert_same(workflow.transform(records), loaded(data, workflow))


def test_raw_values_get_the_declared_types():
    table = pa.table({"zip": [7], "n": ["8"], "x": pa.array([0.1], pa.float32())})
    data = Dataset(table, dtypes={"zip": str, "n": "int32", "x": "float64"})
    workflow = Workflow(table.column_names).fit(data)
    for request in {"zip": 7, "n": "8", "x": 0.1}, {"zip": "7", "n": 8, "x": np.float32(0.1)}:
        assert_same(workflow.transform(request), loaded(data, workflow))


def test_times_arrive_in_the_unit_of_training():
    data = Dataset({"at": pa.array([1500], pa.timestamp("ms"))})
    moment = dt.datetime(1970, 1, 1, 0, 0, 1, 500_250)
    workflow, node = Workflow(["at"]).fit(data), ["at"] >> ops.Clip(0)
    for given in [moment], np.array([moment], "M8[ns]"), pd.Series([moment]), [1500]:
        assert workflow.transform({"at": given})["at"].to_list() == [1500]
        schema = LoaderBase(data, 1).input_schema
        assert node.transform({"at": given}, schema)["at"].to_list() == [1500]


def test_a_transformed_data_set_is_lazy_and_can_be_written(tmp_path):
    calls = []

    def spy(batch):
        calls.append(batch.num_rows)
        return {"n": batch["n"]}

    rows = {
        "seen": [["a", "b"], None],
        "n": [None, 3],
        "at": [dt.date(2024, 1, 2)] * 2,
        "y": [0, 1],
    }
    data = Dataset(rows, targets="y")
    graph = (
        (["seen"] >> ops.Categorify() >> ops.Padding(3, -1)) + (ColumnSelector("n") >> spy) + ["at"]
    )
    workflow = Workflow(graph).fit(data)
    calls.clear()
    features = workflow.transform(data)
    assert (calls, features.num_rows) == ([], 2)
    features.to_parquet(tmp_path / "out")
    written = Dataset(tmp_path / "out")
    assert written.schema == features.schema
    for column in workflow.output_schema:  # Stored padding is a null that holds its value.
        fill = -1 if column.name == "seen" else None
        assert features.schema[column.name] == column.with_facts(fill=fill)
    assert lists(loaded(written, None)) == lists(loaded(data, workflow))
    assert pd.read_parquet(tmp_path / "out")["n"].isna().tolist() == [True, False]
    assert workflow.transform(data, columns="at").compute()["at"][0] == dt.date(2024, 1, 2)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_filter_compares_computed_times_as_times(is_written, tmp_path):
    days = [dt.datetime(2025, 3, day) for day in (1, 2, 3)]
    seen, sold = pa.array(days, pa.timestamp("s")), pa.array(days[::-1], pa.timestamp("ms"))
    graph = ["seen", "sold"] >> ops.FillMissing(0)
    rows = Workflow(graph).fit_transform(Dataset({"seen": seen, "sold": sold}))
    rows = rows.to_parquet(tmp_path / "out") if is_written else rows
    assert rows.filter(col("seen") < col("sold")).num_rows == 1
    assert rows.filter(col("seen") >= days[1]).num_rows == 2
    assert rows.filter([("sold", "=", seen[0].value * 1000)]).num_rows == 1


@pytest.mark.parametrize("is_written", [False, True])
def test_computed_times_give_what_stored_ones_do(is_written, tmp_path):
    days = [dt.datetime(2025, 3, day) for day in (1, 2, 3)]
    seen, sold = pa.array(days, pa.timestamp("s")), pa.array(days[::-1], pa.timestamp("ms"))
    stored = Dataset({"user": [1, 1, 1], "seen": seen, "sold": sold})
    graph = (["seen", "sold"] >> ops.FillMissing(0)) + ["user"]
    rows = Workflow(graph).fit_transform(stored)
    rows = rows.to_parquet(tmp_path / "out") if is_written else rows
    is_early, day = col("seen") < col("sold"), dt.timedelta(days=1)
    other = Dataset({"user": [1], "seen": sold[:1], "sold": sold[:1]})
    for derive in [
        lambda log: log.with_history("sold", "user", "seen", 5, where=is_early),
        lambda log: stored.with_history("sold", "user", "seen", 5, where=is_early, events=log),
        lambda log: log.with_aggregates({"n": count()}, "user", "seen", where=is_early),
        lambda log: log.with_aggregates({"n": is_early.sum()}, "user", "seen", window=2 * day),
        lambda log: log.with_labels({"n": count()}, "user", "seen", within=day, where=is_early),
        lambda log: log.sequences("user", "seen", gap=day / 2),
        lambda log: log.sample(1, weight="weight").filter(is_early),
        lambda log: Dataset([log, other]),
    ]:
        found, expected = (LoaderBase(derive(log), 9).peek()[0] for log in (rows, stored))
        assert_same(found, expected)


def test_files_of_computed_times_in_two_units_are_not_mixed(tmp_path):
    for unit in "s", "ms":
        day = Dataset({"at": pa.array([dt.datetime(1970, 1, 2)], pa.timestamp(unit))})
        Workflow(["at"] >> ops.Clip(0)).fit_transform(day).to_parquet(tmp_path / unit)
    with pytest.raises(ValueError, match=r"'at' stand for timestamp\[s\] in .*Open each alone"):
        Dataset([tmp_path / "s", tmp_path / "ms"])
    joined = Dataset([Dataset(tmp_path / "s"), Dataset(tmp_path / "ms")])
    assert LoaderBase(joined, 2).peek()[0]["at"].to_list() == [86_400_000] * 2


def test_a_transformed_data_set_draws_alike_at_every_read():
    data = Dataset({"item": np.arange(100) % 9})
    workflow = Workflow(["item"] >> ops.NegativeSampler(range(9), 2, "others"))
    assert workflow.fit_transform(data).schema.column_names == ["item"]
    examples = workflow.transform(data, training=True)
    parts = [lists(loaded(part, None)) for part in examples.split([0.5, 0.5])]
    whole = lists(loaded(examples, None))
    assert sorted(parts[0]["others"] + parts[1]["others"]) == sorted(whole["others"])


# Serving equals the loader, for every operator and every type.

ROWS = 24
NUMBERS = ["i8", "u16", "i64", "f32", "f64", "decimal", "numbers", "vector"]
IDS = ["i8", "u16", "i64", "u64", "word", "bytes", "category", "words", "ids", "nested"]
TIMES = ["s", "ms", "zoned", "date"]


def random_table(rng):
    def holed(values, kind):
        return pa.array([None if rng.random() < 0.2 else value for value in values], kind)

    def ragged(draw):
        return [
            [None if rng.random() < 0.1 else draw() for _ in range(rng.integers(4))] for _ in ints
        ]

    ints, reals = rng.integers(0, 9, ROWS).tolist(), rng.uniform(0, 9, ROWS).tolist()
    words = [["", "a", "é", "NA", "007"][i % 5] for i in ints]
    times = rng.integers(0, 2**31, ROWS).tolist()
    return pa.table(
        {
            "i8": holed(ints, pa.int8()),
            "u16": holed(ints, pa.uint16()),
            "i64": holed(ints, pa.int64()),
            "u64": holed([2**64 - 1 - i for i in ints], pa.uint64()),
            "f32": holed(reals, pa.float32()),
            "f64": holed([*reals[1:], np.nan], pa.float64()),
            "decimal": holed([Decimal(i) / 10 for i in ints], pa.decimal128(9, 2)),
            "flag": holed([i > 4 for i in ints], pa.bool_()),
            "word": holed(words, pa.string()),
            "bytes": holed([bytes([255, i]) for i in ints], pa.binary()),
            "category": holed(words, pa.string()).dictionary_encode(),
            "s": holed(times, pa.timestamp("s")),
            "ms": holed(times, pa.timestamp("ms")),
            "zoned": holed(times, pa.timestamp("us", "Asia/Tokyo")),
            "date": holed(ints, pa.date32()),
            "span": holed(times, pa.duration("ms")),
            "ids": holed(ragged(lambda: int(rng.integers(9))), pa.list_(pa.int32())),
            "words": holed(ragged(lambda: str(rng.integers(9))), pa.list_(pa.string())),
            "numbers": holed(ragged(rng.random), pa.list_(pa.float32())),
            "nested": holed(ragged(lambda: [3] * rng.integers(3)), pa.list_(pa.list_(pa.int64()))),
            "vector": pa.array(rng.random((ROWS, 2)).tolist(), pa.list_(pa.float32(), 2)),
            "key": ints,
            "row": list(range(ROWS)),
            "y": rng.integers(0, 2, ROWS),
        }
    )


SIDE = {"id": [1, 2, 5], "title": ["a", None, "c"], "tags": [[1], [], [2, 3]]}
TAGGERS = [name for name in ops.__all__ if name.startswith("TagAs")]
GRAPHS = {
    "Bucketize": lambda: NUMBERS >> ops.Bucketize([0.5, 4]),
    "Cast": lambda: [*NUMBERS, "flag", *TIMES] >> ops.Cast("float64"),
    "Categorify": lambda: IDS >> ops.Categorify(min_count=2, start=2, unknown=1),
    "Clip": lambda: [*NUMBERS, *TIMES, "span"] >> ops.Clip(1, None),
    "Compute": lambda: (
        [*NUMBERS, "flag", "word", "s", "ms"]
        >> ops.Compute(
            ratio=col("f32") / (col("i8") + col("u16")),
            chosen=when(col("flag") | (col("word") == "é")).then(col("i64")).otherwise(-1),
            scaled=col("numbers") * col("f64"),
            hours=(col("s") - col("ms")) / dt.timedelta(hours=1),
        )
    ),
    "EmbeddingOperator": lambda: ["ids"] >> ops.EmbeddingOperator(np.eye(9), combiner="mean"),
    "FillMissing": lambda: (NUMBERS >> ops.FillMissing(3)) + (["words"] >> ops.FillMissing("?")),
    "HashBucket": lambda: [*IDS, *TIMES] >> ops.HashBucket(1000),
    "LogOp": lambda: NUMBERS >> ops.LogOp(),
    "Normalize": lambda: NUMBERS >> ops.Normalize(2, 3),
    "Padding": lambda: ["ids", "words", "numbers", "nested"] >> ops.Padding(2, mask=True),
    "Rename": lambda: [*IDS, "flag", "span"] >> ops.Rename({"word": "text"}),
    "AddTags": lambda: IDS >> ops.AddTags("mine") >> ops.AddMetadata(properties={"a": [1]}),
    "Bucketize learned": lambda: NUMBERS >> ops.Bucketize(quantiles=3),
    "CountEncoding": lambda: IDS >> ops.CountEncoding(),
    "FillMedian": lambda: NUMBERS >> ops.FillMedian(),
    "HashedCross": lambda: ["i8", "u64", "word", "bytes", "date"] >> ops.HashedCross(99, "cross"),
    "JoinExternal": lambda: ["ids"] >> ops.JoinExternal(SIDE, on="ids", on_ext="id"),
    "ListSlice": lambda: ["ids", "words", "numbers", "nested"] >> ops.ListSlice(-2),
    "Normalize learned": lambda: [*NUMBERS, *TIMES] >> ops.Normalize(),
    "NormalizeMinMax": lambda: NUMBERS >> ops.NormalizeMinMax(out_dtype=np.float64),
    "TagAs": lambda: sum([n] >> getattr(ops, tag)() for n, tag in zip(IDS, TAGGERS, strict=False)),
    "TargetEncoding": lambda: ["i8", "u64", "word"] >> ops.TargetEncoding("y", fold_by="row"),
    "TimeParts": lambda: TIMES >> ops.TimeParts(["hour", "weekday"]),
    "Stack": lambda: ["i8", "f32", "flag"] >> ops.Stack("all"),
}


EXAMPLES = {
    "MaskItems": lambda: ops.MaskItems(0.5, 99, "hidden"),
    "NegativeSampler": lambda: ops.NegativeSampler(k=2, name="others", log_q=True),
    "NextItem": lambda: ops.NextItem("next"),
    "RandomCrop": lambda: ops.RandomCrop(2),
}


def test_every_operator_is_covered():
    unsavable = {"LambdaOp", "Preprocess"}
    assert set(ops.__all__) <= {*GRAPHS, *EXAMPLES, *TAGGERS, "AddMetadata", *unsavable}


@pytest.mark.parametrize("name", EXAMPLES)
def test_training_examples_are_made_only_on_request(tmp_path, name):
    data = Dataset({"seen": [[4, 5, 6], [7], [5, 4]]})
    graph = ["seen"] >> EXAMPLES[name]() >> ops.Padding(3)
    Workflow(graph).fit(data).save(tmp_path)
    workflow = Workflow.load(tmp_path)
    kept = [5, 6, 0] if name == "RandomCrop" else [4, 5, 6]
    assert lists(workflow.transform({"seen": [4, 5, 6]})) == {"seen": [kept]}
    example = workflow.transform({"seen": [4, 5, 6]}, training=True)
    assert list(example) == workflow.output_schema.column_names


def test_a_function_of_the_values_serves_what_the_loader_gave():
    table = random_table(np.random.default_rng(0))
    data = Dataset(table, fill_null=1)
    workflow = Workflow(NUMBERS >> ops.LambdaOp(lambda values: 2 * values)).fit(data)
    assert_same(workflow.transform(table.to_pylist()), loaded(data, workflow))


@pytest.mark.parametrize("fill_null", [None, 0, "?"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_saved_workflow_serves_what_the_loader_gave(tmp_path, name, fill_null):
    table = random_table(np.random.default_rng([*name.encode(), len(str(fill_null))]))
    data = Dataset(table, targets="y", fill_null=fill_null)
    fitted = Workflow(GRAPHS[name]()).fit(data)
    expected = loaded(data, fitted)
    fitted.save(tmp_path)
    workflow = Workflow.load(tmp_path)
    assert workflow.output_schema == fitted.output_schema
    records = table.to_pylist()
    for request in table, records, table.to_pydict(), table.to_pandas(types_mapper=pd.ArrowDtype):
        assert_same(workflow.transform(request), expected)
    for row in range(0, ROWS, 2):
        one = {name: column[row : row + 1] for name, column in expected.items()}
        assert_same(workflow.transform(records[row]), one)
    for column in expected:
        assert_same(workflow.transform(table, columns=column), {column: expected[column]})
    if name == "Padding":
        with pytest.raises(ValueError, match="has nulls"):  # They would be stored as padding.
            loaded(workflow.transform(data), None)
    else:
        assert_equal(lists(loaded(workflow.transform(data), None)), lists(expected))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_served_as_it_was_loaded(library):
    table = random_table(np.random.default_rng(0))
    frame = (
        table.to_pandas() if library == "pandas" else pytest.importorskip(library).from_arrow(table)
    )
    data = Dataset(frame)
    workflow = Workflow(table.column_names).fit(data)
    assert_same(workflow.transform(frame), loaded(data, workflow))
