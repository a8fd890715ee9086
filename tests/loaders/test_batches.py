"""What all four loaders put in a step."""

import sys

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset, ListColumn
from merlin.loader.ops import EmbeddingOperator, Padding
from tests.loaders.data import column_rows, host, ids, rows_of, table, values_dtype

LAYOUTS = pytest.mark.parametrize("lists", ["flat", "columns", "native"])


def is_tensor(kind, value):
    name = {"numpy": "ndarray", "jax": "Array"}.get(kind, "Tensor")
    return isinstance(value, getattr(sys.modules[kind], name))


def all_rows(loader, name):
    return [row for features, _ in loader for row in column_rows(features, name)]


def test_features_are_the_frameworks_own(make, kind, dense):
    features, label = make(dense, 4).peek()
    assert type(features) is (Batch if kind == "numpy" else dict)
    assert list(features) == ["id", "price"]
    assert is_tensor(kind, features["id"].values if kind == "numpy" else features["id"])
    assert is_tensor(kind, label)


def test_targets_are_none_one_tensor_or_a_dict(make, kind, path):
    assert make(path, 3).peek()[1] is None
    assert rows_of(make(Dataset(path, targets="id"), 3).peek()[1]) == [0, 1, 2]
    features, targets = make(Dataset(path, targets=["id", "label"]), 3).peek()
    assert {name: rows_of(each) for name, each in targets.items()} == {
        "id": [0, 1, 2],
        "label": [0, 1, 0],
    }
    assert all(is_tensor(kind, each) for each in targets.values())
    assert not set(features) & set(targets)


@LAYOUTS
def test_a_ragged_target_is_a_list_column_unless_native(make, kind, path, lists):
    target = make(Dataset(path, targets="history"), 3, lists=lists).peek()[1]
    assert rows_of(target) == [[], [1], [2, 2]]
    assert isinstance(target, ListColumn) == (lists != "native" or kind in ("numpy", "jax"))


