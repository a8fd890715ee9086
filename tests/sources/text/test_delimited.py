import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from merlin.loader.arrow.fields import MAX_COLUMNS
from merlin.loader.sources.text import TextOptions
from tests.sources.text.formats import text_format

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'id,name,price\n1,Café,2.5\n2,"Smith, J",1234.5\n3,x,\n'
VALUES = {"id": [1, 2, 3], "name": ["Café", "Smith, J", "x"], "price": [2.5, 1234.5, None]}
SEMICOLONS = "id;name;price\n1;Café;2.5\n2;Smith, J;1234.5\n3;x;\n"


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), CLEAN)
    return file.getvalue()


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "two returns": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "double colons": SEMICOLONS.replace(";", "::"),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "padded": 'id, name, price\n1, Café, 2.5\n2, "Smith, J", 1234.5\n3, x, \n',
    "padded outside quotes": 'id, name, price\n1, Café, 2.5\n2,"Smith, J", 1234.5\n3, x,\n',
    "all quoted": '"id","name","price"\n"1","Café","2.5"\n"2","Smith, J","1234.5"\n"3","x",""\n',
    "decimal commas": SEMICOLONS.replace("2.5", "2,5").replace("1234.5", "1.234,5"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "gzip in two members": gzip.compress(CLEAN[:9].encode()) + gzip.compress(CLEAN[9:].encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped("data.csv", "__MACOSX/._data.csv"),
}


@pytest.mark.parametrize("way", SAME)
def test_a_file_saved_another_way_gives_the_same_values(read, way):
    assert read(SAME[way]).to_pydict() == VALUES


@pytest.mark.parametrize(
    ("title", "lines"),
    [("Sales report\n\n", 2), ("Sales report,,\n", 1), ("Exported,2024-01-01\nBy,me\n\n", 3)],
)
def test_a_title_is_left_out_only_on_request(read, title, lines):
    with pytest.raises(ValueError, match=f"title. Pass skip_rows={lines} "):
        read(title + CLEAN)
    assert read(title + CLEAN, skip_rows=lines).to_pydict() == VALUES


@pytest.mark.parametrize("sep", [",", "\t", "::"])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_row_of_only_separators_is_a_row_of_nulls(read, sep, blank):
    data = f",\n1,2\n,\n{blank}3,4\n,\n".replace(",", sep)
    assert read(f"a{sep}b\n{data}")["a"].to_pylist() == [None, 1, None, 3, None]
    assert read(data, names=["a", "b"])["a"].to_pylist() == [None, 1, None, 3, None]
    assert read(data, names=["a", "b"], skip_empty_rows=True)["a"].to_pylist() == [1, 3]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("values", [[1, None, 3], [None, 1, 3], [1, 3, None]])
def test_a_blank_line_in_one_column_may_be_a_null(read, end, values):
    data = "".join(f"{value or ''}{end}" for value in ["rating", *values])
    with pytest.raises(ValueError, match=f"line {values.index(None) + 2} is blank"):
        read(data)
    assert read(data, skip_empty_rows=False)["rating"].to_pylist() == values
    assert read(data, skip_empty_rows=True)["rating"].to_pylist() == [1, 3]
    assert read(f'a{end}""{end}"x{end}{end}y"{end}')["a"].to_pylist() == [None, f"x{end}{end}y"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_lone_carriage_return_is_text_where_lines_end_otherwise(read, small_blocks, end):
    texts = ["a\rb", "c", "\rd\r\re,f".replace(",", " ")] * 9
    assert read(end.join(["text", *texts]))["text"].to_pylist() == texts
    assert (
        read(end.join(["id,text", *(f"1,{text}" for text in texts)]))["text"].to_pylist() == texts
    )


def test_lines_may_end_in_returns_around_cells_of_several_lines(read):
    assert read('id,text\r1,"a\nb\nc\nd\ne"\r2,f\r')["text"].to_pylist() == ["a\nb\nc\nd\ne", "f"]


def test_the_last_column_takes_the_rest_of_the_line_on_request(read):
    titles, names = "1,2003,Planet\n2,2001,Me, Myself\n3,1999,Up\n", ["id", "year", "title"]
    for data, options in (titles, {"names": names}), ("id,year,title\n" + titles, {}):
        with pytest.raises(ValueError, match="rest_in_last=True"):
            read(data, **options)
        found = read(data, rest_in_last=True, **options)
        assert found["title"].to_pylist() == ["Planet", "Me, Myself", "Up"]
    with pytest.raises(ValueError, match='quote=""'):
        read(titles + '4,1999,"Up, up"\n', names=names, rest_in_last=True)
    with pytest.raises(ValueError, match="'4' has too few cells"):
        read(titles + "4\n", names=names, rest_in_last=True)


def test_a_user_may_be_followed_by_any_number_of_items(read):
    data = "1 10 11 12\n2 13 \n3\n\n4 14 15 16\n"
    options = {"names": ["user", "items"], "sep": " ", "list_sep": {"items": " "}}
    with pytest.raises(ValueError, match="rest_in_last=True"):
        read(data, **options)
    assert read(data, rest_in_last=True, **options).to_pydict() == {
        "user": [1, 2, 3, 4],
        "items": [[10, 11, 12], [13], [], [14, 15, 16]],
    }


@pytest.mark.parametrize(
    ("data", "message", "remedy", "values"),
    [
        ("1,2\n3,4\n", "looks like data", {"names": ["a", "b"]}, {"a": [1, 3], "b": [2, 4]}),
        ("a,b\n1,2\n,\n,\n", "skip_empty_rows=", {"skip_empty_rows": True}, {"a": [1], "b": [2]}),
        ("a,b\n,\n,\n", "=False", {"skip_empty_rows": False}, {"a": [None] * 2, "b": [None] * 2}),
        ("1,x\n", "header=False", {"header": False}, {"column_0": [1], "column_1": ["x"]}),
        ("land,2020\nx,4\n", "header=True", {"header": True}, {"land": ["x"], "2020": [4]}),
        ("a;b,c\nx;y,z\n", 'sep=";"', {"sep": ";"}, {"a": ["x"], "b,c": ["y,z"]}),
        ("a\n电影\n".encode("gbk"), "encoding=", {"encoding": "gbk"}, {"a": ["电影"]}),
        ('a\tb\n1\t"Al" Y\n', 'line 2 .*quote=""', {"quote": ""}, {"a": [1], "b": ['"Al" Y']}),
        ('a\n"x \\"y\\" \\\\"\n', "Spark", {"escape": "\\"}, {"a": ['x "y" \\']}),
        ('a,b\n1,"x\n2,y\n', "not close", {"quote": ""}, {"a": [1, 2], "b": ['"x', "y"]}),
        (
            "a,a\n1,2\n",
            "2 columns 'a'",
            {"names": ["a", "b"], "header": True},
            {"a": [1], "b": [2]},
        ),
        (
            "a,b\nkg,m\n1,2\n3,4\n",
            "units",
            {"names": ["a", "b"], "skip_rows": 2},
            {"a": [1, 3], "b": [2, 4]},
        ),
    ],
)
def test_an_ambiguous_file_is_refused_with_a_remedy_that_works(read, data, message, remedy, values):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read(data)
    assert read(data, **remedy).to_pydict() == values


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("a,b\n1,2\n\n3,4\n5\n6,7\n", {}, r"line 5 \('5'\) has 1 cells, not 2"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3 .* has 3 cells"),
        ("", {}, "it is empty"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], {}, "cut short"),
        (SAME["zstd"][:-5], {}, "cut short"),
        (zipped("a.csv", "b.csv"), {}, "holds 2 files"),
        (zipped("[Content_Types].xml"), {}, "Excel"),
        ("a\né\n".encode() + b"\xe9\n", {}, "line 3 is not UTF-8"),
        ('{"a": 1}\n', {}, "jsonl"),
        ("1,2\n", {"names": ["a", "b", "c"]}, "2 columns but names= has 3"),
        ("x,y\n1,2\n", {"names": ["a", "b"]}, "looks like a header"),
        ("a b\n1 2\n", {"sep": r"\s+"}, "not a pattern"),
        (CLEAN, {"list_sep": {"nmae": "|"}}, "nmae"),
        (",".join(f"c{n}" for n in range(MAX_COLUMNS + 1)), {}, "more than 20,000 columns"),
    ],
    ids=range(14),
)
def test_a_broken_file_is_refused_and_leaves_nothing(read, tmp_path, data, options, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read(data, **options)
    assert [path for path in (tmp_path / "cache/text").iterdir() if path.is_dir()] == []


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("merlin.loader.storage.text.MAX_LINE_BYTES", 1000)
    with pytest.raises(ValueError, match=r"line 2 .* longer than the limit"):
        read("a\n" + "x" * 2000)


def test_raw_criteo(read):
    data = "0\t\t-1\t68fd1e64\t\n1\t5\t\t123e4567\t\n0\t\t\t\t\n0\t2\t7\t00123456\t\n"
    assert read(data, "day_0.tsv", names=["label", "I1", "I2", "C1", "C2"]).to_pydict() == {
        "label": [0, 1, 0, 0],
        "I1": [None, 5, None, 2],
        "I2": [-1, None, None, 7],
        "C1": ["68fd1e64", "123e4567", None, "00123456"],
        "C2": [None] * 4,
    }


def test_movielens_with_double_colons(read):
    data = '1::Misérables, Les::Drama|War\n2::"Great" Cats: 2::\n'.encode("latin-1")
    options = {"names": ["id", "title", "genres"], "list_sep": {"genres": "|"}}
    assert read(data, "movies.dat", encoding="latin-1", **options).to_pydict() == {
        "id": [1, 2],
        "title": ["Misérables, Les", '"Great" Cats: 2'],
        "genres": [["Drama", "War"], []],
    }


@pytest.mark.parametrize(
    ("cells", "sep"),
    [("1|2\n2,\n3,3", "|"), ('"[1, 2]"\n2,[]\n3,[3]', ","), ("[ 1  2]\n2,[]\n3,3 ", " ")],
)
def test_list_cells(read, cells, sep):
    assert read(f"id,x\n1,{cells}\n", list_sep={"x": sep})["x"].to_pylist() == [[1, 2], [], [3]]


def test_headers_as_pandas_writes_them(read):
    assert read(",a\n0,5\n1,6\n").to_pydict() == {"column_0": [0, 1], "a": [5, 6]}
    assert read("id,0,1\n7,0.5,1.5\n").column_names == ["id", "0", "1"]
    assert read("a,b\n").to_pydict() == {"a": [], "b": []}
    assert read("A,b\n1,2\n", names=["a", "b"]).to_pydict() == {"a": [1], "b": [2]}


@pytest.mark.parametrize("sep", [",", "\t", ";"])
def test_awkward_text_survives_block_boundaries(read, small_blocks, sep):
    generator = random.Random(sep)
    parts = ['"', "\n", "\r\n", "\n \n", ",", "\t", ";", " ", "é", "x"]
    texts = ["".join(generator.choices(parts, k=generator.randint(1, 12))) for _ in range(60)]
    file = io.StringIO()
    csv.writer(file, delimiter=sep).writerows([("id", "text"), *enumerate(texts)])
    assert read(file.getvalue()).to_pydict() == {"id": list(range(60)), "text": texts}


def test_line_numbers_count_across_blocks(read, small_blocks):
    with pytest.raises(ValueError, match="line 42 "):
        read("a,b\r\n" + '1,"x\r\ny"\r\n' * 20 + "3\r\n")


@pytest.mark.parametrize("name", ["movies", "ratings", "tags"])
def test_movielens_gives_what_pyarrow_gives(read, shared_data, name):
    path = shared_data / "movielens-small" / f"{name}.csv"
    assert read(path.read_bytes()).equals(pyarrow.csv.read_csv(path))


def test_the_name_gives_the_format():
    names = ["a.CSV", "d.x/a.tsv.gz", "a.jsonl.zst", "a.parquet", "a.gz.parquet", "a.csv/b"]
    assert [text_format(name) for name in names] == ["csv", "csv", "jsonl", None, None, None]


@pytest.mark.parametrize(
    "option",
    [
        {"sep": ""},
        {"names": "ab"},
        {"list_sep": "|"},
        {"encoding": "nil"},
        {"header": 0},
        {"time_format": {"t": "%Y %Z"}},
        {"null_values": [-1]},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        TextOptions(**option)


def test_a_first_row_like_those_below_is_not_taken_for_the_header(read):
    data = "".join(f"D10{n}\tsport\tStory number {n}\thttps://example.org/{n}\n" for n in range(5))
    with pytest.raises(ValueError, match=r"line 1 .* looks like data.*header=False"):
        read(data)
    assert len(read(data, header=False)) == 5


@pytest.mark.parametrize(
    "data",
    [
        "u1,i7\nu2,i19\nu3,i7\n",
        "ann,jazz\nbob,folk\ncy,jazz\n",
        "A2SUAM1J3GNN3B,good\nA14VAT5EAX3D9S,bad\nA1GDQ5XW9R2P7K,fair\n",
    ],
)
def test_a_first_row_that_could_be_either_is_refused(read, data):
    with pytest.raises(ValueError, match=r"looks like data.*header=True"):
        read(data)
    assert len(read(data, header=False)) == 3
    assert len(read(data, header=True)) == 2


@pytest.mark.parametrize(
    "data", ["C1,C2\n68fd1e64,a\n05db9164,b\n", "q1,n\nq2,5\nq3,6\n", "a,b\nx,y\na,b\n"]
)
def test_a_true_header_passes_in_silence(read, data):
    assert len(read(data)) == 2


@pytest.mark.parametrize("sep", ["\t", ","])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_stray_quotes_that_join_rows_are_refused(read, sep, end):
    data = 'id,title,n\n1,"Dusk,5\n2,Noon,6\n3,Dawn 12",7\n'.replace(",", sep).replace("\n", end)
    with pytest.raises(ValueError, match=r'join 3 lines .*Dusk.*quote=""'):
        read(data)
    assert read(data, quote="")["n"].to_pylist() == [5, 6, 7]
    assert read(data, quote='"')["n"].to_pylist() == [7]


def test_prose_over_several_lines_is_one_cell(read):
    assert read('id,text,n\n1,"so, so\nbut, fine",7\n')["text"].to_pylist() == ["so, so\nbut, fine"]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize(
    "header", ["item,pages", "item pages", "item\tpages", "Books\nitem, pages"]
)
def test_the_header_of_savetxt_gives_the_names(read, header, delimiter):
    np.savetxt(file := io.StringIO(), [[1, 20], [2, 35]], delimiter=delimiter, header=header)
    assert read(file.getvalue()).to_pydict() == {"item": [1, 2], "pages": [20, 35]}
    assert read(file.getvalue(), names=["a", "b"]).to_pydict() == {"a": [1, 2], "b": [20, 35]}


def test_a_comment_that_names_no_columns_is_refused(read):
    with pytest.raises(ValueError, match=r"is a comment.* 2 columns"):
        read("# made last night\n1 2\n3 4\n")
    assert read("#,name\n1,a\n").column_names == ["#", "name"]
    assert read("# of pages,name\n1,a\n").column_names == ["# of pages", "name"]
