import datetime
import json
import pickle
import struct
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.storage.listing import natural_key
from tests.dataset.reading import ids, read, write
from tests.lakehouse import tables
from tests.lakehouse.tables import by_id, data_files, delete_positions

pytest.importorskip("pyiceberg")
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import BucketTransform, DayTransform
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


def test_the_former_fingerprint_names_the_files_that_a_filter_now_skips(table):
    """Release 0.1 knew a table without removed files as it knew their folder."""
    filters = [("id", ">=", 12)]
    dataset = pickle.loads(pickle.dumps(Dataset(table, filters=filters)))
    files = [file.file_path for file in data_files(table)]
    folder = Dataset(sorted(files, key=natural_key), "parquet", filters=filters)
    assert len(contents_of(dataset).source.files()) < len(files)
    assert contents_of(dataset).fingerprint.former() == contents_of(folder).fingerprint.former()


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


@pytest.mark.parametrize("spell_folders", ["true", "false"])
def test_a_filter_opens_only_the_files_that_can_match(catalog, spell_folders):
    paths = {"write.object-storage.enabled": "true"}
    paths["write.object-storage.partitioned-paths"] = spell_folders
    table = catalog.create_table("shop.hidden", events(0, 1).schema, properties=paths)
    with table.update_spec() as spec:
        spec.add_field("at", DayTransform()).add_field("country", BucketTransform(16))
    table.append(events(0, 6))
    cases = [
        ([("at", ">", datetime.datetime(2024, 1, 1, 12))], [1, 3, 5]),
        ([("at", "=", "2024-01-01"), ("country", "in", ["Fiji", "Peru"])], [4]),
        ([[("id", "<", 1)], [("at", "<", datetime.date(2000, 1, 1))]], [0]),
        ([("id", ">", 2**40)], []),
    ]
    for filters, expected in cases:
        dataset = Dataset(table, filters=filters)
        assert sorted(ids(dataset)) == expected
        assert len(contents_of(dataset).source.files()) == len(expected)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (("id", "<", 1.5), [0, 1]),
        (("id", "<", 2**70), [0, 1, 2]),
        (("country", "in", ["Fiji", None]), [1, 2]),
        (("country", "not in", ["Fiji"]), [0, 2]),
        (("country", ">", "G"), [0]),
        (("at", ">", 1704067200 * 10**6), [1]),
    ],
)
def test_no_file_is_skipped_that_has_a_row_which_passes(table, condition, expected):
    assert sorted(ids(Dataset(table, filters=[condition, ("id", "<", 3)]))) == expected


@pytest.mark.parametrize(
    "values", [[Decimal("1.10"), Decimal("2.25")], [datetime.date(2024, 1, 1), None]]
)
def test_identity_partitions_of_any_type_can_be_filtered(catalog, values):
    rows = pa.table({"id": [1, 2], "k": values})
    table = catalog.create_table("shop.keys", rows.schema)
    with table.update_spec() as spec:
        spec.add_identity("k")
    table.append(rows)
    dataset = Dataset(table, filters=[("k", "in", values[:1])])
    assert (ids(dataset), len(contents_of(dataset).source.files())) == ([1], 1)


def test_columns_are_matched_by_id_whatever_their_names(catalog):
    rows = pa.table({"id": [1], "user-id": [2], "1st": [3], "a b": [{"c d": 4}], "reused": [5]})
    table = catalog.create_table("shop.changed", rows.schema)
    table.append(rows)
    first = Dataset(table).version
    assert by_id(Dataset(table)) == rows.to_pylist()
    for old, new in ("user-id", "spare"), ("1st", "user-id"), ("spare", "1st"):
        with table.update_schema() as schema:
            schema.rename_column(old, new)
    with table.update_schema() as schema:
        schema.delete_column("reused").rename_column(("a b", "c d"), "e")
    with table.update_schema() as schema:
        schema.add_column("reused", LongType())
    found = read(Dataset(table, filters=[("1st", "=", 2)]))
    assert found == {"id": [1], "1st": [2], "user-id": [3], "a b.e": [4], "reused": [None]}
    assert ids(Dataset(table, version=first, filters=[("1st", "=", 3), ("reused", "=", 5)])) == [1]


def test_promoted_and_imported_columns_have_the_types_of_the_table(catalog, tmp_path):
    small = pa.struct({"n": pa.int32()})
    schema = pa.schema({"id": pa.int32(), "at": pa.timestamp("us"), "seen": pa.list_(small)})
    table = catalog.create_table("shop.promoted", schema)
    stored = schema.set(1, pa.field("at", pa.timestamp("ms")))
    rows = pa.table({"id": [1], "at": [1709251200000], "seen": [[{"n": 2}]]}, stored)
    table.add_files([f"file://{write(tmp_path / 'other.parquet', rows)}"])
    with table.update_schema() as change:
        change.update_column("id", LongType()).update_column("seen.n", LongType())
    dataset = Dataset(table, filters=[("id", "=", 1), ("at", ">=", "2024-03-01")])
    assert [column.dtype for column in dataset.schema] == ["int64"] * 3
    assert read(dataset) == {"id": [1], "at": [1709251200000000], "seen.n": [[2]]}