@pytest.mark.parametrize(
    "dtype",
    ["bool", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
)
def test_types_and_extreme_values_are_kept(make, kind, dtype):
    narrowed = dtype.replace("64", "32") if kind == "jax" else dtype
    info = None if dtype == "bool" else (np.finfo if "float" in dtype else np.iinfo)(narrowed)
    values = np.array([info.min, 1, info.max] if info else [True, False, True], dtype)
    loader = make(pa.table({"x": values}), 2)
    assert all_rows(loader, "x") == values.tolist()
    assert values_dtype(loader.peek()[0], "x") == narrowed


@LAYOUTS
def test_lists_keep_their_rows_in_every_layout(make, data, lists):
    assert all_rows(make(data, 4, lists=lists), "history") == table()["history"].to_pylist()


def test_the_flat_layout_has_values_and_offsets(make, kind, data):
    features = make(data, 4).peek()[0]
    features = features.to_dict() if kind == "numpy" else features
    assert list(features) == ["id", "price", "history__values", "history__offsets"]
    assert rows_of(features["history__offsets"]) == [0, 0, 1, 3, 6]
    assert host(features["history__offsets"]).dtype == ("int32" if kind == "jax" else "int64")


def test_list_columns_hold_the_frameworks_tensors(make, kind, data):
    column = make(data, 4, lists="columns").peek()[0]["history"]
    assert is_tensor(kind, column.values)
    assert is_tensor(kind, column.offsets)
    assert (column.shape, rows_of(column.lengths)) == ((4, None), [0, 1, 2, 3])
    assert column[1:3].to_list() == column.take([1, 2]).to_list() == [[1], [2, 2]]
    assert isinstance(column.cpu().values, np.ndarray)


@LAYOUTS
def test_lists_of_lists(make, kind, lists):
    rows = [[[1], [], [2, 3]], [], [[4]], [[], [5, 6]], [[7]]]
    if (kind, lists) == ("torch", "native"):
        with pytest.raises(ValueError, match=r"'x'.*one ragged axis"):
            make(pa.table({"x": rows}), 2, lists=lists)
    else:
        assert all_rows(make(pa.table({"x": rows}), 2, lists=lists), "x") == rows


def test_a_batch_of_empty_and_null_lists_has_the_declared_type(make):
    features = next(make(pa.table({"x": pa.array([[], None], pa.list_(pa.int16()))}), 2))[0]
    assert column_rows(features, "x") == [[], []]
    assert values_dtype(features, "x") == "int16"


def test_fixed_size_and_padded_lists_are_dense(make):
    fixed = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32(), 2))
    source = pa.table({"fixed": fixed, "ragged": [[1, 2, 3], [], [4]]})
    features = next(make(source, 3, transforms=[Padding(2)]))[0]
    assert host(features["fixed"]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert host(features["ragged"]).tolist() == [[1, 2], [0, 0], [4, 0]]


@LAYOUTS
def test_strings_stay_strings(make, kind, lists):
    words, phrases = ["a", "", "größe", "nul\0"], [["x", "yz"], [], ["€"], [""]]
    loader = make(pa.table({"word": words, "phrase": phrases}), 3, lists=lists)
    assert (all_rows(loader, "word"), all_rows(loader, "phrase")) == (words, phrases)
    dtype = loader.peek()[0]["word"].dtype
    assert dtype == (sys.modules[kind].string if kind == "tensorflow" else object)


@pytest.mark.parametrize("batch_size", [1, 333, 4096, 10_001])
def test_batches_of_any_size_can_be_computed_with(make, kind, batch_size):
    """Odd sizes start at unaligned addresses, which would abort TensorFlow."""
    numbers = np.arange(batch_size * 3)
    text = ["é" * (number % 3) for number in numbers]
    source = pa.table({"small": numbers.astype("int8"), "x": numbers.astype("f4"), "text": text})
    steps = [each.to_dict() if kind == "numpy" else each for each, _ in make(source, batch_size)]
    for name in "small", "x":
        doubled = np.concatenate([host(step[name] + step[name]) for step in steps])
        assert np.array_equal(doubled, source[name].to_numpy() * 2)
    assert [row for step in steps for row in rows_of(step["text"])] == text


def test_vectors_from_a_table_are_tensors(make, data):
    vectors = np.arange(46, dtype="float32").reshape(23, 2)
    loader = make(data, 4, transforms=[EmbeddingOperator(vectors, "history", "vectors")])
    assert all_rows(loader, "vectors") == [[vectors[row].tolist()] * (row % 4) for row in range(23)]


@pytest.mark.heavy
@pytest.mark.parametrize("library", ["tensorflow", "jax"])
def test_vectors_in_bfloat16_cross_between_frameworks(make, dense, library):
    module, vectors = pytest.importorskip(library), np.arange(46.0).reshape(23, 2)
    cast = module.numpy.asarray if library == "jax" else module.cast
    lookup = EmbeddingOperator(cast(vectors, "bfloat16"))
    assert all_rows(make(dense, 4, transforms=[lookup]), "embeddings") == vectors.tolist()


def test_extras_reach_the_features_as_they_are(make, dense):
    note = object()
    loader = make(dense, 4, transforms=[lambda batch: Batch(batch, extras={"note": note})])
    assert next(loader)[0]["note"] is note


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_that_are_kept_are_never_reused(make, shuffle):
    loader = make(table(20_000), 1024, shuffle=shuffle, buffer_size="1MB")
    kept = list(loader)
    list(loader.epochs(2))
    assert sorted(ids(kept)) == list(range(20_000))


@pytest.mark.parametrize("kind", ["numpy", pytest.param("torch", marks=pytest.mark.heavy)])
@pytest.mark.filterwarnings("error")
def test_writing_to_a_batch_changes_nothing_else(make, kind):
    source = table()
    loader = make(Dataset(source, targets="label"), 4, lists="columns")
    host(loader.peek()[0]["id"])[:] = -1
    for expected in range(0, 23, 4):
        features, label = next(loader)
        assert rows_of(features["id"])[0] == expected
        assert rows_of(features["history"])[:2] == [[], [expected + 1]]
        for array in features["id"], features["history"].values, features["history"].offsets, label:
            host(array)[:] = -1
    assert ids(loader) == list(range(23))
    assert source == table()
