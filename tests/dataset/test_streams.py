"""Arrow streams in and out, and what printing shows."""

import datetime
import pickle
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.sources import memory, streams
from merlin.loader.sources.parquet import writer
from tests.dataset.reading import write

ROWS = 300
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "name": [None if row % 7 == 0 else f"name {row % 11}" for row in range(ROWS)],
        "seen": [list(range(row % 4)) for row in range(ROWS)],
        "at": pa.array(np.arange(ROWS), pa.timestamp("us", "UTC")),
        "user": [{"age": row % 90, "score": row / 8} for row in range(ROWS)],
    }
)


def arrow_stream(table):
    """Each batch has a dictionary of its own."""
    encoded = [
        batch.set_column(1, "name", batch["name"].dictionary_encode())
        for batch in table.to_batches(37)
    ]
    return pa.RecordBatchReader.from_batches(encoded[0].schema, encoded)


STREAMS = {
    "arrow": arrow_stream,
    "polars": lambda table: pytest.importorskip("polars").from_arrow(table).lazy(),
    "duckdb": lambda table: pytest.importorskip("duckdb").connect().from_arrow(table),
}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(streams, "_HELD_BYTES", 2000)
    monkeypatch.setattr(streams, "GROUP_ROWS", 50)
    monkeypatch.setattr(writer, "GROUP_ROWS", 24)
    monkeypatch.setattr(memory, "_GROUP_ROWS", 64)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("kind", STREAMS)
def test_a_large_stream_goes_through_the_cache_once(kind, tmp_path):
    first, second = (Dataset(STREAMS[kind](TABLE), cache_dir=tmp_path) for _ in range(2))
    assert len(list(tmp_path.glob("streams/*"))) == 1
    assert len(stored := pickle.dumps(first)) < TABLE.nbytes / 2
    assert pa.table(pickle.loads(stored)).to_pylist() == pa.table(second).to_pylist()
    assert pa.table(second).to_pylist() == TABLE.to_pylist()


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("kind", STREAMS)
def test_a_state_over_the_collected_rows_resumes_over_the_stream(kind, tmp_path):
    def loader(source):
        data = Dataset(source, columns=["id", "seen"], cache_dir=tmp_path)
        return LoaderBase(data, 16, shuffle=True, buffer_size=5000)

    collected, streamed = loader(TABLE), loader(STREAMS[kind](TABLE))
    next(collected)
    streamed.load_state_dict(collected.state_dict())
    left = [next(collected)[0]["id"].to_list() for _ in range(ROWS // 16)]
    assert [rows["id"].to_list() for rows, _ in streamed] == left


@pytest.mark.parametrize("kind", STREAMS)
def test_a_small_stream_stays_in_memory(kind, tmp_path):
    assert (
        pa.table(Dataset(STREAMS[kind](TABLE), cache_dir=tmp_path)).to_pylist() == TABLE.to_pylist()
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["polars", "duckdb"])
def test_an_empty_stream_keeps_its_columns(kind):
    data = Dataset(STREAMS[kind](TABLE[:0]))
    assert (data.num_rows, data.schema.column_names) == (0, Dataset(TABLE).schema.column_names)


@pytest.mark.usefixtures("little_memory")
def test_a_stream_that_fails_gives_its_error_and_leaves_nothing(tmp_path):
    def batches():
        yield from TABLE.to_batches(40)
        raise ValueError("the query failed")

    with pytest.raises(ValueError, match="the query failed"):
        Dataset(pa.RecordBatchReader.from_batches(TABLE.schema, batches()), cache_dir=tmp_path)
    assert not list(tmp_path.glob("streams/*"))


def test_polars_and_duckdb_read_a_data_set(tmp_path):
    polars, duckdb = pytest.importorskip("polars"), pytest.importorskip("duckdb")
    write(tmp_path / "day=3" / "a.parquet", TABLE, row_group_size=64)
    rows = Dataset(tmp_path, filters=[("id", ">=", 100)])
    expected = polars.from_arrow(TABLE[100:]).with_columns(day=3)
    assert polars.DataFrame(rows).to_dicts() == expected.to_dicts()
    for _ in range(2):  # Unlike a reader, it is not used up.
        found = duckdb.sql('SELECT count(*), count(name), sum("user".age), max(day) FROM rows')
        ages = expected["user"].struct["age"].sum()
        assert found.fetchall() == [(200, expected["name"].count(), ages, 3)]


def test_the_stream_reads_only_what_is_asked_for(tmp_path):
    for number in range(4):
        write(tmp_path / f"{number}.parquet", TABLE)
    reader = pa.RecordBatchReader.from_stream(Dataset(tmp_path, columns="id"))
    assert reader.read_next_batch().to_pydict() == {"id": list(range(ROWS))}
    (tmp_path / "3.parquet").write_bytes(b"gone")
    with pytest.raises(Exception, match=r"3\.parquet"):
        reader.read_all()


def test_printing_shows_the_columns_and_the_first_rows():
    columns = {"a": range(9), "b": [[0.5]] * 9, "day": [datetime.date(2024, 3, 1)] * 9}
    data = Dataset(columns, targets="a")
    title, names, kinds, *rows, more = str(data).splitlines()
    assert (title, names.split(), more) == (repr(data), ["a", "b", "day"], "...")
    assert kinds.split() == ["int64", "(target)", "list[float64]", "date32[day]"]
    assert [row.split() for row in rows] == [[str(a), "[0.5]", "'2024-03-01'"] for a in range(5)]
    assert len(str(data.head(7)).splitlines()) == 3 + 7
    assert str(data.head(0)).splitlines()[1].split() == ["a", "b", "day"]
    wide = Dataset({f"c{number}": [number] for number in range(14)})
    assert str(wide).splitlines()[-1] == "(2 not shown: 'c12', 'c13')"


def test_a_notebook_shows_text_as_text():
    shown = ElementTree.fromstring(Dataset({"<b>": ["<i>&"] * 1200})._repr_html_())
    assert [[cell.text for cell in row] for row in shown.iter("tr")] == [
        ["<b>"],
        ["string"],
        *[["'<i>&'"]] * 5,
    ]
    assert "1,200 rows" in shown.find("small").text