def test_older_rows_have_the_default_of_what_was_added_at_any_depth(catalog):
    rows = pa.table({"id": [1, 2], "u": [{"a": 1}, None], "ev": [[{"a": 1}, {"a": 2}], []]})
    table = catalog.create_table("shop.defaults", rows.schema)
    table.append(rows)
    with table.update_schema() as schema:
        for path in "b", ("u", "b"), ("ev", "b"):
            schema.add_column(path, LongType(), default_value=5)
    dataset = Dataset(table, columns=["b", "u.b", "ev.b"], filters=[("b", "=", 5)])
    assert read(dataset) == {"b": [5, 5], "u.b": [5, None], "ev.b": [[5, 5], []]}
    assert by_id(Dataset(table)) == by_id(table.scan().to_arrow())


def test_a_column_of_uuids_is_read_as_bytes(catalog):
    if not hasattr(pa, "uuid"):
        pytest.skip("this pyarrow has no type for them")
    key = uuid.UUID(int=7)
    rows = pa.table({"id": [1], "key": pa.array([key.bytes], pa.uuid())})
    table = catalog.create_table("shop.uuids", rows.schema)
    table.append(rows)
    assert read(Dataset(table)) == {"id": [1], "key": [key.bytes]}


@pytest.fixture
def unpartitioned(catalog):
    """A table, and the paths of its files of the ids from 0 and from 10."""
    small_groups = {"write.parquet.row-group-limit": "4"}
    table = catalog.create_table("shop.plain", events(0, 1).schema, properties=small_groups)
    table.append(events(0, 10))
    [first] = (file.file_path for file in data_files(table))
    table.append(events(10, 20))
    return table, first, *({file.file_path for file in data_files(table)} - {first})


def test_position_deletes_count_through_whole_files_and_may_overlap(unpartitioned):
    table, first, second = unpartitioned
    before = Dataset(table)
    delete_positions(table, [*((first, at) for at in (4, 5, 6, 7, 9)), (second, 0)])
    delete_positions(table, [(first, 9), (second, 8)])
    left = [0, 1, 2, 3, 8, *range(11, 18), 19]
    for source in table, table.metadata_location:
        assert sorted(ids(Dataset(source))) == left
    assert by_id(Dataset(table)) == by_id(table.scan().to_arrow())
    assert sorted(ids(Dataset(table, filters=[("id", "<", 12)]))) == left[:6]
    assert Dataset(table, version=before.version).num_rows == 20


def test_a_deletion_vector_in_a_puffin_file_is_applied(unpartitioned, tmp_path):
    table, first, _ = unpartitioned
    vector = tables.framed(tables.vector_bytes([0, 9]))
    blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    blob |= {"offset": 4, "length": len(vector), "properties": {"referenced-data-file": first}}
    footer = json.dumps({"blobs": [blob]}).encode()
    ending = footer + struct.pack("<ii", len(footer), 0)
    (path := tmp_path / "a.puffin").write_bytes(b"PFA1".join([b"", vector, ending, b""]))
    tables.commit_deletes(table, path, 2, format="PUFFIN")
    assert sorted(ids(Dataset(table))) == [*range(1, 9), *range(10, 20)]


def test_deletes_that_cannot_be_applied_are_refused(unpartitioned, tmp_path):
    table, first, _ = unpartitioned
    delete_positions(table, [(first, 10)])
    with pytest.raises(ValueError, match="which has 10 rows"):
        Dataset(table)
    tables.commit_deletes(
        table, write(tmp_path / "a.parquet", {"id": [1]}), 1, None, "EQUALITY_DELETES"
    )
    with pytest.raises(ValueError, match=r"equality deletes.*rewrite_data_files"):
        Dataset(table)


def test_an_empty_table_has_its_columns_and_no_version(catalog):
    table = catalog.create_table("shop.empty", events(0, 1).schema)
    assert (read(Dataset(table)), Dataset(table).version) == (events(0, 0).to_pydict(), None)
    with pytest.raises(ValueError, match="no snapshot 3"):
        Dataset(table, version=3)


@pytest.mark.parametrize("name", ["price", "seen.price"])
def test_a_column_renamed_after_add_files_is_found_by_its_old_name(catalog, tmp_path, name):
    rows = pa.table({"id": [1], "price": [2], "seen": [[{"price": 3}]]})
    table = catalog.create_table("shop.imported", rows.schema)
    table.add_files([f"file://{write(tmp_path / 'other.parquet', rows)}"])
    assert read(Dataset(table))["price"] == [2]
    with table.update_schema() as schema:
        schema.rename_column(name, "cost")
    assert by_id(Dataset(table)) == by_id(table.scan().to_arrow())
    assert read(Dataset(table))[name.replace("price", "cost")] in ([2], [[3]])


def test_tables_in_a_list_are_refused_with_the_way_to_join_them(table):
    for source in table, table.metadata_location:
        with pytest.raises(TypeError, match="make a Dataset of each"):
            Dataset([source, source])
    assert Dataset([Dataset(table), Dataset(table)]).num_rows == 36
