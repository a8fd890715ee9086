"""A new kind of data needs a class and one line to register it, and nothing else."""

import pyarrow as pa
import pyarrow.csv
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset import opening
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.source import FileSource
from merlin.loader.storage.formats import Format
from tests.dataset.reading import ids, read


class Tally(MemorySource, FileSource):
    """The format `TALLY` followed by CSV."""

    def __init__(self, file):
        self.file = file
        super().__init__(pyarrow.csv.read_csv(pa.BufferReader(file.read(5, file.size))))


@pytest.mark.parametrize(("name", "engine"), [("a.tally", None), ("a", None), ("a.x", "tally")])
def test_a_registered_format_gets_partitions_filters_and_splits(
    tmp_path, monkeypatch, name, engine
):
    format = Format("tally", ("tally",), (".tally",), (b"TALL\0",))
    monkeypatch.setitem(opening._FORMATS, format, lambda _: Tally)
    for day in 1, 2:
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / name).write_text(f"TALL\0id\n{day}0\n{day}1\n")
    dataset = Dataset(tmp_path, engine, filters=[("id", "!=", 11)])
    assert read(dataset) == {"id": [10, 20, 21], "day": [1, 2, 2]}
    assert sorted(row for part in dataset.split([0.5, 0.5]) for row in ids(part)) == [10, 20, 21]


def test_a_registered_class_is_read(monkeypatch):
    def open_range(rows):
        return MemorySource(pa.table({"id": rows}))

    monkeypatch.setitem(opening._OBJECTS, ("builtins", "range"), open_range)
    assert ids(Dataset([range(2), range(5, 7)])) == [0, 1, 5, 6]
