import datetime as dt
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["csv", "jsonl"])
def column(request, read):
    """Read cells as a column of either format; in JSON, what is not a literal is a string."""

    def literal(cell):
        try:
            json.loads(cell)
        except ValueError:
            return json.dumps(cell)
        return cell

    def column(cells, **options):
        if request.param == "csv":
            data = "id\tx\n" + "".join(f"0\t{cell}\n" for cell in cells)
        else:
            data = "".join(f'{{"x": {literal(cell)}}}\n' for cell in cells)
        return read(data, f"data.{request.param}", **options)["x"]

    return column


@pytest.mark.parametrize(
    ("cells", "type", "values"),
    [
        (["7"] * 1000 + ["2.5"], "double", [7] * 1000 + [2.5]),
        ([str(2**60 + 1), "null", "-3"], "int64", [2**60 + 1, None, -3]),
        (["1", "n/a", ""], "int64", [1, None, None]),
        (["1", str(2**64 - 1)], "uint64", [1, 2**64 - 1]),
        (["1e-3", "1E5", "-Infinity"], "double", [0.001, 1e5, -math.inf]),
        (["true", "false", "null"], "bool", [True, False, None]),
        (["12345678", "123e4567"], "string", ["12345678", "123e4567"]),
        (["NA", "US", " x "], "string", ["NA", "US", " x "]),
        (["2024-01-31"], "date32[day]", [dt.date(2024, 1, 31)]),
        (
            ["2024-01-31", "2024-01-31 10:00:00.5"],
            "timestamp[us]",
            [dt.datetime(2024, 1, 31), dt.datetime(2024, 1, 31, 10, 0, 0, 500000)],
        ),
        (
            ["2024-01-31T10:00:00+02:00"],
            "timestamp[us, tz=UTC]",
            [dt.datetime(2024, 1, 31, 8, tzinfo=dt.UTC)],
        ),
    ],
)
def test_the_type_holds_every_value(column, cells, type, values):
    result = column(cells)
    assert (str(result.type), result.to_pylist()) == (type, values)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([str(2**53 + 1), "2.5"], "would round 9007199254740993"),
        (["-1", str(2**63)], "no 64-bit type"),
        (["1", str(10**30)], "more digits"),
        (["1.5", "1.5e999"], "more digits"),
        (["1.5", "2.5", "#DIV/0!"], "#DIV/0!"),
        (["1,234", "5"], "decimal="),
    ],
)
def test_values_that_no_type_holds_are_text_only_on_request(column, cells, reason):
    with pytest.raises(ValueError, match=f"Column 'x' has no clear type: .*{reason}.*'string'"):
        column(cells)
    assert column(cells, dtypes={"x": "string"}).to_pylist() == cells


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["2.5 kg", "3 kg"], "not a plain number"),
        (["$12.5", "$3"], "give dtypes= a float type"),
        (["S", "38", "40"], "'S' in"),
        (["01/02/2024"], "order of day and month"),
        (["2024-01-31", "2024-02-30"], "2024-02-30"),
        (["2024-01-31 10:00", "2024-01-31 10:00Z"], "unlike"),
    ],
)
def test_cells_in_doubt_are_text_on_request_or_as_json_strings(read, cells, reason):
    data = "id\tx\n" + "".join(f"0\t{cell}\n" for cell in cells)
    with pytest.raises(ValueError, match=f"Column 'x' has no clear type: .*{reason}.*'string'"):
        read(data)
    assert read(data, dtypes={"x": "string"})["x"].to_pylist() == cells
    lines = "\n".join(json.dumps({"x": cell}) for cell in cells)
    assert read(lines, "data.jsonl")["x"].to_pylist() == cells


def test_a_late_value_in_a_later_block_counts(column, small_blocks):
    assert column(["1"] * 40 + ["2.5"]).to_pylist() == [1] * 40 + [2.5]


