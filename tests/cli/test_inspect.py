import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, Schema, Tags
from merlin.loader.dataset.inspection import advice, survey
from tests.dataset.reading import write


@pytest.fixture
def inspect(run):
    return lambda *words: json.loads(
        run("inspect", "--json", *words).out, parse_constant=pytest.fail
    )


def test_json_has_layout_columns_and_rows(inspect):
    columns = {
        "item": [2**60 + 1, None, 3],
        "history": [[1, None, 3], None, [4]],
        "score": [float("nan"), 0.5, None],
        "at": pa.array([1, None, 2], pa.timestamp("ns")),
        "user": [{"cash": Decimal("1.10")}, None, None],
    }
    write(Path("in/a.parquet"), columns, row_group_size=2)
    write(Path("in/b.parquet"), columns)
    facts = inspect("in")
    counts = {"rows": 6, "files": 2, "row_groups": 3, "largest_row_group": 3, "sampled_rows": 6}
    assert facts.items() >= counts.items()
    assert facts["advice"] == []
    assert [column["nulls"] for column in facts["columns"]] == [2, 4, 2, 2, 4]
    assert facts["columns"][1] == {
        "name": "history",
        "type": "int64",
        "dtype": "int64",
        "shape": [None, None],
        "tags": [],
        "nulls": 4,
        "list_lengths": {"min": 0, "mean": 4 / 3, "max": 3},
    }
    assert len(facts["first_rows"]) == 5
    assert facts["first_rows"][3] == {
        "item": 2**60 + 1,
        "history": [1, None, 3],
        "score": "nan",
        "at": "1970-01-01 00:00:00.000000001",
        "user.cash": "1.10",
    }


def test_the_table_lines_up_and_cannot_steer_the_terminal(run):
    write(Path("in/a.parquet"), {"名前": ["é\x9b", None], "ids\n": [[1, 2], []]})
    Schema([ColumnSchema("名前", [Tags.USER]), ColumnSchema("ids\n")]).save("in")
    assert run("inspect", "in").out.splitlines()[3:] == [
        r"column  type     nulls  lengths           tags  first rows",
        r'名前    string   1                        user  "é\x9b", null',
        r"ids\n   int64[]  0      0 to 2, mean 1.0        [1, 2], []",
    ]


def test_no_rows(run):
    write(Path("in.parquet"), {"ids": pa.array([], pa.list_(pa.int8()))})
    assert "0 rows and 1 column" in run("inspect", "in.parquet").out


def test_a_large_data_set_is_sampled_from_end_to_end(run, inspect, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 160)
    write(Path("in.parquet"), {"late": [1] * 1000 + [None] * 1000}, row_group_size=100)
    facts = inspect("in.parquet")
    assert (facts["sampled_rows"], facts["columns"][0]["nulls"]) == (160, 80)
    assert "a sample of 160 rows" in run("inspect", "in.parquet").out


@pytest.mark.parametrize(
    ("group_rows", "is_sorted", "cause", "flags"),
    [
        (200_000, False, "largest row group has 200,000 rows", []),
        (2000, False, "average only 2,000 rows", []),
        (10_000, True, "sorted or grouped by 'label',", ["--shuffle"]),
    ],
)
def test_advice_goes_once_it_is_taken(
    run, inspect, monkeypatch, group_rows, is_sorted, cause, flags
):
    monkeypatch.setattr(advice, "_BUFFER_BYTES", 600_000)
    labels = np.random.default_rng(0).integers(2, size=(2, 200_000), dtype=np.int16)
    columns = {"label": np.sort(labels[0]) if is_sorted else labels[0], "other": labels[1]}
    write(Path("in.parquet"), columns, row_group_size=group_rows)
    (text,) = inspect("in.parquet")["advice"]
    assert cause in text
    monkeypatch.setattr("merlin.loader.sources.parquet.writer.GROUP_ROWS", 20_000)
    run("convert", "in.parquet", "out", *flags)
    assert inspect("out")["advice"] == []


def test_a_column_that_one_file_lacks_is_explained(inspect):
    write(Path("in/a.parquet"), {"id": [1], "extra": [2]})
    write(Path("in/b.parquet"), {"id": [3]})
    facts = inspect("in")
    assert facts["first_rows"] == [{"id": 1}, {"id": 3}]
    assert all(word in facts["advice"][0] for word in ("'extra'", "b.parquet", "--columns"))


@pytest.mark.parametrize(
    ("name", "text", "advice", "flags"),
    [
        ("in.csv", "a\n2.5\n?\n4\n", "--null-values", ["--null-values", "?"]),
        ("in.csv", "t\n01/02/2024\n", "--time-format", ["--time-format", "t=%d/%m/%Y"]),
        ("in.csv", "a,b\n1,x\n2,y,z\n3,x\n", "--rest-in-last", ["--rest-in-last"]),
        ("in.csv", "a\nx\n\ny\n", "--no-skip-empty-rows", ["--no-skip-empty-rows"]),
        ("in.jsonl", '{"a":1}\n{"a":[1]}\n', "--dtypes 'a=string'", ["--dtypes", "a=string"]),
    ],
)
def test_a_remedy_is_a_flag_that_the_command_takes(run, name, text, advice, flags):
    Path(name).write_text(text)
    assert advice in run("inspect", name, status=1).err
    assert run("inspect", name, *flags).err == ""
