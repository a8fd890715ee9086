"""What every operator that maps values has in common."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, Tags, ops
from tests.graph.running import apply, assert_same, load, make_loader, steps_of, with_nulls

KEEPING_NULLS = [
    ops.Cast("float32"),
    ops.Clip(2, 4),
    ops.LogOp(),
    ops.Normalize(2, 4),
    ops.Bucketize([2, 4]),
    ops.HashBucket(1000),
    ops.Categorify([5, 3, 1]),
]
ALL = [*KEEPING_NULLS, ops.FillMissing(7)]


@pytest.mark.parametrize("operator", ALL, ids=repr)
def test_lists_give_what_scalars_give(operator):
    data = {
        "scalar": [1, 3, None, 5, 9, 3],
        "ragged": [[1, 3], [], None, [None, 5, 9], [3], []],
        "nested": [[[1], []], [[3, None, 5]], [], [[9, 3]], [], []],
        "dense": pa.array([[1, 3], [None, 5], [9, 3]] * 2, pa.list_(pa.int64(), 2)),
    }
    result = load(data, list(data) >> operator)
    a, b, c, d, e, f = with_nulls(result["scalar"])
    assert with_nulls(result["ragged"]) == [[a, b], [], [], [c, d, e], [f], []]
    assert with_nulls(result["nested"]) == [[[a], []], [[b, c, d]], [], [[e, f]], [], []]
    assert with_nulls(result["dense"]) == [[a, b], [c, d], [e, f]] * 2
    assert (c is None) == (operator in KEEPING_NULLS)


@pytest.mark.parametrize("operator", KEEPING_NULLS, ids=repr)
def test_padding_before_or_after_gives_the_same(operator):
    data = {"x": [[1, 3, 5, 9], [], [None, 3]]}
    before = load(data, ["x"] >> ops.Padding(3) >> operator)["x"]
    after = load(data, ["x"] >> operator >> ops.Padding(3))["x"]
    assert with_nulls(before) == with_nulls(after)
    assert_same(before[:2], after[:2])  # Only before Padding can a null be told, and made NaN.
    assert (
        before.to_list()[1] == [{ops.Bucketize: 3, ops.HashBucket: 1000}.get(type(operator), 0)] * 3
    )


@pytest.mark.parametrize("operator", ALL, ids=repr)
def test_the_input_is_left_alone(operator):
    values = np.array([1, 3, 9])
    result = apply(operator, values)
    result.values[:] = 0
    assert values.tolist() == [1, 3, 9]


@pytest.mark.parametrize("operator", ALL, ids=repr)
@pytest.mark.parametrize("values", [[], [[], []], [None]])
def test_a_request_may_hold_no_value(operator, values):
    assert len(apply(operator, values)) == len(values)


@pytest.mark.parametrize("operator", [*ALL, ops.Stack("s"), ops.LogOp], ids=repr)
def test_a_list_needs_columns(operator):
    with pytest.raises(ValueError, match=r"columns=\[\.\.\.\]"):
        make_loader({"x": [1]}, [operator])


@pytest.mark.parametrize("operator", ALL, ids=repr)
def test_an_operator_can_be_pickled(operator):
    assert_same(apply(pickle.loads(pickle.dumps(operator)), [1, 9]), apply(operator, [1, 9]))


def test_columns_that_are_not_named_pass_through():
    result = load({"id": [9], "x": [9]}, [ops.Clip(0, 5, columns="x")])
    assert {name: each.to_list() for name, each in result.items()} == {"id": [9], "x": [5]}


def test_a_dict_names_the_columns_and_mixes_with_plain_arguments():
    result = load({"a": [6], "b": [6], "c": [6]}, [ops.Normalize({"a": 2, "b": 4}, 2)])
    assert [result[name].to_list() for name in "abc"] == [[2], [1], [6]]


def test_columns_chooses_among_the_entries_of_a_dict():
    clip = ops.Clip(max_value={"a": 1, "b": 2, "elsewhere": 3}, columns=["b"])
    result = load({"a": [6], "b": [6]}, [clip])
    assert [result[name].to_list() for name in "ab"] == [[6], [2]]


def test_columns_may_be_tags():
    dataset = Dataset(pa.table({"id": [9], "x": [9]}))
    clip = [ops.Clip(0, 5, columns=Tags.CONTINUOUS)]
    with pytest.raises(ValueError, match="No column here has the tags"):
        make_loader(dataset, clip)
    dataset.schema["x"] = dataset.schema["x"].with_tags(Tags.CONTINUOUS)
    assert [each.to_list() for each in load(dataset, clip).values()] == [[9], [5]]


def test_a_target_changes_only_when_it_is_selected():
    data = {"x": [9], "y": [9]}
    for graph, label in [(["x"] >> ops.Clip(0, 5), 9), (["x", "y"] >> ops.Clip(0, 5), 5)]:
        ((_, targets),) = steps_of(make_loader(data, graph, targets="y"))
        assert targets.tolist() == [label]


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (ops.LogOp(columns="prize"), "no column 'prize'. Did you mean 'price'"),
        (ops.Cast({"prize": "int8"}), "no column 'prize'"),
        (ops.Cast({"id": "int8"}, columns=["id", "price"]), "no entry for column 'price'"),
    ],
)
def test_a_wrong_column_is_found_when_the_loader_is_built(operator, message):
    with pytest.raises(ValueError, match=message):
        make_loader({"id": [1], "price": [1.0]}, [operator])


def test_a_bad_entry_of_a_dict_names_its_column():
    with pytest.raises(ValueError, match="for column 'b'"):
        ops.Normalize({"a": 0, "b": 0}, {"a": 1})


@pytest.mark.parametrize("operator", KEEPING_NULLS[1:5], ids=repr)
def test_arithmetic_refuses_strings_up_front(operator):
    with pytest.raises(TypeError, match="'x' holds strings"):
        make_loader({"x": ["a"]}, ["x"] >> operator)


def test_a_domain_goes_with_the_values_that_it_described():
    dataset = Dataset(pa.table({"x": [1]}))
    dataset.schema["x"] = dataset.schema["x"].with_properties({"domain": {"min": 0, "max": 5}})

    def largest(operator):
        column = make_loader(dataset, ColumnSelector("x") >> operator).output_schema["x"]
        return column.properties.get("domain", {}).get("max")

    kept = [ops.Cast("int8"), ops.FillMissing(0)]
    changed = [ops.FillMissing(6), ops.LogOp(), ops.HashBucket(3), ops.Categorify([7, 8, 9, 1])]
    assert list(map(largest, kept + changed)) == [5, 5, None, None, 3, 4]


def test_large_arguments_print_briefly():
    text = repr(ops.Categorify({"a": np.arange(5000), "b": list(range(5000))}))
    assert text == (
        "Categorify(vocabulary={'a': <5,000 values>, 'b': [0, 1, 2, 3, 4, 5, ...]}, start=1)"
    )


@pytest.mark.heavy
def test_vectors_from_a_framework_table_can_be_worked_on_unless_it_is_being_trained():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    data, clip = {"id": [1]}, ops.Clip(0, 0.5, columns="embeddings")
    assert load(data, [ops.EmbeddingOperator(jnp.eye(2)), clip])["embeddings"][0][1] == 0.5
    live = ops.EmbeddingOperator(torch.eye(2))
    assert load(data, [live, ops.Rename({"embeddings": "e"})])["e"].to_list() == [[0, 1]]
    with pytest.raises(TypeError, match="being trained"):
        make_loader(data, [live, clip])
