"""Our page decoder gives exactly what pyarrow gives, and leaves it whatever is odd."""

import json
import subprocess
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.kernels.parquet.codecs import zstd
from merlin.loader.pipeline import feed
from merlin.loader.sources.parquet import pages
from merlin.loader.sources.parquet.source import ParquetSource
from tests.dataset.reading import notes, read, write
from tests.sources.parquet.files import Readings, contents, pick, random_column, write_random


def left_to_pyarrow(dataset, fill_null=None):
    """The columns that our decoder leaves, having checked that the others are as pyarrow's."""
    readings, left = Readings(dataset, fill_null), set()
    for group in readings.groups:
        decoded = readings.ours([group])
        left.update(one.name for one in decoded.left)
        for name, column in decoded.columns.items():
            assert contents(column)[1][0] == readings.source.group_rows[group]
            if len(readings.source.read(group, [name])):  # pyarrow stops at an empty first page.
                assert contents(column) == contents(readings.pyarrows([group], name)), name
    return left


def epoch(dataset, shuffle=True):
    loader = LoaderBase(dataset, 97, shuffle, seed=3, buffer_size=3_000_000)
    return [{name: contents(one) for name, one in batch.items()} for batch, _ in loader]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_writers_options_the_values_are_pyarrows(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = write_random(rng, tmp_path / "a.parquet", pick(rng, 1, 8, 65, 700, 3000), 12)
    assert not left_to_pyarrow(Dataset(path), pick(rng, None, 1, "none"))


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_large_pages_and_wide_indices_are_decoded(tmp_path, compression, version):
    rng, rows = np.random.default_rng(0), 150_000
    columns = {
        "noise": rng.random(rows, np.float32),
        "counting": np.arange(rows),
        "cycle": np.arange(rows) % 9001 * 2.5,
        "short_cycle": (np.arange(rows) % 3).astype(np.int32),
    }
    for use_dictionary in True, False:
        options = {"data_page_version": version, "use_dictionary": use_dictionary}
        path = write(tmp_path / "a.parquet", columns, compression=compression, **options)
        assert not left_to_pyarrow(Dataset(path))


VIEWS = {
    "whole": lambda path: Dataset(path),
    "cached": lambda path: Dataset(path, cache="memory"),
    "filled": lambda path: Dataset(path, fill_null=1),
    "filter": lambda path: Dataset(path, filters=[("key", "<", 3)]),
    "rare filter": lambda path: Dataset(path, filters=[("key", "==", 0), ("part", "==", 1)]),
    "split": lambda path: Dataset(path).split([0.7, 0.3], seed=1)[1],
    "split of a filter": lambda path: Dataset(path, filters=[("key", ">", 3)]).split([0.5, 0.5])[0],
    "head": lambda path: Dataset(path).head(1000),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("protocol", "shuffle"), [("file", True), ("file", False), ("memory", True)]
)
def test_batches_are_the_same_with_either_decoder(tmp_path, monkeypatch, view, protocol, shuffle):
    rng, folder = np.random.default_rng(5), f"{protocol}://{tmp_path}/data"
    columns = {f"c{i}": random_column(rng, "", 1800)[1] for i in range(14)}
    table = pa.table(columns | {"key": rng.integers(0, 40, 1800)})
    for part in range(3):
        path = write(tmp_path / "a.parquet", table.slice(600 * part, 600), row_group_size=220)
        with fsspec.open(f"{folder}/part={part}/a.parquet", "wb") as file:
            file.write(path.read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr(ParquetSource, "read_stored", None)
        ours = epoch(VIEWS[view](folder), shuffle)
        patch.setattr(feed, "_BUNCH_ROWS", 0)  # Each group by itself, as if it were large.
        assert ours == epoch(VIEWS[view](folder), shuffle)
    monkeypatch.setenv("MERLIN_LOADER_DECODER", "pyarrow")
    monkeypatch.setattr(pages, "decode_groups", None)
    assert ours
    assert ours == epoch(VIEWS[view](folder), shuffle)


def test_groups_are_bunched_by_the_rows_that_are_decoded_not_by_those_kept(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", {"key": np.arange(1000) % 100}, row_group_size=100)
    decoded, decode = [], pages.decode_groups

    def counting(descriptor, chunks, sizes, *rest):
        decoded.append(sum(sizes))
        decode(descriptor, chunks, sizes, *rest)

    monkeypatch.setattr(pages, "decode_groups", counting)
    monkeypatch.setattr(feed, "_BUNCH_ROWS", 250)
    (batch, _), *_ = LoaderBase(Dataset(tmp_path, filters=[("key", "==", 5)]), 10)
    assert batch["key"].to_list() == [5] * 10
    assert decoded == [200] * 5


def test_without_zstandards_cffi_part_pyarrow_reads_those_columns(tmp_path, monkeypatch):
    columns = {"zstd": list(range(500)), "snappy": list(range(500))}
    pq.write_table(
        pa.table(columns), tmp_path / "a.parquet", compression={one: one for one in columns}
    )
    assert left_to_pyarrow(Dataset(tmp_path)) == set()
    monkeypatch.setitem(sys.modules, "zstandard.backend_cffi", None)
    zstd.cache_clear()
    try:
        assert left_to_pyarrow(Dataset(tmp_path)) == {"zstd"}
        shuffled = LoaderBase(tmp_path, 500, shuffle=True, buffer_size=4000)
        assert sorted(next(iter(shuffled))[0]["zstd"].to_list()) == columns["zstd"]
    finally:
        zstd.cache_clear()


def test_a_ragged_column_does_not_keep_a_dense_one_alive(tmp_path):
    dense = pa.FixedSizeListArray.from_arrays(np.zeros(100_000), 1000)
    path = write(tmp_path / "a.parquet", {"dense": dense, "ragged": [[1]] * 100})
    columns = Readings(Dataset(path), None).ours([0]).columns
    assert columns["ragged"].values.base.size < 10_000 < columns["dense"].values.nbytes


def test_other_columns_go_to_pyarrow_one_by_one(tmp_path):
    others = {
        "pair": pa.array([["a", "b"], ["c", "d"]], pa.list_(pa.string(), 2)),
        "sized": pa.array([b"ab", b"cd"], pa.binary(2)),
        "decimal": [Decimal("1.5"), Decimal("2.5")],
        "nested": [[[1], []], [[2, 3]]],
        "delta": [5, 6],
        "gzip": [7, 8],
        "narrowed": [9, 10],
    }
    path = write(
        tmp_path / "a.parquet",
        {"id": [1, 2], **others, "list": [[3], []]},
        use_dictionary=False,
        column_encoding={"delta": "DELTA_BINARY_PACKED"},
        compression={"gzip": "gzip", "id": "zstd"},
    )
    dataset = Dataset(path, dtypes={"narrowed": "int8"})
    assert left_to_pyarrow(dataset) == set(others)
    (batch, _), *_ = LoaderBase(dataset, 2)
    expected = {"id": [1, 2], **others, "decimal": [1.5, 2.5], "list": [[3], []]}
    expected |= {name: others[name].to_pylist() for name in ("pair", "sized")}
    assert [(name, one.to_list()) for name, one in batch.items()] == list(expected.items())


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_text_that_is_not_utf8_is_an_error_only_in_a_row_that_is_read(tmp_path, use_dictionary):
    text = pa.array([b"a", b"\xff", "é".encode()]).view(pa.string())
    columns, options = {"id": [0, 1, 2], "text": text}, {"write_statistics": False}
    path = write(tmp_path / "a.parquet", columns, use_dictionary=use_dictionary, **options)
    with pytest.raises(ValueError, match="not UTF-8"):
        list(LoaderBase(Dataset(path), 3))
    ((batch, _),) = LoaderBase(Dataset(path, filters=[("id", "!=", 1)]), 3)
    assert batch["text"].to_list() == ["a", "é"]


def test_a_runs_pool_has_only_the_runs_strings_and_each_once(tmp_path):
    words = [f"w{row // 10}" for row in range(1000)]
    path = write(tmp_path / "a.parquet", {"word": words, "lists": [[one] * 2 for one in words]})
    for column in Readings(Dataset(path)).ours([0], None, range(95, 120)).columns.values():
        assert column.pool.to_list() == ["", "w9", "w10", "w11"]


def test_lists_that_are_declared_dense_are_checked(tmp_path):
    def dense(lists):
        dataset = Dataset(write(tmp_path / "a.parquet", {"v": lists}))
        dataset.schema["v"] = dataset.schema["v"].with_shape((None, 2))
        return dataset

    assert not left_to_pyarrow(dense([[1, None], [3, 4]]))
    with pytest.raises(ValueError, match="Row 1 has a list of 1 values"):
        read(dense([[1, 2], [3], [4, 5, 6]]))


def test_a_fill_need_fit_only_where_there_are_nulls(tmp_path):
    path = write(tmp_path / "a.parquet", {"full": [1, 2], "holed": [1, None]})
    assert left_to_pyarrow(Dataset(path), 0.5) == {"holed"}
    with pytest.raises(ValueError, match=r"fill_null cannot be 0\.5"):
        list(LoaderBase(Dataset(path, fill_null=0.5), 2))


@pytest.mark.parametrize("column", [[1, 2, None], [[1], [2], [None]]])
def test_null_labels_are_refused_only_in_rows_that_are_kept(tmp_path, column):
    data = Dataset(write(tmp_path / "a.parquet", {"id": range(3), "x": column}), targets="x")
    assert len(list(LoaderBase(data.filter([("id", "<", 2)]), 9))) == 1
    with pytest.raises(ValueError, match="target 'x' has nulls"):
        list(LoaderBase(data.filter([("id", ">", 0)]), 9))


def test_a_wrong_checksum_is_an_error(tmp_path):
    options = {"write_page_checksum": True, "compression": None, "use_dictionary": False}
    path = write(tmp_path / "a.parquet", {"x": range(1000)}, **options)
    content = bytearray(path.read_bytes())
    content[4000] ^= 1
    path.write_bytes(content)
    with pytest.raises(OSError, match="CRC") as error:
        epoch(Dataset(path))
    assert "column 'x'" in notes(error)


def test_an_unknown_decoder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MERLIN_LOADER_DECODER", "arrow")
    with pytest.raises(ValueError, match="MERLIN_LOADER_DECODER must be"):
        LoaderBase(write(tmp_path / "a.parquet", {"x": [1]}), 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_damaged_files_are_declined_or_read_as_pyarrow_reads_them():
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.sources.parquet.fuzz", "1000"]
    counts = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert min(counts["chunks declined"], counts["chunks equal"]) > 300


@pytest.mark.heavy
@pytest.mark.parametrize("compression", ["uncompressed", "snappy", "zstd"])
def test_what_duckdb_and_polars_write_is_decoded(tmp_path, compression):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    rows = duckdb.sql(
        "SELECT i, nullif(i % 7, 3)::SMALLINT AS few, i / 3 AS x, i % 3 = 0 AS flag, "
        "CASE WHEN i % 9 > 0 THEN range(i % 5) END AS list FROM range(30000) t(i)"
    )
    rows.write_parquet(str(tmp_path / "duckdb.parquet"), compression=compression)
    polars.from_arrow(rows.arrow()).write_parquet(
        tmp_path / "polars.parquet", compression=compression
    )
    for path in tmp_path.iterdir():
        assert not left_to_pyarrow(Dataset(path))


def test_every_public_file_is_decoded_as_pyarrow_decodes_it(shared_data):
    decoded = 0
    for path in sorted(shared_data.rglob("*.parquet")):
        try:
            pq.ParquetFile(path).read()
        except OSError:  # There is nothing to compare with.
            continue
        dataset = Dataset(path, "parquet")
        decoded += len(dataset.schema) - len(left_to_pyarrow(dataset))
    assert decoded > 150
