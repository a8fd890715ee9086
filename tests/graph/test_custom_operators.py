import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import (
    Batch,
    ColumnSchema,
    ColumnSelector,
    Dataset,
    Operator,
    Schema,
    Tags,
    Workflow,
)
from merlin.loader.ops import Bucketize, Clip, EmbeddingOperator, FillMissing, HashBucket
from tests.graph.running import load, make_loader, steps_of

DATA = {"a": [1, 2, 3, 4], "b": [10, 20, 30, 40], "s": list("wxyz"), "y": [0, 1, 0, 1]}
A = ColumnSelector("a")


class Declared(Operator):
    """Runs `function`, and claims to leave the schema as it is."""

    def __init__(self, function):
        self.function = function

    def transform(self, col_selector, batch):
        return self.function(batch)

    def compute_output_schema(self, input_schema, col_selector):
        return input_schema


def test_an_operator_sees_its_selection_its_dependencies_and_the_targets():
    seen = set()

    class Ratio(Operator):
        dependencies = ("b",)

        def transform(self, col_selector, batch):
            seen.add((tuple(col_selector.names), frozenset(batch)))
            return {**batch, "ratio": batch["b"].values / batch["a"].values}

    result = load(DATA, A >> Ratio(), targets="y")
    assert seen == {(("a",), frozenset("aby"))}
    assert (list(result), result["ratio"].to_list()) == (["a", "ratio"], [10] * 4)


def test_a_declared_schema_may_list_dependencies_that_are_not_returned():
    operator = Declared(lambda batch: {"a": batch["b"]})
    operator.dependencies = "b"
    assert load(DATA, A >> operator, targets="y")["a"].to_list() == DATA["b"]


def test_an_output_named_as_a_target_replaces_it():
    loader = make_loader(DATA, A >> (lambda batch: {"y": batch["a"].values / 2}), targets="y")
    ((features, targets),) = steps_of(loader)
    assert (list(features), targets.tolist()) == ([], [0.5, 1, 1.5, 2])
    assert loader.output_schema == Schema([ColumnSchema("y", Tags.TARGET, dtype="float64")])


def test_a_trial_finds_types_and_shapes_and_keeps_tags():
    def function(batch):
        rows = batch.num_rows
        return {
            "a": np.zeros((rows, 3), "float32"),
            "varying": np.zeros((rows, rows), bool),
            "lists": [["text"]] * rows,
        }

    dataset = Dataset(pa.table({"a": [1]}))
    dataset.schema["a"] = dataset.schema["a"].with_tags(Tags.USER)
    assert list(make_loader(dataset, [function]).output_schema) == [
        ColumnSchema("a", Tags.USER, dtype="float32", shape=(None, 3)),
        ColumnSchema("varying", dtype=bool, shape=(None, None)),
        ColumnSchema("lists", dtype=str, shape=(None, None)),
    ]


def test_a_trial_fills_only_the_gaps_of_a_declared_schema():
    class Partly(Operator):
        def transform(self, col_selector, batch):
            return {"z": batch["a"].values / 2}

        def compute_output_schema(self, input_schema, col_selector):
            return Schema([ColumnSchema("z", Tags.TIME)])

    schema = make_loader(DATA, A >> Partly()).output_schema
    assert list(schema) == [ColumnSchema("z", Tags.TIME, dtype="float64")]


def test_a_declared_schema_needs_no_trial():
    calls = []
    make_loader(DATA, A >> Declared(calls.append))
    assert calls == []


def test_an_empty_data_set_has_a_schema_too():
    data = {"a": pa.array([], pa.int8())}
    loader = make_loader(data, [lambda batch: {"z": batch["a"].values / np.float32(2)}])
    assert (loader.output_schema["z"].dtype, steps_of(loader)) == (np.float32, [])


@pytest.mark.parametrize(
    "later",
    [{"a": [0.5]}, {"a": [[1]]}, {"a": np.zeros((1, 2), int)}, {}, {"a": [1], "new": [1]}],
    ids=["dtype", "lists", "shape", "missing", "added"],
)
def test_a_later_batch_that_contradicts_the_schema_is_an_error(later):
    def fickle(batch):
        return later if batch.num_rows == 1 else batch

    loader = make_loader(DATA, A >> fickle, 3)
    assert next(loader)[0]["a"].to_list() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"fickle returned .* but its schema has"):
        next(loader)


def test_a_target_cannot_change_type_behind_a_declared_schema():
    class Sly(Declared):
        def compute_output_schema(self, input_schema, col_selector):
            return input_schema[["a"]]

    operator = Sly(lambda batch: {"a": batch["a"], "y": batch["y"].values / 2})
    with pytest.raises(ValueError, match="'y' as float64"):
        load(DATA, A >> operator, targets="y")


def test_python_lists_that_are_all_empty_take_the_type_of_the_schema():
    def words(batch):
        return {"words": [["odd"] if value % 2 else [] for value in batch["a"].to_list()]}

    columns = [features["words"] for features, _ in make_loader(DATA, A >> words, 1)]
    assert [(each.dtype, each.to_list()) for each in columns[:2]] == [
        (object, [["odd"]]),
        (object, [[]]),
    ]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: None, "must return a Batch or a mapping"),
        (lambda batch: batch["a"], "must return a Batch or a mapping"),
        (lambda batch: {"a": batch["a"][1:]}, "turned 61 rows into 60"),
        (lambda batch: {"a": batch["a"], "z": [1]}, "same number of rows"),
        (lambda batch: {"a": 3}, "needs an axis of rows"),
        (lambda batch: {0: batch["a"]}, "which are strings"),
        (lambda batch: {"a": batch["b"]}, "no column 'b'"),
        (Operator(), "must define transform"),
    ],
)
def test_a_misbehaving_operator_is_named_when_the_loader_is_built(function, message):
    with pytest.raises(Exception, match=message) as caught:
        make_loader(DATA, A >> function)
    assert caught.value.__notes__[-1].endswith("on columns ['a'].")