@pytest.mark.parametrize(
    ("cells", "dtype", "type", "values"),
    [
        (["007", "+8", "12.0", "NaN"], "int32", pa.int32(), [7, 8, 12, None]),
        (["1", "2"], str, pa.string(), ["1", "2"]),
        ([str(2**53 + 1), "2.5"], np.float64, pa.float64(), [2.0**53, 2.5]),
        (["null"], pa.int8(), pa.int8(), [None]),
    ],
)
def test_dtypes_settle_a_column(column, cells, dtype, type, values):
    result = column(cells, dtypes={"x": dtype})
    assert (result.type, result.to_pylist()) == (type, values)


@pytest.mark.parametrize("cell", ["2.5", "300", "many"])
def test_a_value_that_dtypes_cannot_hold_is_named(column, cell):
    with pytest.raises(ValueError, match=f"column 'x' holds '{cell}', which is not int8"):
        column(["1", cell, "3"], dtypes={"x": "int8"})


def test_decimal_says_what_separators_in_numbers_mean(read):
    data = "id\tx\n1\t1,234\n2\t5\n"
    assert read(data, decimal=",")["x"].to_pylist() == [1.234, 5]
    assert read(data, decimal=".")["x"].to_pylist() == [1234, 5]
    assert read("a;b\n1.234;2,5\n").to_pydict() == {"a": [1234], "b": [2.5]}
    with pytest.raises(ValueError, match=r"2\.5"):
        read("a;b\n1.234;1\n2.5;2\n", decimal=",")


def test_types_are_settled_over_all_files(convert):
    paths = convert({"a.csv": "x,y\n1,2\n", "b.csv": "", "c.csv": "y;x\n03;2.5\n", "d.csv": "x\n4"})
    assert [pq.ParquetFile(path).read().to_pydict() for path in paths] == [
        {"x": [1.0], "y": ["2"]},
        {"x": [], "y": []},
        {"x": [2.5], "y": ["03"]},
        {"x": [4.0]},
    ]
    assert {pq.read_schema(path).field("x").type for path in paths} == {pa.float64()}


@pytest.mark.parametrize(
    ("usual", "odd", "type"),
    [
        ("17", "07", "string"),
        ("-17", "-07", "string"),
        (str(2**63 - 1), str(2**63), "uint64"),
        (str(2**64 - 1), str(2**64), "string"),
        ("1.5e100", "1.5e400", "string"),
        ("2024-02-28", "2024-02-30", "string"),
        ("10000000000000000.01", "10000000000000000.00", "string"),
    ],
)
def test_one_odd_cell_among_many_of_its_form_counts(column, usual, odd, type):
    def type_of(cells):
        try:
            return str(column(cells).type)
        except ValueError as error:
            return "string" if "no clear type" in str(error) else error

    assert type_of([usual] * 5000) != type
    assert type_of([usual] * 5000 + [odd]) == type


def test_one_integer_that_a_float_would_round_counts_among_many(column):
    cells = ["0.5"] + [str(2**53)] * 500
    assert column(cells).type == pa.float64()
    with pytest.raises(ValueError, match="would round"):
        column([*cells, str(2**53 + 1)])


def test_null_values_are_null_in_every_type(column):
    with pytest.raises(ValueError, match=r"'—' .*null_values="):
        column(["2.5", "—", "4"])
    assert column(["2.5", "—", "4", "NA"], null_values=["—"]).to_pylist() == [2.5, None, 4, None]
    assert column(["a", "?", "NA"], null_values="?").to_pylist() == ["a", None, "NA"]
    assert column(["-998", "-999"] * 200, null_values="-999").to_pylist() == [-998, None] * 200


def test_null_values_can_differ_by_column(read):
    assert read("a,b\n0,0\n", null_values={"b": "0"}).to_pydict() == {"a": [0], "b": [None]}
    with pytest.raises(ValueError, match=r"null_values names \['c'\]"):
        read("a,b\n0,0\n", null_values={"c": "0"})


