from decimal import Decimal

import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import read, write


@pytest.fixture
def files(tmp_path):
    return lambda *tables: [write(tmp_path / f"{i}.parquet", one) for i, one in enumerate(tables)]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "dtype", "expected"),
    [
        (pa.array([1], pa.int32()), [2**40], "int64", [1, 2**40]),
        (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), "int16", [200, -1]),
        (pa.array([2**30 + 1], pa.int32()), pa.array([0.5], pa.float32()), "f8", [2**30 + 1, 0.5]),
        (
            pa.array([[1]], pa.list_(pa.int8())),
            pa.array([[2]], pa.large_list(pa.int64())),
            "i8",
            [[1], [2]],
        ),
        (pa.array([[1]], pa.list_(pa.int8(), 1)), [[2, 3]], "i8", [[1], [2, 3]]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), "O", ["a", "b"]),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us")), "i8", [1000, 1]),
        ([Decimal("1.5")], [Decimal("100")], "f8", [1.5, 100]),
        (pa.nulls(1), ["a"], "O", [None, "a"]),
        (pa.nulls(1), [[0.5]], "f8", [[], [0.5]]),
        ([[]], [[["a"]]], "O", [[], [["a"]]]),
    ],
)
def test_files_are_widened_without_loss(files, first, second, dtype, expected, step):
    dataset = Dataset(files({"x": first}, {"x": second})[::step])
    assert dataset.schema["x"].dtype == dtype
    assert read(dataset) == {"x": expected[::step]}


def test_columns_are_matched_by_name(files):
    assert read(Dataset(files({"a": [1], "b": [2]}, {"b": [4], "a": [3]}))) == {
        "a": [1, 3],
        "b": [2, 4],
    }


@pytest.mark.parametrize(
    ("second", "dtype", "expected"),
    [
        ([2.5], "float64", [1, 2.5]),
        (["b"], str, ["1", "b"]),
        (pa.array([2], pa.uint64()), "int64", [1, 2]),
    ],
)
def test_dtypes_settles_what_cannot_be_widened(files, second, dtype, expected):
    paths = files({"x": [1]}, {"x": second})
    with pytest.raises(ValueError, match=r"'x'.*int64 in .*0\.parquet but .*1\.parquet.*dtypes="):
        Dataset(paths)
    assert read(Dataset(paths, dtypes={"x": dtype})) == {"x": expected}


def test_a_list_in_one_file_and_a_number_in_another_is_an_error(files):
    with pytest.raises(ValueError, match=r"a list of int64 in .*1\.parquet"):
        Dataset(files({"x": [1]}, {"x": [[1]]}))


def test_a_missing_column_is_an_error_only_if_it_is_read(files):
    dataset = Dataset(files({"a": [1], "b": [2]}, {"a": [3]}))
    with pytest.raises(ValueError, match=r"'b'.* not in .*1\.parquet"):
        contents_of(dataset).reader(dataset.schema)
    dataset.schema = dataset.schema.select_by_name("a")
    assert read(dataset) == {"a": [1, 3]}


def test_a_column_that_later_files_added_needs_a_choice(files):
    paths = files({"a": [1]}, {"a": [3], "b": [4]})
    with pytest.raises(ValueError, match=r"columns \['b'\].*1\.parquet but not in .*columns="):
        Dataset(paths)
    assert read(Dataset(paths, columns="a")) == {"a": [1, 3]}


def test_the_types_of_an_empty_part_do_not_count(files):
    empty = {"x": pa.array([], pa.float64())}
    assert read(Dataset(files(empty, {"x": [2**60 + 1]}, empty))) == {"x": [2**60 + 1]}
