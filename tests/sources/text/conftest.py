import fsspec
import pyarrow.parquet as pq
import pytest

from merlin.loader.sources.text import TextOptions, convert_text
from merlin.loader.storage.file import File
from tests.sources.text.formats import text_format


@pytest.fixture
def convert(tmp_path):
    """Save files given as {name: contents}, and return the paths of their Parquet forms."""

    def convert(files, **options):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        paths = [str(tmp_path / name) for name in files]
        format = text_format(paths[0])
        found = [File.at(fsspec.filesystem("file"), path) for path in paths]
        return convert_text(found, format, TextOptions(**options), tmp_path / "cache")

    return convert


@pytest.fixture
def read(convert):
    """Return the table that one file's contents give."""

    def read(data, name="data.csv", **options):
        return pq.ParquetFile(convert({name: data}, **options)[0]).read()

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few hundred bytes span many blocks."""
    monkeypatch.setattr("merlin.loader.storage.text._CHUNK_BYTES", 16)
    monkeypatch.setattr("merlin.loader.sources.text.delimited.BLOCK_BYTES", 32)
    monkeypatch.setattr("merlin.loader.sources.text.delimited._BLOCK_BYTES_A_COLUMN", 1)
    monkeypatch.setattr("merlin.loader.sources.text.jsonl.BLOCK_BYTES", 32)