def test_an_error_in_a_worker_reaches_the_caller_and_names_the_operator():
    loader = make_loader(DATA, A >> Declared(lambda batch: 1 / 0))
    with pytest.raises(ZeroDivisionError, match="In operator Declared"):
        next(loader)


@pytest.mark.parametrize("name", ["a", "s", "y"])
def test_an_operator_cannot_write_into_what_other_branches_read(name):
    def overwrite(batch):
        batch[name].values[0] = batch[name].values[1]
        return batch

    with pytest.raises(ValueError, match="Work on a copy"):
        make_loader(DATA, ColumnSelector(["a", "s"]) >> overwrite, targets="y")


def test_what_an_operator_passes_on_or_views_is_writable_again():
    def function(batch):
        return {**batch, "view": batch["a"].values[:], "same": batch["s"][:]}

    result = load(DATA, [function])
    result["view"].values[0], result["same"].values[0] = 9, "?"
    assert (result["a"][0], result["s"][0]) == (1, "w")


def test_an_array_that_an_operator_keeps_is_not_handed_over():
    kept = np.zeros(100)
    load(DATA, [lambda batch: {"z": kept[: batch.num_rows]}])["z"].values[:] = 1
    assert not kept.any()


def test_a_subclass_of_a_built_in_operator_is_checked_like_any_other():
    class Careless(Clip):
        def transform(self, col_selector, batch):
            return {"a": batch["a"][1:]}

    with pytest.raises(ValueError, match="keep the number of rows"):
        load(DATA, A >> Careless(0))


def test_a_subclass_may_use_the_names_of_methods_that_no_page_shows():
    class Winsorize(Clip):
        def __init__(self, lower, upper):
            super().__init__(lower, upper)
            self.lower = lower

    class Lookup(EmbeddingOperator):
        evaluate = False

    result = load(DATA, A >> Winsorize(2, 3) >> Lookup(np.eye(4)))
    assert result["embeddings"].values.argmax(axis=1).tolist() == [2, 2, 3, 3]


def test_a_subclass_may_change_the_columns_before_its_base_works_on_them():
    class Halved(Clip):
        def transform(self, col_selector, batch):
            return super().transform(col_selector, Batch({"a": batch["a"].values / 2}))

        def compute_output_schema(self, input_schema, col_selector):
            return None

    assert load(DATA, A >> Halved(1, 1.5))["a"].to_list() == [1, 1, 1.5, 1.5]


def test_an_operator_is_given_one_batch_at_a_time_with_its_own_generator():
    def noise(batch):
        return {"size": [batch.num_rows] * batch.num_rows, "z": batch.rng.random(batch.num_rows)}

    def draws(**options):
        steps = steps_of(make_loader({"a": np.arange(40)}, [noise], 2, **options))
        assert {features["size"][0] for features, _ in steps} == {2}
        return [value for features, _ in steps for value in features["z"].to_list()]

    ranks = [draws(global_size=2, global_rank=rank) for rank in (0, 1)]
    assert draws() == draws()
    assert len({*ranks[0], *ranks[1], *draws(seed=1)}) == 80


def test_extras_reach_later_operators_and_the_features():
    def count(batch):
        return Batch(batch, extras={"total": int(batch["a"].values.sum())})

    def share(batch):
        return {"share": batch["a"].values / batch["total"]}

    result = load(DATA, A >> count >> Clip(0) >> share)
    assert (result["total"], result["share"].to_list()) == (10, [0.1, 0.2, 0.3, 0.4])


def test_an_extra_cannot_hide_a_column():
    with pytest.raises(ValueError, match="both a column and an extra"):
        load(DATA, A >> (lambda batch: Batch(batch, extras={"a": 1})))


def test_one_of_ours_can_be_called_by_itself():
    fill, batch = FillMissing("?"), Batch({"a": [None, None], "b": ["x", None]})
    selector = ColumnSelector("a")
    assert fill.transform(selector, batch)["a"].to_list() == ["?", "?"]
    selector.names[:] = ["b"]
    assert fill.transform(selector, batch)["b"].to_list() == ["x", "?"]


def test_a_request_runs_an_operator_that_only_adds_an_extra():
    counted = A >> (lambda batch: Batch(batch, extras={"rows": batch.num_rows}))
    workflow = Workflow((counted - ["a"]) + ["b"]).fit(DATA)
    assert workflow.transform(DATA).extras == {"rows": 4}


def test_what_follows_a_skipped_operator_is_run_for_the_type_that_it_then_gets():
    class Round(Operator):
        training_only = True

        def transform(self, col_selector, batch):
            return {"a": np.floor(batch["a"].values).astype("int64")}

    def served(*operators):
        workflow = Workflow([Round(), *operators]).fit({"a": [1.0, 2.0]})
        return workflow.transform({"a": [1.7]})["a"].to_list()

    assert served(Clip(0, 9, columns="a"), Bucketize([1.5, 2.5], columns="a")) == [1]
    with pytest.raises(ValueError, match=r"1\.7, which is not whole"):
        served(HashBucket(100, columns="a"))
