"""A built-in operator is its arguments, and is trusted only where it is marked."""

import inspect
import pickle
import pickletools
import threading

import numpy as np
import pytest

from merlin.loader import ColumnSelector, Dataset, Operator, Tags, ops
from merlin.loader.graph import OperatorTraits
from merlin.loader.graph.builtin import is_builtin, traits_of
from tests.graph.running import apply, assert_same, load

DATA = {"x": [1, 9, 3], "seen": [[1, 3], [], [9]], "city": ["Oslo", "Lima", "Pune"]}
OPERATORS = [
    ops.Bucketize({"x": [2, 4], "seen": np.array([0.5])}),
    ops.Cast("float32", columns="x"),
    ops.Categorify({"x": [9, 1], "city": np.array(["Lima"])}, start=2, unknown={"x": 1, "city": 0}),
    ops.Clip(max_value=4, columns=["x"]),
    ops.FillMissing(7, columns="x"),
    ops.HashBucket(1000, columns=["x", "city"]),
    ops.HashedCross(1000, "cross", columns=["x", "city"]),
    ops.ListSlice(-1),
    ops.LogOp(columns="seen"),
    ops.RandomCrop(1),
    ops.Rename(postfix="_in"),
    ops.TimeParts(["day", "weekday"], unit="D", columns="x"),
    ops.NegativeSampler(np.arange(20), 4, "others", np.arange(20) ** 2, columns="seen"),
    ops.Normalize(2, 4, columns="x"),
    ops.Padding(3, -1, side="left", mask=True),
    ops.Rename({"x": "y"}),
    ops.Stack("both", columns="x"),
]


def pickled(operator):
    return pickle.loads(pickle.dumps(operator))


def assert_alike(one, other):
    results = [load(DATA, [operator], seed=1) for operator in (one, other)]
    assert list(results[0]) == list(results[1])
    for name in results[0]:
        assert_same(results[0][name], results[1][name])


@pytest.mark.parametrize("operator", OPERATORS, ids=repr)
def test_config_has_every_argument_and_makes_the_same_operator(operator):
    parameters = set(inspect.signature(type(operator)).parameters)
    assert set(operator.config()) == parameters - {"fill_val", "f", "df_ext", "how"}  # NVTabular's.
    assert_alike(type(operator)(**operator.config()), operator)


@pytest.mark.parametrize("operator", OPERATORS, ids=repr)
def test_a_pickle_names_nothing_of_ours_but_the_operator(operator):
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(operator))]
    modules = [word for word in words if isinstance(word, str) and word.startswith("merlin.")]
    assert modules == [type(operator).__module__]
    assert_alike(pickled(operator), operator)
    assert repr(pickled(operator)) == repr(operator)


def test_ids_from_a_file_travel_with_the_pickle(tmp_path):
    path = tmp_path / "cities.txt"
    path.write_text("Lima\nOslo\n")
    operators = [
        ops.Categorify(path, columns="city"),
        ops.Categorify({"city": str(path), "x": [3]}),
        ops.Categorify(path, start={"city": 5}),
        ops.NegativeSampler(path, 2, "others", blind=True),
    ]
    path.unlink()
    assert operators[0].config()["vocabulary"] == path
    for operator in operators:
        assert_alike(pickled(operator), operator)


def test_changing_an_argument_later_changes_neither_the_operator_nor_its_pickle():
    ids, bounds = {"x": [9, 1]}, np.array([2, 4])
    codes, buckets = ops.Categorify(ids), ops.Bucketize(bounds)
    ids["x"].reverse()
    bounds += 100
    assert apply(pickled(codes), [1, 9]).to_list() == apply(codes, [1, 9]).to_list() == [2, 1]
    assert apply(pickled(buckets), [1, 9]).to_list() == apply(buckets, [1, 9]).to_list() == [0, 2]


class Prefix(ops.Rename):
    def __init__(self, prefix):
        self._prefix = prefix
        super().__init__(self.new_name, columns="x")
        self.config = {"note": "mine"}

    def new_name(self, name):
        return self._prefix + name


class Locked(ops.Clip):
    def __init__(self):
        super().__init__(0, 5, columns="x")
        self.lock = threading.Lock()

    def __getstate__(self):
        return {key: each for key, each in super().__getstate__().items() if key != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


def test_a_subclass_is_pickled_with_its_own_state():
    operator = pickled(Prefix("raw_"))
    assert operator.config == {"note": "mine"}
    assert "raw_x" in load(DATA, [operator])
    assert load(DATA, [pickled(Locked())])["x"].to_list() == [1, 5, 3]


def test_every_built_in_class_is_marked_and_no_subclass_is():
    assert not is_builtin(ops.LambdaOp(abs))  # It runs a user's code.
    for name in set(ops.__all__) - {"LambdaOp"}:
        ours = getattr(ops, name)
        theirs = type(name, (ours,), {"__module__": ours.__module__})
        assert is_builtin(object.__new__(ours)), name
        assert not is_builtin(object.__new__(theirs)), name


def test_a_subclass_keeps_the_traits_but_runs_one_batch_at_a_time():
    class Mine(ops.Clip):
        pass

    assert traits_of(ops.Clip(0)) == OperatorTraits(rowwise=True, needs_columns=True)
    assert traits_of(Mine(0)) == OperatorTraits(rowwise=False, needs_columns=True)


def test_a_built_in_operator_finds_its_tags_inside_a_users_operator():
    class Wrapper(Operator):
        def transform(self, col_selector, batch):
            return ops.Clip(0, 5, columns=Tags.CONTINUOUS).transform(col_selector, batch)

    dataset = Dataset({"id": [9], "x": [9]})
    dataset.schema["x"] = dataset.schema["x"].with_tags(Tags.CONTINUOUS)
    result = load(dataset, ColumnSelector("*") >> Wrapper())
    assert [column.to_list() for column in result.values()] == [[9], [5]]
