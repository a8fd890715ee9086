import gc
import gzip
import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from merlin.loader.ops import EmbeddingOperator
from merlin.loader.storage import cache
from merlin.loader.tables.files import npz, parquet, text
from tests.tables.reference import apply

TABLE = np.float32([[0.5, -1], [2, 0.25], [4, 8]])
LISTS = pa.array(TABLE.tolist(), pa.list_(pa.float32()))
GLOVE = "the 0.5 -1\ncafé 2 0.25\nnull 4 8\n"
WORDS = ["the", "café", "null"]


@pytest.fixture(params=[False, True], ids=["in memory", "mapped"])
def from_file(request, tmp_path):
    def read(path, *arguments, **options):
        options |= {"mmap": request.param, "cache_dir": tmp_path / "cache"}
        return EmbeddingOperator.from_file(path, *arguments, **options)

    return read


def save(folder, **columns):
    pq.write_table(pa.table(columns), folder / "table.parquet", row_group_size=2)
    return folder / "table.parquet"


def check(operator, ids):
    assert_array_equal(apply(operator, id=[ids[2], ids[0], ids[1]]).values, TABLE[[2, 0, 1]])


@pytest.mark.parametrize(
    ("columns", "arguments", "ids"),
    [
        ({"item": [7, 5, 6], "vector": LISTS, "price": [1.0, 2, 3]}, (), [7, 5, 6]),
        ({"vector": LISTS.cast(pa.list_(pa.float32(), 2)), "word": WORDS}, (), WORDS),
        ({"title": WORDS, "id": [7.0, 5, 6], "x": TABLE[:, 0], "y": TABLE[:, 1]}, (), [7, 5, 6]),
        ({"y": TABLE[:, 1], "x": TABLE[:, 0], "a": WORDS, "b": WORDS}, ("b", ["x", "y"]), WORDS),
        ({"old": [[1.0]] * 3, "new": LISTS}, (None, "new"), [0, 1, 2]),
    ],
)
def test_parquet_layouts(from_file, tmp_path, columns, arguments, ids):
    check(from_file(save(tmp_path, **columns), *arguments), ids)


def test_a_folder_of_parquet_files_is_one_table(from_file, tmp_path):
    (tmp_path / "parts").mkdir()
    table = pa.table({"id": WORDS, "vector": LISTS})
    for name, part in {"0": table[:0], "2": table[:2], "10": table[2:]}.items():
        pq.write_table(part, tmp_path / "parts" / f"part-{name}.parquet")
    (tmp_path / "parts" / "_SUCCESS").touch()
    check(from_file(tmp_path / "parts"), WORDS)


@pytest.mark.parametrize("name", [None, "item"])
@pytest.mark.parametrize("ids", [WORDS, [7, 5, 6], range(1, 4), range(3)])
def test_the_index_of_a_pandas_frame_holds_the_ids(from_file, tmp_path, ids, name):
    frame = pytest.importorskip("pandas").DataFrame(TABLE, ids, ["x", "y"]).rename_axis(name)
    frame.to_parquet(tmp_path / "table.parquet")
    check(from_file(tmp_path / "table.parquet"), ids)


def test_other_arguments_reach_the_operator(from_file, tmp_path):
    path = save(tmp_path, a=[1, 2, 3], b=[4, 5, 6], vector=LISTS)
    operator = from_file(path, lookup_key="words", id_lookup_table=WORDS, combiner="sum")
    assert apply(operator, words=[["the", "null"]]).to_list() == [[4.5, 7]]


@pytest.mark.filterwarnings("ignore:.*has nulls")
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"v": [[1.0, 2], [3, 4], [5]]}, "1 numbers, not 2, in row 2"),
        ({"v": [None, [3.0, 4]]}, "no vector in row 0"),
        ({"v": [[1.0, 2], [3, 4], [5, 6], [7, None]]}, "'v' has a null in row 3"),
        ({"id": [1, None, 3], "v": LISTS}, "'id' has a null in row 1"),
        ({"id": [1, 2, 1], "v": LISTS}, "id 1 twice"),
        ({"a": [1, 2, 3], "b": WORDS, "v": LISTS}, r"id_column= which of \['a', 'b'\]"),
        ({"v": LISTS, "w": LISTS}, "vector_columns="),
        ({"id": WORDS}, "vector_columns="),
        ({"v": LISTS[:0]}, "no vectors"),
    ],
)
def test_faults_in_parquet_are_named(from_file, tmp_path, columns, message):
    with pytest.raises(ValueError, match=message) as caught:
        from_file(save(tmp_path, **columns))
    assert "table.parquet" in "".join(caught.value.__notes__)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("table", [TABLE, np.asfortranarray(TABLE), TABLE.astype(">f8")])
def test_npz(from_file, tmp_path, monkeypatch, write, table):
    monkeypatch.setattr(npz, "PART_BYTES", 16)
    write(tmp_path / "a.npz", words=WORDS, vectors=table)
    check(from_file(tmp_path / "a.npz"), WORDS)
    write(tmp_path / "b.npz", a=[1, 2, 3], b=[7, 5, 6], old=table * 2, new=table)
    check(from_file(tmp_path / "b.npz", "b", "new"), [7, 5, 6])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": TABLE, "b": TABLE}, "vector_columns="),
        ({"ids": [1, 2], "v": TABLE}, "3 vectors, but"),
        ({"ids": np.array(WORDS, object), "v": TABLE}, "pickled"),
        ({"v": TABLE.astype(object)}, "array of numbers"),
    ],
)
def test_faults_in_npz_are_named(from_file, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path / "a.npz")


