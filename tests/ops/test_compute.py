import functools
import json
import pickle
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Tags, Workflow, col, count, lit, ops, when
from merlin.loader.expressions import Evaluator
from tests.dataset.reading import values_of
from tests.expressions import generated

DATA = {"a": [1, 4, 9], "b": [2, 0, 3], "c": [7, 8, 9], "y": [0, 1, 1]}
RATE = col("a") / (col("b") + 1)


def batch(graph, data=DATA, size=8, loader=(), **options):
    dataset = data if isinstance(data, Dataset) else Dataset(data, **options)
    return LoaderBase(dataset, size, transforms=graph, **dict(loader)).peek()


def plain(graph, data, **options):
    """As a framework's tensors would hold it."""
    return Workflow(graph).fit(Dataset(data, **options)).transform(data).to_dict()


@pytest.mark.parametrize(
    ("graph", "names"),
    [
        (["a", "b", "c"] >> ops.Compute(rate=RATE), ["rate"]),
        (["a", "b", "c"] >> ops.Compute(rate=RATE, columns=["a", "b"]), ["a", "b", "c", "rate"]),
        ((["a", "b"] >> ops.Compute(rate=RATE)) + (["a"] >> ops.LogOp()), ["rate", "a"]),
        ([ops.Compute(sum=col("b") + 1), ops.Compute(rate=col("a") / col("sum"))], None),
    ],
)
def test_what_stays_beside_the_new_columns(graph, names):
    features, labels = batch(graph, targets="y")
    assert list(features) == (names or ["a", "b", "c", "sum", "rate"])
    assert features["rate"].to_list() == [1 / 3, 4, 9 / 4]
    assert labels.tolist() == DATA["y"]


def test_a_column_is_replaced_only_by_an_expression_that_reads_it():
    features, _ = batch([ops.Compute(a=col("a") + col("b"), b=col("b") - col("a"))])
    assert (features["a"].to_list(), features["b"].to_list()) == ([3, 4, 12], [1, -4, -6])
    with pytest.raises(ValueError, match="already a column 'c'"):
        batch([ops.Compute(c=RATE)])


@pytest.mark.parametrize(
    "leak",
    [col("y") + col("a"), when(col("y") == 1).then("a"), col("y").is_null(), col("a").clip("y")],
    ids=repr,
)
def test_whatever_reads_a_target_is_a_target(leak):
    graph = "*" >> ops.Compute(leak=leak.fill_null(0), rate=RATE) >> ops.Stack("features")
    workflow = Workflow(graph).fit(Dataset(DATA, targets="y"))
    features, labels = batch(workflow, targets="y")
    assert (features["features"].shape, set(labels)) == ((3, 1), {"leak", "y"})
    assert list(workflow.transform({"a": 1, "b": 1, "c": 1})) == ["features"]


def test_a_label_can_be_computed_but_not_from_a_null():
    graph = ["a"] + (["y"] >> ops.Compute(liked=col("y") > 3))
    assert batch(graph, DATA | {"y": [5, 1, 4]}, targets="y")[1].tolist() == [True, False, True]
    for fill in None, 0:  # One fill for all columns was not meant for a label.
        rows = Dataset(DATA | {"y": [5, None, 4]}, targets="y", fill_null=fill)
        with pytest.raises(ValueError, match="learned as labels"):
            batch(graph, rows)


def test_a_weight_can_be_changed_but_cannot_become_a_feature():
    rows = Dataset(DATA, targets="y").sample({0: 1.0, 1: 1.0}, by="y", weight="w")
    loader = LoaderBase(rows, 3, transforms=[ops.Compute(w=col("w") * (col("y") + 1))])
    assert loader.peek()[0]["w"].to_list() == [1, 2, 2]
    assert loader.output_schema["w"].facts.is_weight
    with pytest.raises(ValueError, match="give the label away"):
        batch([ops.Compute(scaled=col("a") * col("w"))], rows)


def test_a_null_is_nan_or_filled_or_refused():
    data = {"a": [1, None, 4], "b": [1, 2, 0]}
    guarded = when(col("a").is_null()).then(-1).otherwise("a")
    found = plain("*" >> ops.Compute(half=col("a") / 2, guarded=guarded), data)
    np.testing.assert_equal(found, {"half": [0.5, np.nan, 2], "guarded": [1, -1, 4]})
    for nulls in col("a") + 1, col("a") > 1, 1 // col("b"), when(col("b") > 0).then(1):
        with pytest.raises(ValueError, match=r"nulls in 'z'.*\.fill_null"):
            plain("*" >> ops.Compute(z=nulls), data)
        assert len(plain("*" >> ops.Compute(z=nulls) >> ops.FillMissing(), data)["z"]) == 3


