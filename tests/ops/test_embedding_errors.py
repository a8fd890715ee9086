import numpy as np
import pytest

from merlin.loader import LoaderBase
from merlin.loader.ops import EmbeddingOperator
from tests.tables.reference import apply, dataset

TABLE = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embeddings": np.ones(3)}, r"2-D array.*\(3,\)"),
        ({"embeddings": np.array([["a"]])}, "2-D array of numbers"),
        ({"embeddings": np.ones((3, 2), complex)}, "2-D array of numbers"),
        ({"embeddings": {"a": 1}}, "got dict"),
        ({"embeddings": []}, "no shard"),
        ({"embeddings": [TABLE, np.ones((3, 4), np.float32)]}, "one type and one width"),
        ({"embeddings": [TABLE, np.ones((3, 2))]}, "one type and one width"),
        ({"id_lookup_table": [1, 2]}, "2 ids, but the table has 3 rows"),
        ({"id_lookup_table": [7, 2, 7]}, "id 7 twice, at rows 0 and 2"),
        ({"id_lookup_table": ["a", "b", "b"]}, "id 'b' twice"),
        ({"id_lookup_table": [1, None, 2]}, "no nulls"),
        ({"id_lookup_table": [1, 2, 2.5]}, "not whole"),
        ({"id_lookup_table": np.float32([1, 2, 2**24])}, "too large to be exact"),
        ({"id_lookup_table": np.ones((3, 1), int)}, "one id for each row"),
        ({"id_lookup_table": np.array([1j, 2j, 3j])}, "integers or strings"),
        ({"unknown_value": [1, 2, 3]}, "one number or 2"),
        ({"unknown_value": "mean"}, "one number or 2"),
        ({"embeddings": TABLE.astype("int8"), "unknown_value": 0.5}, "int8 can hold"),
        ({"embeddings": TABLE.astype("float16"), "unknown_value": 1e6}, "float16 can hold"),
        ({"combiner": "max"}, "sqrtn"),
        ({"on_unknown": "ignore"}, "raise"),
        ({"weights": "w"}, "needs a combiner"),
        ({"max_sequence_length": 0}, "max_sequence_length"),
        ({"max_sequence_length": 2, "combiner": "sum"}, "not both"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingOperator(**{"embeddings": TABLE} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "lookup_key="),
        ({"lookup_key": "missing"}, "missing"),
        ({"lookup_key": "name"}, "needs an id_lookup_table"),
        ({"lookup_key": "name", "id_lookup_table": [1, 2, 3]}, "holds strings, but"),
        ({"lookup_key": "item", "id_lookup_table": ["1", "2", "3"]}, "holds integers, but"),
        ({"lookup_key": "price"}, "'price' is float64.*dtypes="),
        ({"lookup_key": "item", "embedding_name": "price"}, "already a column 'price'"),
        ({"lookup_key": "item", "max_sequence_length": 2}, "one list of ids"),
        ({"lookup_key": "items", "combiner": "sum", "weights": "price"}, "shaped like"),
        ({"lookup_key": "item", "combiner": "sum", "weights": "name"}, "must be numbers"),
    ],
)
def test_wrong_columns_are_refused_when_the_loader_is_built(options, message):
    data = dataset(item=[1], items=[[1]], name=["a"], price=[1.0])
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        LoaderBase(data, 1, transforms=[EmbeddingOperator(TABLE, **options)])


@pytest.mark.parametrize("combiner", [None, "sum"])
@pytest.mark.parametrize("ids", [np.int64([0, 3]), np.int64([2**32]), np.uint64([2**64 - 1])])
def test_an_id_past_the_end_is_an_error(ids, combiner):
    operator = EmbeddingOperator(TABLE, combiner=combiner)
    with pytest.raises(IndexError, match=f"'id' has the id {ids[-1]}, but the table has 3 rows"):
        list(LoaderBase(dataset(id=ids), 2, transforms=[operator]))


def test_unknown_ids_can_be_an_error_that_lists_some():
    operator = EmbeddingOperator(TABLE, id_lookup_table=["a", "b", "c"], on_unknown="raise")
    assert apply(operator, id=["a", None]).to_list() == [[1, 1], [0, 0]]
    with pytest.raises(KeyError, match=r"'id'.*\['x', 'y'\]"):
        apply(operator, id=[["a", "x"], ["x", "y"]])


def test_each_id_needs_one_weight():
    operator = EmbeddingOperator(TABLE, combiner="sum", weights="w")
    with pytest.raises(ValueError, match=r"'w'.*differ in length"):
        apply(operator, id=[[0, 1], [2]], w=[[1.0], [1.0, 2.0]])


@pytest.mark.parametrize("mapped", [False, True])
def test_a_damaged_file_is_named(tmp_path, mapped):
    path = tmp_path / "table.npy"
    np.save(path, TABLE)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"table\.npy is not a whole"):
        EmbeddingOperator(path, mmap=mapped)


def test_files_are_never_unpickled(tmp_path):
    np.save(tmp_path / "ids.npy", np.array(["a", "b", "c"], object))
    with pytest.raises(ValueError, match=r"astype\(str\)"):
        EmbeddingOperator(TABLE, id_lookup_table=tmp_path / "ids.npy")


def test_a_file_in_column_order_is_not_silently_loaded_whole(tmp_path):
    np.save(tmp_path / "table.npy", np.asfortranarray(TABLE))
    with pytest.raises(ValueError, match="cannot be memory-mapped"):
        EmbeddingOperator(tmp_path / "table.npy", mmap=True)


@pytest.mark.parametrize("ids", [{"a": 0, "b": 1}, {"a", "b"}])
def test_ids_without_an_order_are_refused(ids):
    with pytest.raises(TypeError, match="in the order of their rows"):
        EmbeddingOperator(np.ones((2, 2)), id_lookup_table=ids)
