import json
from pathlib import Path

import fsspec
import pytest

from merlin.loader import Dataset
from tests.dataset.reading import ids, write

LOGS = {"Delta": "_delta_log/x.json", "Iceberg": "metadata/v1.metadata.json", "Hudi": ".hoodie/x"}


@pytest.fixture(autouse=True)
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for id, name in enumerate(["day=1/a", "day=1/b", "day=2/c"]):
        write(Path(f"lake/c/{name}.parquet"), {"id": [id]})


def put(name, text=""):
    (path := Path("lake/c", name)).parent.mkdir(exist_ok=True)
    path.write_text(text)


def in_memory(tmp_path):
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        fsspec.filesystem("memory").pipe_file(str(file), file.read_bytes())
    return f"memory://{tmp_path}"


@pytest.mark.parametrize("table", LOGS)
def test_no_way_into_a_table_reads_its_files_as_plain_ones(tmp_path, table):
    put(LOGS[table])
    remote, files = in_memory(tmp_path), sorted(Path("lake").rglob("*.parquet"))
    Path("link").symlink_to("lake/c/day=1")
    Path("link.parquet").symlink_to(files[0])
    ways = ["lake", "lake/c", "lake/c/day=1", "lake/c/*/*.parquet", "lake/*/*/*.parquet"]
    ways += ["lake/**/*.parquet", *(f"{remote}/{way}" for way in ways), "link"]
    named = [files, Path("lake").glob("*/*/*.parquet"), "link.parquet", f"{remote}/{files[0]}"]
    for way, engine in [
        *((way, None) for way in ways + named),
        *((way, "parquet") for way in ways),
    ]:
        with pytest.raises(ValueError, match=f"{table} format.*removed.*engine='parquet'"):
            Dataset(way, engine)
    assert ids(Dataset(files, "parquet")) == [0, 1, 2]


def test_what_is_no_part_of_a_table_may_lie_in_or_beside_it():
    put(LOGS["Delta"])
    put("notes.csv", "id\n7\n")
    write(Path("lake/c/_exports/a.parquet"), {"id": [8]})
    write(Path("lake/d/a.parquet"), {"id": [9]})
    Path("lake/metadata").mkdir()
    Path("lake/metadata/a.parquet.metadata.json").touch()
    places = "lake/c/notes.csv", "lake/c/_exports", "lake/d"
    assert [ids(Dataset(place, cache_dir="cache")) for place in places] == [[7], [8], [9]]


@pytest.mark.parametrize("log", [*LOGS.values(), "_spark_metadata/0"])
def test_nothing_is_written_into_a_table(log):
    put(log)
    Path("link").symlink_to("lake/c")
    before = sorted(Path("lake").rglob("*"))
    for path in "lake/c", "lake/c/day=1", "lake/c/new/out", "lake/c/out.parquet", "link/day=2":
        with pytest.raises(ValueError, match=r"part of the table .*lake/c,.*outside"):
            Dataset({"id": [9]}).to_parquet(path, overwrite=True)
    assert sorted(Path("lake").rglob("*")) == before
    for path in "lake/c/_exports", "lake/d", "lake/d.parquet":
        assert ids(Dataset({"id": [9]}).to_parquet(path)) == [9]


def test_only_the_files_that_a_spark_stream_committed_are_rows(tmp_path):
    def batch(name, *files):
        entries = [{"path": f"s3://moved/{file}.parquet", "action": "add"} for file in files]
        put(f"_spark_metadata/{name}", "\n".join(["v1", *map(json.dumps, entries)]))

    batch("8", "day=1/b")  # It has expired, as the compaction shows.
    batch("9.compact", "day=1/a")
    batch("10", "day=2/c")
    batch(".11.tmp", "day=1/b")
    for way in "lake/c", "lake", "lake/*/*/*.parquet", f"{in_memory(tmp_path)}/lake":
        assert ids(Dataset(way)) == [0, 2]
    with pytest.raises(ValueError, match=r"b\.parquet .*Spark stream.*Pass the folder"):
        Dataset(Path("lake").rglob("*.parquet"))
    put("_spark_metadata/11", "v1\n{")
    with pytest.raises(ValueError, match="11 is damaged"):
        Dataset("lake/c")