def test_a_data_sets_fill_is_the_value_that_an_expression_sees():
    graph = "*" >> ops.Compute(
        next=col("a") + 1, lacks=col("a").is_null(), own=col("a").fill_null(0)
    )
    found = plain(graph, {"a": [1, None]}, fill_null=5)
    np.testing.assert_equal(found, {"next": [2, 6], "lacks": [False, True], "own": [1, 0]})


def test_the_rows_that_fill_the_last_batch_are_no_error_and_no_nan():
    data = {"n": np.array([1, 2], "u1"), "seen": [[1], [2, 3]]}
    graph = "*" >> ops.Compute(
        less=col("n").fill_null(0) - 1, share=1 / col("seen").list.len(), one=lit(1.0)
    )
    features, _ = batch(graph, data, 3, {"pad_last": True})
    found = [features[name] for name in ("less", "share", "one")]
    assert [each.to_list() for each in found] == [[0, 1, 0], [1, 0.5, 0], [1, 1, 0]]
    assert [each.valid.tolist() for each in found] == [[True, True, False]] * 3


LISTS = {"x": [[4.0, None, 1.0], [], [2.0, 0.0]], "n": [[4, 6, 1], [], [2, 0]], "k": [1, 2, 0]}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "expression",
    [
        col("k") - col("x"),
        col("x").fill_null(9) + col("n"),
        col("x").is_null(),
        when(col("n") > 2).then(1.5),
        when(col("n") > 2).then(1).otherwise(2),
        col("x").list.diff(),
        col("n").list.diff().fill_null(-1),
        col("n") - col("n").list.mean(),
        col("x").list.len(),
        col("x").fill_null(1).list.sum(),
        col("n").list.contains(col("k")),
        col("x").list.contains(None),
    ],
    ids=repr,
)
def test_padding_before_gives_what_padding_after_does(expression, side):
    compute, pad = ops.Compute(z=expression), ops.Padding(4, side=side)
    before, after = (
        Workflow("*" >> first >> second).fit(Dataset(LISTS)).transform(LISTS)
        for first, second in [(pad, compute), (compute, pad)]
    )
    assert values_of(before["z"]) == values_of(after["z"])
    np.testing.assert_equal(before.to_dict(), after.to_dict())


def test_a_null_among_padding_is_still_refused():
    for data, z in [([[1, 3]], col("n").list.diff()), ([[1, None]], col("n") / 2)]:
        with pytest.raises(ValueError, match="pass for data"):
            plain(["n"] >> ops.Padding(3) >> ops.Compute(z=z), {"n": data})


def test_the_ages_of_a_history_are_a_history_and_a_request_has_the_same(tmp_path):
    times = [datetime(2024, 3, 1, hour, tzinfo=UTC) for hour in (0, 1, 3, 7, 15)]
    log = pa.table({"user": [1] * 5, "time": pa.array(times, pa.timestamp("ms", "Asia/Tokyo"))})
    rows = Dataset(log, cache_dir=tmp_path).with_history("time", "user", "time", 3)
    ages = ops.Compute(age=(col("time") - col("time_history")) / timedelta(hours=1))
    workflow = Workflow(["time", "time_history"] >> ages >> ops.Padding(2)).fit(rows)
    assert batch(workflow, rows)[0]["age"].to_list() == [[0, 0], [1, 0], [3, 2], [6, 4], [12, 8]]
    served = workflow.transform({"time": times[4], "time_history": times[:4]})
    assert served["age"].to_list() == [[12, 8]]
    for graph in workflow, Workflow("*" >> ops.Compute(n=col("time_history").list.len())).fit(rows):
        with pytest.raises(ValueError, match="events of other rows"):
            graph.transform(rows).split([0.5, 0.5])


def test_a_computed_time_is_a_time():
    data = {"at": pa.array([datetime(2024, 3, 1, 23)], pa.timestamp("s", "Asia/Tokyo"))}
    graph = ["at"] >> ops.Compute(due=col("at") + timedelta(hours=2)) >> ops.TimeParts("hour")
    assert batch(graph, data)[0]["due_hour"].to_list() == [10]


NOON, HOUR = datetime(2024, 3, 1, 12), timedelta(hours=1)
TIMES = {"at": [NOON], "zoned": [NOON.replace(tzinfo=UTC)], "took": [HOUR], "clock": [NOON.time()]}


@pytest.mark.parametrize(
    "expression",
    [
        col("zoned") - col("at"),
        col("at") + col("at"),
        col("at") * 2,
        col("at") > HOUR,
        col("took") > NOON,
        col("clock") > col("took"),
    ],
    ids=repr,
)
def test_a_graph_tells_moments_from_durations(expression):
    graph = "*" >> ops.Compute(z=expression)
    with pytest.raises(TypeError, match="cannot be computed"):
        batch(graph, TIMES)
    with pytest.raises(TypeError, match="cannot be computed"):
        graph.transform(TIMES)


