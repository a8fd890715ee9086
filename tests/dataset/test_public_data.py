"""Files that other tools wrote, against pyarrow's values and their published ones."""

import csv
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Schema, Tags
from tests.dataset.reading import read

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Column ")]


def flattened(name, kind, rows, depth=0):
    """The type rules once more, on Python values that lie inside `depth` levels of lists."""

    def each(function, values=rows, levels=depth):
        return [each(function, one, levels - 1) if levels else function(one) for one in values]

    if pa.types.is_struct(kind):
        for member in kind:
            values = each(lambda one, key=member.name: one and one[key])
            yield from flattened(f"{name}.{member.name}", member.type, values, depth)
    elif pa.types.is_map(kind):
        entry = pa.struct({"key": kind.key_type, "value": kind.item_type})
        entries = each(lambda pairs: [{"key": key, "value": value} for key, value in pairs or []])
        yield from flattened(name, entry, entries, depth + 1)
    elif kind.num_fields:
        yield from flattened(name, kind.value_type, each(lambda one: one or []), depth + 1)
    else:
        number = int if getattr(kind, "scale", None) == 0 else float
        yield name, each(lambda one: number(one) if isinstance(one, Decimal | np.float16) else one)


def without_times(kind):
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(without_times(member.type)) for member in kind])
    return pa.type_for_alias(f"int{kind.bit_width}") if pa.types.is_temporal(kind) else kind


def expected_of(table):
    expected = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = without_times(column.type)
        rows = (column if kind == column.type else column.cast(kind)).to_pylist()
        expected.update(flattened(name, kind, rows))
    return {name: rows for name, rows in expected.items() if not name.startswith("__")}


def test_every_parquet_file_has_pyarrows_values(shared_data):
    paths = sorted(shared_data.rglob("*.parquet"))
    assert len(paths) > 50
    for path in paths:
        try:
            expected = expected_of(pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read())
        except OSError:
            assert int(pa.__version__.split(".")[0]) < 20, path  # The file is newer than pyarrow.
            continue
        found = read(Dataset(path, "parquet", schema=Schema(list(expected))), 1000)
        same = repr(found) == repr(expected)
        assert same, path


def test_published_values_are_matched(shared_data):
    paths = sorted(shared_data.glob("parquet-testing/*_expect.csv"))
    assert paths
    for path in paths:
        columns = read(Dataset(str(path).replace("_expect.csv", ".parquet")), 1000).values()
        found = [
            ["" if one is None else str(one) for one in row] for row in zip(*columns, strict=True)
        ]
        assert found == list(csv.reader(path.read_text().splitlines()))[1:], path


def test_sparks_folders_are_read_whole(shared_data):
    folders = [mark.parent for mark in shared_data.glob("spark/**/_SUCCESS")]
    assert folders
    for folder in folders:
        assert read(Dataset(folder)) == expected_of(
            pq.read_table(folder, coerce_int96_timestamp_unit="us")
        ), folder


def test_merlins_folders_bring_their_tags(shared_data):
    pytest.importorskip("tensorflow_metadata")
    paths = list(shared_data.glob("merlin/**/data.parquet"))
    assert paths
    for path in paths:
        dataset = Dataset(path)
        assert dataset.schema.select_by_tag(Tags.CATEGORICAL).column_names, path
        expected = expected_of(pq.read_table(path))
        same = all(repr(rows) == repr(expected[name]) for name, rows in read(dataset, 1000).items())
        assert same, path


def test_text_files_have_their_known_values(shared_data, tmp_path):
    folder = shared_data / "movielens-small"
    ratings = read(Dataset(folder / "ratings.csv", cache_dir=tmp_path), 50_000)
    assert (sum(ratings["rating"]), sum(ratings["movieId"])) == (353_083, 1_959_777_479)
    for name, rows in ("movies", 9_742), ("links", 9_742), ("tags", 3_683):
        assert (
            len(read(Dataset(folder / f"{name}.csv", cache_dir=tmp_path), 5000)["movieId"]) == rows
        )
    path = shared_data / "otto" / "train.jsonl"
    sessions = [json.loads(line)["events"] for line in path.read_text().splitlines()]
    found = read(Dataset(path, cache_dir=tmp_path))["events.aid"]
    assert found == [[event["aid"] for event in events] for events in sessions]
