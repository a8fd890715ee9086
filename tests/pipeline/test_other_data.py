"""A state is refused by other data of the same shape, and by nothing that holds the same rows."""

import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from tests.pipeline.support import stored

IDS = np.arange(20)
SWAPPED = np.r_[IDS[:9], 10, 9, IDS[11:]]
PAIRS = {
    "floats": ({"x": IDS / 2}, {"x": IDS / 3}),
    "strings": ({"x": [f"a{row}" for row in IDS]}, {"x": [f"b{row}" for row in IDS]}),
    "unsigned": ({"x": IDS.astype("u4")}, {"x": IDS.astype("u4") + 1}),
    "times": ({"x": IDS.astype("M8[s]")}, {"x": SWAPPED.astype("M8[s]")}),
    "names": ({"x": IDS / 2}, {"y": IDS / 2}),
    "order": ({"x": IDS}, {"x": SWAPPED}),
}


def accepts(saved_from, other):
    try:
        LoaderBase(other, 4).load_state_dict(stored(LoaderBase(saved_from, 4)))
    except ValueError as error:
        if "saved from other data" not in str(error):
            raise
        return False
    return True


def write_orc(table, path):
    signed = [pa.int64() if kind == pa.uint32() else kind for kind in table.schema.types]
    table = table.cast(pa.schema(zip(table.column_names, signed, strict=True)))
    pytest.importorskip("pyarrow.orc").write_table(table, path)


WRITERS = {
    "parquet": pq.write_table,
    "csv": pyarrow.csv.write_csv,
    "arrow": pyarrow.feather.write_feather,
    "orc": write_orc,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_file_with_other_values_is_refused_and_a_copy_is_not(pair, suffix, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in "abc"]
    for columns, path in zip(PAIRS[pair], paths, strict=False):
        WRITERS[suffix](pa.table(columns), path)
    shutil.copy(paths[0], paths[2])
    first, other, copy = (Dataset(path, cache_dir=tmp_path / "cache") for path in paths)
    assert (accepts(first, other), accepts(first, copy)) == (False, True)


def test_files_that_changed_places_are_refused(tmp_path):
    paths = [tmp_path / f"{number}.parquet" for number in range(5)]
    for number, path in enumerate(paths):
        pq.write_table(pa.table({"x": IDS / 2 + number}), path)
    assert not accepts(Dataset(paths), Dataset([paths[at] for at in (0, 2, 1, 3, 4)]))


@pytest.mark.parametrize("changed", [slice(3, None, 10), slice(45_000, 55_000)])
def test_a_frame_with_a_tenth_of_its_rows_changed_is_refused(changed):
    values, others = np.zeros((2, 100_000))
    others[changed] = 1
    assert not accepts({"x": values}, {"x": others})


def test_a_dask_frame_in_another_order_is_refused():
    dask = pytest.importorskip("dask.dataframe")
    frames = (dask.from_pandas(pa.table({"x": x}).to_pandas(), 1) for x in (IDS, IDS, SWAPPED))
    first, same, other = map(Dataset, frames)
    assert (accepts(first, same), accepts(first, other)) == (True, False)


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data.split([0.5, 0.5])[0],
        lambda data: data.sample(0.5, weight="weight"),
        lambda data: data.with_history("x", "user", "time", 2),
        lambda data: data.sequences("user", "time"),
        lambda data: Dataset([data, Dataset({"user": [1], "time": [1], "x": [0.5]})]),
        lambda data: Workflow(["x"] >> ops.Normalize()).fit_transform(data),
    ],
)
def test_other_values_are_seen_through_a_view(view, tmp_path):
    for name, values in {"a": IDS, "b": SWAPPED}.items():
        table = pa.table({"user": IDS % 3, "time": IDS, "x": values / 2})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    paths = (tmp_path / f"{name}.parquet" for name in "aab")
    first, same, other = (view(Dataset(path, cache_dir=tmp_path / "cache")) for path in paths)
    assert (accepts(first, same), accepts(first, other)) == (True, False)


def test_how_the_same_rows_are_read_or_compressed_does_not_matter(tmp_path):
    table = pa.table({"id": IDS, "x": IDS / 2, "word": [f"a{row}" for row in IDS]})
    pq.write_table(table, parquet := tmp_path / "a.parquet")
    pq.write_table(table, again := tmp_path / "b.parquet", compression="gzip", use_dictionary=False)
    pyarrow.csv.write_csv(table, text := tmp_path / "a.csv")
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}.parquet", parquet.read_bytes())
    assert accepts(parquet, again)
    assert accepts(parquet, f"memory://{tmp_path.name}.parquet")
    for data in parquet, text, table:
        options = {"cache_dir": tmp_path / "cache"}
        narrow = Dataset(data, columns=["x"], dtypes={"x": "float32"}, **options)
        assert accepts(Dataset(data, **options), narrow)


def test_damage_in_a_column_that_is_not_read_does_not_stop_a_checkpoint(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"broken": IDS, "x": IDS}), path, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[40] ^= 0xFF
    path.write_bytes(content)
    assert accepts(Dataset(path, columns="x"), Dataset(path, columns="x"))
    with pytest.raises(OSError, match="CRC"):
        list(LoaderBase(path, 4))