def test_a_duration_stays_one_from_operator_to_operator_and_in_a_request():
    span = ops.Compute(span=col("at") + col("took") - NOON + (col("clock") - NOON.time()))
    graph = "*" >> span >> ops.Compute(hours=col("span") / HOUR)
    for schema in None, Dataset(TIMES).schema:
        assert graph.transform(TIMES, schema)["hours"].to_list() == [1]


def test_the_deepest_expression_is_saved_and_a_deeper_one_is_refused(tmp_path):
    cases = lit(0)
    for number in range(1, 127):
        cases = when(col("a") == number).then(number).otherwise(cases)
    Workflow(["a"] >> ops.Compute(z=cases)).fit(Dataset(DATA)).save(tmp_path)
    assert Workflow.load(tmp_path).transform({"a": 4})["z"].to_list() == [4]
    with pytest.raises(ValueError, match="128 operations deep"):
        cases.abs()


def test_what_a_condition_and_its_case_share_is_computed_once():
    def filled(times):
        return functools.reduce(lambda x, _: (x + 1.0).fill_nan(0), range(times), col("a"))

    loader = LoaderBase(Dataset(DATA), 3, transforms=[ops.Compute(z=filled(8))])
    assert loader.peek()[0]["z"].to_list() == [9, 12, 17]
    assert len(loader._runtime.config.program.steps) < 50
    with pytest.raises(ValueError, match="50,000 terms"):
        filled(40)


@pytest.mark.parametrize("seed", range(2))
def test_training_and_a_saved_workflow_and_a_pickle_give_the_same_bits(seed, tmp_path):
    table, expressions = generated.table(seed, 40), {}
    for number in range(30):
        expression = generated.Writer(1000 * seed + number).expression(2)
        try:
            expected = Evaluator(expression.term, table.schema).arrow(table).to_pylist()
        except ValueError:
            continue
        expressions[f"z{number}"] = expression, repr(expected)
    graph = "*" >> ops.Compute(**{name: each for name, (each, _) in expressions.items()})
    Workflow(graph).fit(Dataset(table)).save(tmp_path)
    saved = Workflow.load(tmp_path)
    trained = [batch(each, table, 40)[0] for each in (graph, pickle.loads(pickle.dumps(graph)))]
    served = [saved.transform(row) for row in table.to_pylist()]
    assert len(expressions) > 25
    for name, (_, expected) in expressions.items():
        assert [repr(values_of(each[name])) for each in trained] == [expected] * 2
        assert repr([values_of(each[name])[0] for each in served]) == expected


def test_the_stored_forms_are_a_plain_tree(tmp_path):
    Workflow(["a"] >> ops.Compute(z=col("a") + 1)).fit(Dataset(DATA)).save(tmp_path)
    arguments = json.loads((tmp_path / "workflow.json").read_text())["nodes"][-1]["arguments"]
    assert arguments["z"] == {"expression": ["+", None, ["col", "a"], ["lit", 1]]}
    pickled = b"cmerlin.loader.expressions.expr\nrestored\n((Vcol\nVa\nltR."
    assert repr(pickle.loads(pickled)) == "col('a')"


def test_a_request_may_hold_only_nulls_of_unknown_type():
    graph = "*" >> ops.Compute(n=(col("a") + 1).fill_null(7), text=col("a").fill_null("?"))
    result = graph.transform({"a": [None]})
    assert (result["n"].to_list(), result["text"].to_list()) == ([7], ["?"])


def test_floats_are_tagged_and_nothing_else_of_the_sources_is_kept():
    graph = "*" >> ops.Categorify(range(20)) >> ops.Compute(rate=RATE, next=col("a") + 1)
    schema = LoaderBase(Dataset(DATA), 3, transforms=graph).output_schema
    assert [(each.tags, each.properties) for each in schema] == [
        ({Tags.CONTINUOUS}, {}),
        (set(), {}),
    ]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ops.Compute(), TypeError, "needs a named expression"),
        (lambda: ops.Compute(z="a + 1"), TypeError, "'z' must be an expression"),
        (lambda: ops.Compute(z=when(col("a") > 1)), TypeError, "without its then"),
        (lambda: ops.Compute(z=count() + 1), TypeError, "with_aggregates"),
        (lambda: ops.Compute(columns=col("a")), TypeError, "cannot be called"),
        (lambda: ["a"] >> ops.Compute(z=RATE), ValueError, "no column 'b'"),
        (lambda: [ops.Compute(z=col("a").list.sum())], TypeError, "needs a list"),
        (lambda: [ops.Compute(z=col("a") + "x")], TypeError, "for int64 and text"),
        (lambda: [ops.Compute(z=col("a") * 2**62)], ValueError, "overflows int64 for 4 and"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        batch(make())