def test_npy(from_file, tmp_path):
    np.save(tmp_path / "a.npy", TABLE)
    check(from_file(tmp_path / "a.npy", id_lookup_table=WORDS), WORDS)


@pytest.mark.parametrize("header", ["", "3 2\n"], ids=["GloVe", "word2vec"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda lines: lines.encode(),
        lambda lines: lines.rstrip().encode("utf-8-sig"),
        lambda lines: lines.replace("\n", " \r\n").encode("utf-16"),
        lambda lines: lines.replace(" ", "\t").replace("\n", "\r").encode(),
        lambda lines: ("\n" + lines.replace(" ", "  ").replace("\n", "\n\n")).encode(),
        lambda lines: lines.replace("0.5", "+5E-1").replace("0.25", ".25").encode(),
        lambda lines: gzip.compress(lines.encode()),
    ],
)
def test_text_as_people_save_it(from_file, tmp_path, header, encode):
    (tmp_path / "a.txt").write_bytes(encode(header + GLOVE))
    check(from_file(tmp_path / "a.txt"), WORDS)


@pytest.mark.parametrize(
    "ids",
    [
        [". . .", '"', "#"],
        ["\x85", "1\xa01/2", "at name@example.com"],
        [7, -5, 2**62],
        ["7", "007", "0x1F"],
    ],
)
def test_ids_in_text_are_kept_exactly(from_file, tmp_path, ids):
    lines = [f"{key} {x} {y}\n" for key, (x, y) in zip(ids, TABLE, strict=True)]
    (tmp_path / "a.vec").write_text("".join(lines), "utf-8")
    check(from_file(tmp_path / "a.vec"), ids)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a 1 2\n\nb 3\n", "line 3 .* has 1 numbers after its id, not 2"),
        ("a 1 2\nb 3 4 5\n", "line 2 .* more than 2 numbers"),
        ("a 1 2\nb 3 4,5\n", "line 2 .*4,5.* in place of"),
        ("a 1 2\nb 3 1e99\n", "line 2 .* not a finite"),
        ("a,1,2\n", "line 1 .* does not end in numbers"),
        ("a 0,5 2\nb 0,5 3\n", "line 1 "),
        ("3 2\na 1 2\n", "promises 3 vectors, but it has 1"),
        ("1 3\na 1 2\n", "line 2 .* not 3"),
        ("a\tabout\t1\nb\t2\n", "line 1 .* more than 1 numbers"),
        ("a NA 2\nb 3 4\nc 5 6\n", "line 1 .*NA.* in place of"),
        ("0.5 1 2\n-1 3 4\n", "fractions, not ids"),
        ("", "no vectors"),
    ],
)
def test_faults_in_text_name_their_line(from_file, tmp_path, lines, message):
    (tmp_path / "a.txt").write_text(lines)
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path / "a.txt")


def test_text_of_many_blocks(from_file, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1)
    table = np.random.default_rng(0).random((1500, 40), np.float32)
    np.savetxt(tmp_path / "a.txt", np.c_[np.arange(1500)[::-1], table], "%.9g")
    assert_array_equal(apply(from_file(tmp_path / "a.txt"), id=np.arange(1500)).values, table[::-1])


def test_a_conversion_is_reused_until_the_file_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "QUIET_BYTES", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    path, options = save(tmp_path, id=WORDS, v=LISTS), {"mmap": True, "cache_dir": tmp_path / "c"}
    EmbeddingOperator.from_file(path, **options)
    assert "Converting table.parquet: 100%" in capsys.readouterr().err
    (converted,) = tmp_path.glob("c/**/*.npy")
    assert_array_equal(np.load(converted), TABLE)
    check(EmbeddingOperator.from_file(path, **options), WORDS)
    assert not capsys.readouterr().err
    os.utime(save(tmp_path, id=WORDS[::-1], v=LISTS), (1, 1))
    check(EmbeddingOperator.from_file(path, **options), WORDS[::-1])


def test_each_choice_of_columns_gives_its_own_table(from_file, tmp_path):
    path = save(tmp_path, a=WORDS, b=WORDS[::-1], old=(-TABLE).tolist(), new=LISTS)
    from_file(path, "a", "old")
    check(from_file(path, "a", "new"), WORDS)
    check(from_file(path, "b", "new"), WORDS[::-1])


def test_a_failed_conversion_leaves_nothing(tmp_path):
    path = save(tmp_path, v=[[1.0, 2], [3, 4], [5]])
    with pytest.raises(ValueError, match="row 2"):
        EmbeddingOperator.from_file(path, mmap=True, cache_dir=tmp_path / "c")
    assert not list(tmp_path.glob("c/tables/*"))


def test_a_conversion_never_holds_the_table(tmp_path, monkeypatch):
    table = np.random.default_rng(0).random((250_000, 32), np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(table.ravel(), 32)
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"v": vectors}), path, use_dictionary=False, data_page_size=2**16)
    read, in_arrow = parquet.read, []

    def watched(*arguments):  # tracemalloc sees NumPy's memory, but not Arrow's.
        for block in read(*arguments):
            in_arrow.append(pa.total_allocated_bytes())
            yield block

    monkeypatch.setattr(parquet, "PART_BYTES", 2**19)
    monkeypatch.setattr(parquet, "read", watched)
    gc.collect()
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        operator = EmbeddingOperator.from_file(path, mmap=True, cache_dir=tmp_path)
        in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_python + max(in_arrow) - before < table.nbytes / 3
    assert_array_equal(apply(operator, id=np.arange(len(table))).values, table)
