import datetime
import json
import pickle
import sys
import warnings

import fsspec
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.io.dataset import contents_of
from tests.io.reading import ids, read

deltalake = pytest.importorskip("deltalake")
COUNTRIES = ["NZ", "São Tomé/%20", None]


def append(path, start, stop, **options):
    numbers = range(start, stop)
    table = pa.table({"id": numbers, "country": [COUNTRIES[n % 3] for n in numbers]})
    deltalake.write_deltalake(path, table, mode="append", partition_by="country", **options)


def rows(columns):
    return sorted(zip(*(columns[name] for name in sorted(columns)), strict=True), key=repr)


def plain(path):
    with pytest.warns(UserWarning, match=r"Delta.*removed.*merlin-loader\[delta\]"):
        return Dataset(path, "parquet")


def add_to_log(path, action):
    version = deltalake.DeltaTable(path).version() + 1
    (path / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, action)))


@pytest.fixture
def path(tmp_path):
    append(tmp_path / "a table", 0, 30)
    append(tmp_path / "a table", 30, 40)
    return tmp_path / "a table"


def test_each_version_has_the_rows_that_deltalake_reads(path):
    deltalake.DeltaTable(path).delete("id % 4 = 0")
    deltalake.DeltaTable(path).update({"id": "id + 100"}, predicate="id < 10")
    deltalake.DeltaTable(path).optimize.compact()
    for version in range(5):
        table = deltalake.DeltaTable(path, version)
        expected = rows(table.to_pyarrow_table(engine="datafusion").to_pydict())
        for dataset in Dataset(path, version=version), Dataset(table):
            assert dataset.version == version
            assert rows(read(pickle.loads(pickle.dumps(dataset)))) == expected
    assert (Dataset(path).version, Dataset(path).num_rows) == (4, 30)
    assert plain(path).num_rows > 40


def test_a_job_outlives_a_compaction_and_resumes_on_its_version(path):
    dataset = Dataset(path, columns="id")
    whole = [batch["id"].to_list() for batch, _ in LoaderBase(dataset, 8, shuffle=True)]
    loader = LoaderBase(dataset, 8, shuffle=True)
    next(loader)
    state = loader.state_dict()
    deltalake.DeltaTable(path).delete("id < 20")
    deltalake.DeltaTable(path).optimize.compact()
    assert [next(loader)[0]["id"].to_list() for _ in whole[1:]] == whole[1:]
    resumed = LoaderBase(Dataset(path, columns="id", version=dataset.version), 8, shuffle=True)
    resumed.load_state_dict(state)
    assert [batch["id"].to_list() for batch, _ in resumed] == whole[1:]


def test_without_removed_files_order_and_fingerprint_are_those_of_the_folder(tmp_path):
    for day in 1, 2:
        keys = {"date": [datetime.date(2024, 1, day)], "at": [datetime.datetime(2024, 1, day)]}
        table = pa.table({"id": [day], "code": ["7"], **keys})
        deltalake.write_deltalake(tmp_path, table, mode="append", partition_by=["code", *keys])
    assert read(Dataset(tmp_path)) == read(plain(tmp_path))
    assert (
        contents_of(Dataset(tmp_path)).fingerprint() == contents_of(plain(tmp_path)).fingerprint()
    )


def test_partition_values_come_from_the_log_where_folders_lack_them(path):
    stored = next((path / "country=NZ").iterdir())
    (path / "copy.parquet").write_bytes(stored.read_bytes())
    add = {"path": "copy.parquet", "partitionValues": {"country": "FJ"}, "dataChange": True}
    add_to_log(path, [{"add": add | {"size": stored.stat().st_size, "modificationTime": 0}}])
    assert ids(Dataset(path, filters=[("country", "=", "FJ")])) == ids(Dataset(stored))


def test_a_column_added_later_is_null_in_older_files(path, tmp_path):
    newer = pa.table({"id": [40], "country": ["NZ"], "tags": [[7]], "price": [0.5]})
    deltalake.write_deltalake(path, newer, mode="append", schema_mode="merge")
    for dataset in Dataset(path), Dataset(path).to_parquet(tmp_path / "copy"):
        found = read(dataset)
        by_id = dict(zip(found["id"], zip(found["tags"], found["price"], strict=True), strict=True))
        assert by_id == dict.fromkeys(range(40), ([], None)) | {40: ([7], 0.5)}


def test_a_remote_table_is_read_from_its_checkpoints(path, tmp_path):
    for start in range(40, 44):
        append(path, start, start + 1)
        deltalake.DeltaTable(path).create_checkpoint()
    deltalake.DeltaTable(path).delete("id < 10")
    for file in filter(lambda one: one.is_file(), path.rglob("*")):
        fsspec.filesystem("memory").pipe_file(str(file), file.read_bytes())
    for version in None, 0, 3, 5:
        remote = Dataset(f"memory://{path}", version=version)
        assert read(remote) == read(Dataset(path, version=version))


def test_an_emptied_table_has_its_columns(path):
    deltalake.DeltaTable(path).delete()
    assert read(Dataset(path)) == {"id": [], "country": []}


def test_deletion_vectors_are_refused_by_name(tmp_path):
    append(tmp_path, 0, 3, configuration={"delta.enableDeletionVectors": "true"})
    assert sorted(ids(Dataset(tmp_path))) == [0, 1, 2]
    lines = (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    add = next(action["add"] for action in map(json.loads, lines) if "add" in action)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "sizeInBytes": 34, "cardinality": 1}
    removed = {"path": add["path"], "dataChange": True}
    add_to_log(tmp_path, [{"remove": removed}, {"add": add | {"deletionVector": vector}}])
    with pytest.raises(ValueError, match="deletion vectors"):
        Dataset(tmp_path)


def test_column_mapping_is_refused_by_name(tmp_path):
    append(tmp_path, 0, 3, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(ValueError, match="renamed columns"):
        Dataset(tmp_path)


def test_versions_that_cannot_be_read_are_explained(path):
    with pytest.raises(ValueError, match=r"version 7 .* 0 to 1"):
        Dataset(path, version=7)
    with pytest.raises(ValueError, match="version= is for"):
        Dataset(path / "country=NZ", version=0)
    deltalake.DeltaTable(path).delete("id < 5")
    deltalake.DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(FileNotFoundError, match="vacuumed"):
        Dataset(path, version=0)


def test_only_without_the_extra_is_there_a_warning(path, monkeypatch):
    with warnings.catch_warnings(action="error"):
        Dataset(path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.warns(UserWarning, match=r"merlin-loader\[delta\]"):
        assert Dataset(path).version is None


def test_a_negative_version_is_refused_with_those_that_exist(path):
    with pytest.raises(ValueError, match=r"version -1 .* versions 0 to"):
        Dataset(path, version=-1)