@pytest.mark.parametrize(
    ("cells", "type"),
    [(["68fd1e64", "00000010", "12345678", "1e5", "0xFF"], "int64"), (["1", "f" * 16], "uint64")],
)
def test_hexadecimal_ids_become_integers(column, cells, type):
    result = column([*cells, "", "NA"], hex_columns=("x",))
    assert result.to_pylist() == [*(int(cell, 16) for cell in cells), None, None]
    assert str(result.type) == type


@pytest.mark.parametrize("cell", ["-1", "xyz", "1" * 17])
def test_a_cell_that_is_not_hexadecimal_is_named(column, cell):
    with pytest.raises(ValueError, match=f"holds '{cell}', which is not a hexadecimal"):
        column(["ff", cell], hex_columns=("x",))


def test_leading_zeros_make_a_column_text(read):
    assert read("x\n12\n007\n")["x"].to_pylist() == ["12", "007"]


def test_a_column_of_nothing_but_missing_values_is_null(read):
    assert read("id,x\n1,NA\n2,NULL\n3,\n")["x"].type == pa.null()
    assert read("id,x\n1,NA\n", dtypes={"x": str})["x"].to_pylist() == ["NA"]


@pytest.mark.parametrize(
    ("format", "cells"),
    [
        (
            "%m/%d/%Y %I:%M:%S %p",
            ["11/13/2019 8:36:57 AM", "2/29/2020 12:00:30 AM", "3/1/2020 1:30:00 PM"],
        ),
        ("%y%m%d%H", ["14102100", "14103123"]),
        ("%d %b %Y %H:%M:%S.%f", ["01 Mar 2024 10:00:29.5", "31 Dec 2024 23:59:59.000001"]),
        ("%d.%m.%Y %H:%M %z", ["01.03.2024 00:30 +0200"]),
    ],
)
def test_times_are_read_in_a_given_format(column, format, cells):
    expected = [dt.datetime.strptime(cell, format) for cell in cells]
    assert column([*cells, "NA"], time_format={"x": format}).to_pylist() == [*expected, None]


def test_times_that_say_utc_are_instants(column):
    cells = ["2019-10-01 00:00:04 UTC", "2019-10-01 00:00:04.25 UTC"]
    assert column(cells, time_format={"x": "%Y-%m-%d %H:%M:%S.%f UTC"}).to_pylist() == [
        dt.datetime(2019, 10, 1, 0, 0, 4, micros, dt.UTC) for micros in (0, 250_000)
    ]
    with pytest.raises(ValueError, match="time_format="):
        column(cells, dtypes={"x": "datetime64[us]"})


@pytest.mark.parametrize("cell", ["02/30/2024", "13/01/2024", "01/02/24", "01/02/2024 x"])
def test_a_time_that_does_not_fit_its_format_is_named(column, cell):
    with pytest.raises(ValueError, match=f"holds '{cell}', which is not a time like"):
        column(["01/02/2024", cell], time_format={"x": "%m/%d/%Y"})


def test_digits_that_spell_a_date_do_not_become_a_moment_in_1970(column):
    with pytest.raises(ValueError, match=r"1970.*time_format="):
        column(["14102100"], dtypes={"x": "datetime64[us]"})
    assert column(["1700000000"], dtypes={"x": "datetime64[s]"}).to_pylist() == [1700000000]


def test_a_type_of_number_drops_one_currency_sign(column, small_blocks):
    number = {"dtypes": {"x": "float32"}}
    assert column(["$12.5", "-$3", "", "4 $"], **number).to_pylist() == [12.5, -3, None, 4]
    for cells, wrong in (["$1"] * 40 + ["€2"], "€2"), (["$1", "$"], "[$]"):
        with pytest.raises(ValueError, match=f"holds '{wrong}'"):
            column(cells, **number)


def test_a_currency_sign_goes_with_separated_thousands(read):
    prices = read("id\tx\n1\t$1,234.50\n", dtypes={"x": "float64"}, decimal=".")
    assert prices["x"].to_pylist() == [1234.5]
