import datetime
import pickle

import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.io.dataset import contents_of
from tests.io.reading import ids, read, write

pytest.importorskip("pyiceberg")
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent
from pyiceberg.manifest import ManifestWriterV2 as ManifestWriter
from pyiceberg.transforms import DayTransform
from pyiceberg.typedef import Record
from pyiceberg.types import LongType


def events(start, stop):
    numbers = range(start, stop)
    return pa.table(
        {
            "id": numbers,
            "country": [["New Zealand", "Fiji", None][n % 3] for n in numbers],
            "at": [datetime.datetime(2024, 1, 1 + n % 2) for n in numbers],
        }
    )


@pytest.fixture
def catalog(tmp_path):
    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{tmp_path}")
    catalog.create_namespace("shop")
    yield catalog
    catalog.close()


@pytest.fixture
def table(catalog):
    table = catalog.create_table("shop.events", events(0, 1).schema)
    with table.update_spec() as spec:
        spec.add_identity("country").add_field("at", DayTransform())
    table.append(events(0, 12))
    table.append(events(12, 18))
    return table


def test_each_snapshot_has_the_rows_that_pyiceberg_reads(table):
    table.delete("id < 5")
    table.overwrite(events(100, 103), "id > 15")
    for snapshot in (one.snapshot_id for one in table.snapshots()):
        expected = table.scan(snapshot_id=snapshot).to_arrow().to_pydict()
        for source in table, table.metadata_location:
            dataset = pickle.loads(pickle.dumps(Dataset(source, version=snapshot)))
            found = read(dataset)
            assert (dataset.version, list(found)) == (snapshot, ["id", "country", "at"])
            pairs = (dict(zip(one["id"], one["country"], strict=True)) for one in (found, expected))
            assert (next(pairs), len(found["id"])) == (next(pairs), len(expected["id"]))
    assert Dataset(table).version == table.current_snapshot().snapshot_id


def test_a_data_set_keeps_its_snapshot(table):
    dataset = Dataset(table)
    table.delete("id < 9")
    assert sorted(ids(dataset)) == list(range(18))


def test_without_removed_files_order_and_fingerprint_are_those_of_the_folder(table):
    with pytest.warns(UserWarning, match=r"Iceberg.*removed.*metadata file"):
        folder = Dataset(table.location())
    assert ids(Dataset(table)) == ids(folder)
    assert contents_of(Dataset(table)).fingerprint() == contents_of(folder).fingerprint()


def test_filters_see_partition_values_and_not_the_names_of_folders(table):
    chosen = Dataset(table, filters=[("country", "=", "New Zealand")])
    assert sorted(ids(chosen)) == list(range(0, 18, 3))
    assert Dataset(table, filters=[("country", "is", None)]).num_rows == 6


def test_columns_and_partitions_may_change(table):
    with table.update_spec() as spec:
        spec.remove_field("at_day")
    with table.update_schema() as schema:
        schema.add_column("price", LongType())
    table.append(events(18, 19).append_column("price", pa.array([5])))
    found = read(Dataset(table))
    prices = dict(zip(found["id"], found["price"], strict=True))
    assert prices == dict.fromkeys(range(18)) | {18: 5}


def test_dropped_columns_go_and_renamed_ones_are_refused_by_name(catalog):
    rows = pa.table({"id": [1], "old": [2], "gone": [3], "reused": [4]})
    table = catalog.create_table("shop.changed", rows.schema)
    table.append(rows)
    with table.update_schema() as schema:
        schema.delete_column("gone")
    assert read(Dataset(table)) == {"id": [1], "old": [2], "reused": [4]}
    with table.update_schema() as schema:
        schema.rename_column("old", "new").delete_column("reused")
    with table.update_schema() as schema:
        schema.add_column("reused", LongType())
    with pytest.raises(ValueError, match="'new' was renamed from 'old'"):
        Dataset(table, columns="new")
    with pytest.raises(ValueError, match="'reused' took the name"):
        Dataset(table, columns="reused")
    assert ids(Dataset(table, columns="id")) == [1]


def test_delete_files_are_refused_by_name(catalog, tmp_path, monkeypatch):
    table = catalog.create_table("shop.deleted", events(0, 1).schema)
    table.append(events(0, 3))
    stored = next(iter(table.scan().plan_files())).file.file_path
    path = write(tmp_path / "deletes.parquet", {"file_path": [stored], "pos": [0]})
    deletes = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=str(path),
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    # pyiceberg reads manifests of delete files, but has no call that writes one.
    monkeypatch.setattr(ManifestWriter, "content", lambda _: ManifestContent.DELETES)
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    assert table.scan().to_arrow()["id"].to_pylist() == [1, 2]
    with pytest.raises(ValueError, match="delete files"):
        Dataset(table)


def test_an_empty_table_has_its_columns_and_no_version(catalog):
    table = catalog.create_table("shop.empty", events(0, 1).schema)
    assert (read(Dataset(table)), Dataset(table).version) == (events(0, 0).to_pydict(), None)
    with pytest.raises(ValueError, match="no snapshot 3"):
        Dataset(table, version=3)


@pytest.mark.parametrize("name", ["price", "seen.price"])
def test_a_column_renamed_after_add_files_is_refused_and_not_null(catalog, tmp_path, name):
    rows = pa.table({"id": [1], "price": [2], "seen": [[{"price": 3}]]})
    table = catalog.create_table("shop.imported", rows.schema)
    table.add_files([f"file://{write(tmp_path / 'other.parquet', rows)}"])
    assert read(Dataset(table))["price"] == [2]
    with table.update_schema() as schema:
        schema.rename_column(name, "cost")
    with pytest.raises(ValueError, match=f"cost' was renamed from '{name}'"):
        read(Dataset(table))
    assert ids(Dataset(table, columns="id")) == [1]


def test_tables_in_a_list_are_refused_with_the_way_to_join_them(table):
    for source in table, table.metadata_location:
        with pytest.raises(TypeError, match="make a Dataset of each"):
            Dataset([source, source])
    assert Dataset([Dataset(table), Dataset(table)]).num_rows == 36
