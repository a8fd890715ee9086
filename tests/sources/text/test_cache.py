import threading

import fsspec
import pyarrow.parquet as pq
import pytest

from merlin.loader.sources.text import TextOptions, convert_text
from merlin.loader.storage.file import File


def group_sizes(path):
    metadata = pq.read_metadata(path)
    return [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]


def convert_path(path, cache_dir, protocol="file", **options):
    file = File.at(fsspec.filesystem(protocol), str(path))
    return convert_text([file], "csv", TextOptions(**options), cache_dir)[0]


def test_a_file_is_converted_once_for_each_set_of_options(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (source := tmp_path / "a.csv").write_text("x\n1\n")
    first = convert_path(source, None)
    written = first.stat().st_mtime_ns
    assert first.is_relative_to(tmp_path / "merlin-loader")
    assert convert_path(source, None).stat().st_mtime_ns == written
    assert pq.read_schema(convert_path(source, None, dtypes={"x": "int8"})).types == ["int8"]


@pytest.mark.parametrize("way", ["file", "link", "memory"])
def test_a_changed_file_is_converted_again(tmp_path, way):
    protocol = "memory" if way == "memory" else "file"
    path = target = tmp_path / "a.csv"
    if way == "link":
        (path := tmp_path / "link.csv").symlink_to(target)
    for value in (1, 2):
        fsspec.filesystem(protocol).pipe(str(target), f"x\n{value}\n".encode())
        converted = convert_path(path, tmp_path / "cache", protocol)
        assert pq.ParquetFile(converted).read().to_pydict() == {"x": [value]}


def test_a_refusal_is_repeated_from_the_cache(tmp_path):
    (source := tmp_path / "a.csv").write_text("x\n1\n2\n?\n")
    for _ in range(2):
        with pytest.raises(ValueError, match="no clear type"):
            convert_path(source, tmp_path)


def test_row_groups_have_a_fixed_size_and_keep_the_order(convert, capsys):
    (path,) = convert({"a.csv": "x\n" + "\n".join(map(str, range(140_000)))})
    assert group_sizes(path) == [65_536, 65_536, 8_928]
    assert pq.ParquetFile(path).read()["x"].to_pylist() == list(range(140_000))
    assert capsys.readouterr().err == ""


def test_a_full_disk_ends_the_thread_that_writes(convert, small_blocks, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("merlin.loader.sources.parquet.writer.TEXT_GROUP_ROWS", 10)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail)
    before = set(threading.enumerate())
    with pytest.raises((OSError, ValueError), match="No space") as held:
        convert({"a.csv": "x\n" + "1\n" * 1000})
    started = set(threading.enumerate()) - before
    assert not [thread for thread in started if thread.name.startswith("merlin")], held


def test_long_rows_make_smaller_groups(convert, small_blocks, monkeypatch):
    monkeypatch.setattr("merlin.loader.sources.parquet.writer.TEXT_GROUP_BYTES", 1000)
    (path,) = convert({"a.csv": "x\n" + ("w" * 127 + "\n") * 20})
    assert group_sizes(path) == [8, 8, 4]


def test_a_large_file_shows_progress(convert, capsys, monkeypatch):
    monkeypatch.setattr("merlin.loader.storage.cache.QUIET_BYTES", 1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    convert({"a.csv": "x\n1\n"})
    assert "Converting a.csv: 100%" in capsys.readouterr().err


def test_a_type_that_changes_and_changes_back_loses_no_rows(read, small_blocks):
    # Without values a column has no type, then int64, then float64.
    data = "id,x\n" + "1,\n" * 40 + "1,7\n" * 40 + "1,2.5\n"
    assert read(data)["x"].to_pylist() == [None] * 40 + [7] * 40 + [2.5]


def test_strings_are_stored_as_pyarrow_stores_them_by_default(convert, tmp_path):
    # Their sizes decide a loader's windows, and so the rows under a saved state.
    lines = (f'{{"n": {n}, "id": "w{n}", "seen": [{{"a.b": "w{n}"}}]}}\n' for n in range(500))
    (path,) = convert({"a.jsonl": "".join(lines)})
    pq.write_table(pq.ParquetFile(path).read(), tmp_path / "default.parquet")
    ours, default = (
        pq.read_metadata(one).row_group(0) for one in (path, tmp_path / "default.parquet")
    )
    for column in 1, 2:
        assert (
            ours.column(column).total_uncompressed_size
            == default.column(column).total_uncompressed_size
        )
    assert not ours.column(0).has_dictionary_page
