import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader.sources.text import CellRules

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def lists(read):
    def lists(cells, sep=",", **options):
        file = io.StringIO()
        csv.writer(file).writerows([("id", "x"), *enumerate(cells)])
        return read(file.getvalue(), list_sep={"x": sep}, **options)["x"].to_pylist()

    return lists


@pytest.mark.parametrize("sep", [",", " ", "|"])
@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[np.int64(7), np.int64(8)]", [7, 8]),
        ("[np.float32(0.5), np.float64(nan)]", [0.5, np.nan]),
        ("[np.str_('a, b')]", ["a, b"]),
        ("[np.True_, False]", [True, False]),
        ("[7, null, 8]", [7, None, 8]),
        ("[None]", [None]),
        ("[7,8]", [7, 8]),
        ("[ 7  8\n  9]", [7, 8, 9]),
        ("[1.e+00 2.5e-01]", [1, 0.25]),
        ("['a' 'b c']", ["a", "b c"]),
        ("""['jazz', "rock'n roll"]""", ["jazz", "rock'n roll"]),
        ("['a, b', ' c', '', 'None', None]", ["a, b", " c", "", "None", None]),
        (r"[u'a', b'caf\xc3\xa9']", ["a", "café"]),
        ("(7, 8)", [7, 8]),
        ("('a',)", ["a"]),
        ("{7, 8}", [7, 8]),
        ("set()", []),
        ("()", []),
        ("array([7, 8], dtype=int32)", [7, 8]),
        ("array(['a', 'b'], dtype='<U1')", ["a", "b"]),
        ("tensor([7., 8.])", [7, 8]),
        ("tensor([7., 8.], grad_fn=<AddBackward0>)", [7, 8]),
        ("tf.Tensor([7 8], shape=(2,), dtype=int32)", [7, 8]),
        ("deque([7, 8], maxlen=5)", [7, 8]),
        ("dict_keys(['a', 'b'])", ["a", "b"]),
        ("DenseVector([7.0, 8.0])", [7, 8]),
        ("WrappedArray(7, 8)", [7, 8]),
        ("{7,NULL}", [7, None]),
        ("[0:1]={7,8}", [7, 8]),
        (" [7, 8] ", [7, 8]),
    ],
)
def test_a_printed_list_gives_its_items(lists, cell, items, sep):
    np.testing.assert_equal(lists([cell, "[]", "", "{}"], sep), [items, [], [], []])


@pytest.mark.parametrize(
    ("cell", "sep", "items"),
    [
        ("[jazz, folk]", ",", ["jazz", "folk"]),
        ("[hip hop]", ",", ["hip hop"]),
        ("[jazz folk]", " ", ["jazz", "folk"]),
        ("[rock'n roll, null, 80s, Up (2009)]", ",", ["rock'n roll", None, "80s", "Up (2009)"]),
        ("[7,, 8]", ",", [7, None, 8]),
        (r'{jazz,"hip, \"hop\"",NULL,"NULL"}', ",", ["jazz", 'hip, "hop"', None, "NULL"]),
        ("[7|8]", "|", [7, 8]),
        ("[Rec]|Alien", "|", ["[Rec]", "Alien"]),
        ("[Rec]|[Rec]", "|", ["[Rec]", "[Rec]"]),
        ("[Rec]", "|", ["[Rec]"]),
        ("[Rec], Up", ",", ["[Rec]", "Up"]),
        ("(no genres listed)", ",", ["(no genres listed)"]),
        ("(500) Days, Up (2009)", ",", ["(500) Days", "Up (2009)"]),
    ],
)
def test_only_a_cell_wholly_in_brackets_is_a_printed_list(lists, cell, sep, items):
    assert lists([cell], sep) == [items]


@pytest.mark.parametrize(
    ("cell", "sep"),
    [
        (str(np.arange(2000)), " "),
        (repr(np.arange(2000)), ","),
        ("['a' 'b' ... 'y' 'z']", " "),
        ("[[1, 2], [3]]", ","),
        ("[(1, 2), (3, 4)]", ","),
        ("[{'a': 1}]", ","),
        ("{'a': 1}", ","),
        ("(3,[2],[9.0])", ","),
        ("[Decimal('1.5')]", ","),
        ("[datetime.date(2024, 1, 31)]", ","),
        ("[<Movie object at 0x7f00>]", ","),
        ("['a, 'b']", ","),
        ("[jazz, folk]", "|"),
    ],
)
def test_a_printed_list_that_cannot_be_read_is_refused(lists, cell, sep):
    with pytest.raises(ValueError, match=r"data\.csv: column 'x' holds .* cannot be split safely"):
        lists([cell], sep)


@pytest.mark.parametrize("printer", [repr, ascii, json.dumps, lambda x: str(np.array(x, object))])
def test_any_words_survive_being_printed(lists, printer):
    generator = random.Random(0)
    parts = [*"'\"\\,[]{}() \n\té😀u", "None", "..."]

    def word():
        return "".join(generator.choices(parts, k=generator.randrange(5)))

    rows = [[word() for _ in range(generator.randrange(4))] for _ in range(500)]
    assert lists(list(map(printer, rows))) == rows


def test_a_missing_cell_among_lists_of_numbers_is_an_empty_list(lists):
    cells = ["\\N", "1,2", "NA", "3,NA", "", "4", "NULL"]
    assert lists(cells) == [[], [1, 2], [], [3, None], [], [4], []]
    assert lists(["\\N", "a,b"]) == [["\\N"], ["a", "b"]]
    assert lists(["\\N", "a,\\N"], null_values="\\N") == [[], ["a", None]]


def test_a_decimal_comma_is_not_a_gap_between_items(lists):
    assert lists(["[1,5|2]", "[2,5]"], "|", decimal=",") == [[1.5, 2], [2.5]]
    assert lists(["[1,5|None]"], "|", decimal=",") == [[1.5, None]]


def test_the_rules_of_a_column_work_without_a_file():
    rules = CellRules(list_sep="|", null_values=("-",), is_hex=True)
    cells = pa.array(["ff|10", "", "-", "\\N", None, "a|-"], pa.large_string())
    values = rules.convert(cells, pa.int64(), "x")
    assert values.to_pylist() == [[255, 16], [], [], [], [], [10, None]]
    with pytest.raises(ValueError, match="column 'x' holds 'fg'"):
        rules.convert(pa.array(["fg"]), pa.int64(), "x")


@pytest.mark.parametrize(
    "cell",
    [
        "range(0, 3)",
        "SparseVector(3, {2: 9.0})",
        "<tf.Tensor: shape=(2,), dtype=int32, numpy=array([7, 8], dtype=int32)>",
        "Ranking([7, 8], top=1)",
        "(jazz, folk)",
    ],
)
def test_a_printed_object_is_not_split_at_its_commas(lists, cell):
    with pytest.raises(ValueError, match="cannot be split safely"):
        lists([cell])
