import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from merlin.loader.ops import EmbeddingOperator
from tests.dataset.reading import notes, write

VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3) / 4
IDS = np.array([70, -3, 2**62, 5])


@pytest.fixture(params=[False, True], ids=["in memory", "mapped"])
def look_up(request, tmp_path):
    def vectors_of(ids, path, **options):
        options |= {"mmap": request.param, "cache_dir": tmp_path / "cache"}
        graph = ["key"] >> EmbeddingOperator.from_file(path, **options)
        return graph.transform({"key": list(ids)})["embeddings"].values

    return vectors_of


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_safetensors(look_up, tmp_path, dtype):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    path = tmp_path / "model.safetensors"
    save_file({"items.weight": VECTORS.astype(dtype), "items.bias": np.ones(4)}, path)
    assert_array_equal(look_up([3, 0], path), VECTORS[[3, 0]].astype(dtype), strict=True)
    save_file({"users": VECTORS + 1, "items": VECTORS, "ids": IDS}, tmp_path / "b.safetensors")
    assert_array_equal(look_up(IDS, tmp_path / "b.safetensors", vector_columns="items"), VECTORS)
    with pytest.raises(ValueError, match=r"vector_columns=.*users"):
        look_up(IDS, tmp_path / "b.safetensors")
    assert not (tmp_path / "cache").exists()


def test_a_cut_safetensors_file_is_named(look_up, tmp_path):
    content = pytest.importorskip("safetensors.numpy").save({"items": VECTORS})
    (tmp_path / "a.safetensors").write_bytes(content[:-5])
    with pytest.raises(ValueError, match="not a whole") as error:
        look_up([0], tmp_path / "a.safetensors")
    assert "a.safetensors" in notes(error)


@pytest.mark.heavy
def test_what_torch_saves(look_up, tmp_path):
    import torch
    from safetensors.torch import save_file

    weight, names = torch.nn.Parameter(torch.tensor(VECTORS)), list("abcd")
    torch.save(weight, tmp_path / "a.pt")
    save_file({"weight": weight.detach().bfloat16()}, tmp_path / "a.safetensors")
    for name in "a.pt", "a.safetensors":
        assert_array_equal(look_up(range(4), tmp_path / name), VECTORS, strict=True)
    model = {"items.weight": weight.bfloat16(), "out.weight": weight + 1}
    torch.save({"model": model, "step": torch.tensor(3), "ids": names}, tmp_path / "b.pth")
    found = look_up(names, tmp_path / "b.pth", vector_columns="model.items.weight")
    assert_array_equal(found, VECTORS, strict=True)
    torch.save(torch.nn.Embedding(4, 3), tmp_path / "module.pt")
    with pytest.raises(ValueError, match=r"never run.*state_dict"):
        look_up([0], tmp_path / "module.pt")


@pytest.mark.heavy
def test_torchs_old_format_is_read_for_as_long_as_torch_reads_it_safely(look_up, tmp_path):
    import torch

    weight, path = torch.nn.Parameter(torch.tensor(VECTORS)), tmp_path / "old.pt"
    torch.save(weight, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ValueError, match=r"before PyTorch 1\.6.*torch\.save"):
            look_up([0], path)
    else:
        assert_array_equal(look_up(range(4), path), VECTORS, strict=True)


@pytest.mark.parametrize("ids", [IDS, ["007", "a b", "c,d", "é"]])
@pytest.mark.parametrize(
    ("name", "index", "columns"),
    [
        ("a.csv", "id", None),
        ("a.csv.gz", None, None),
        ("a.tsv", "id", None),
        ("a.csv", "item", ["dim_0", "dim_1", "dim_2"]),
    ],
)
def test_csv_from_pandas(look_up, tmp_path, ids, name, index, columns):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(VECTORS * 4, pd.Index(ids, name=index), columns)
    frame = frame.astype({frame.columns[1]: int})
    frame.to_csv(tmp_path / name, sep="\t" if name == "a.tsv" else ",")
    assert_array_equal(look_up(ids, tmp_path / name), VECTORS * 4, strict=True)


def test_csv_without_ids_or_without_a_header(look_up, tmp_path):
    (tmp_path / "a.csv").write_text("0,1\n0.5,1.5\n2.5,3.5\n")
    assert look_up([1], tmp_path / "a.csv").tolist() == [[2.5, 3.5]]
    for first in "0.5,1.5", "1e-05,3", "0,0", "0.5,1.5,":
        (tmp_path / "b.csv").write_text(f"7,{first}\n8,2.5,3.5\n")
        with pytest.raises(ValueError, match="not a header"):
            look_up([7], tmp_path / "b.csv")
    (tmp_path / "c.csv").write_text("7;0,5;1,5\n8;2,5;3,5\n")
    with pytest.raises(ValueError, match="not a header"):
        look_up([7], tmp_path / "c.csv")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("a.csv", "0,1,2,item\n0.5,1,2,7\n", 7),
        ("a.csv", "Unnamed: 0,id,0,1,2\n0,7,0.5,1,2\n", 7),
        ("a.csv", "e1,e2,e3\n0.5,1,2\n", 0),
        ("a.csv", "item,x,y,z\n7,0.5,1,2\n", 7),
        ("a.csv", "id,0,1,2\r7,0.5,1,2\r", 7),
        ("a.csv", "id,0,1,2,\n7,0.5,1,2,\n", 7),
        ("a.csv", "id;0;1;2\n7;0,5;1;2\n", 7),
        ("a.csv", "id\t0\t1\t2\n7\t0.5\t1\t2\n", 7),
        ("a.tsv", "item\t0\t1\t2\n7\t0.5\t1\t2\n", 7),
        ("a.tsv", "item\tx\ty\tz\n7\t0.5\t1\t2\n", 7),
        ("a.tsv", "7\t0.5\t1\t2\t\n8\t1\t1\t1\t\n", 7),
        ("a.tsv", "7\t0.5 1 2\n8\t1 1 1\n", 7),
        ("a.tsv", "8\t1\t2\t3\n7\t0.5\t1\t2\n", 7),
    ],
)
def test_ids_and_headers_never_pass_for_vectors(look_up, tmp_path, name, content, key):
    (tmp_path / name).write_bytes(content.encode())
    found = look_up([key], tmp_path / name)
    assert found.tolist() == [[0.5, 1, 2]]


def test_a_csv_with_an_index_and_another_column_needs_id_column(look_up, tmp_path):
    (path := tmp_path / "a.csv").write_text(",item,0,1\n0,7,0.5,1\n")
    with pytest.raises(ValueError, match=r"id_column=.*item"):
        look_up([7], path)
    assert look_up([7], path, id_column="item").tolist() == [[0.5, 1]]


def test_numbers_beside_the_numbered_columns_must_be_settled(look_up, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,0,1,bias\n7,0.5,1,9\n")
    with pytest.raises(ValueError, match=r"without \['bias'\].*vector_columns="):
        look_up([7], path)
    assert look_up([7], path, vector_columns=["0", "bias"]).tolist() == [[0.5, 9]]
    (path := tmp_path / "b.csv").write_text("id,,1,2\n7,9,0.5,1\n")
    with pytest.raises(ValueError, match="Unnamed: 1"):
        look_up([7], path)


def test_text_beside_the_numbered_columns_is_left_out(look_up, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,0,1,title\n7,0.5,1,1984\n8,1,1,Emma\n")
    with pytest.warns(UserWarning, match=r"without \['title'\]"):
        assert look_up([7], path).tolist() == [[0.5, 1]]


def test_the_encoding_of_words_is_never_guessed(look_up, tmp_path):
    (path := tmp_path / "words.txt").write_bytes("tea 0 1\ncafé 0.5 1\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"words\.txt: line 2 .*encoding="):
        look_up(["café"], path)
    assert look_up(["café"], path, encoding="cp1252").tolist() == [[0.5, 1]]


@pytest.mark.parametrize("mark", ":,;|=")
def test_an_id_joined_to_its_first_number_is_refused(look_up, tmp_path, mark):
    lines = f"31{mark}0.5 1.5 2.5\n32{mark}-1 1 2\n"
    (tmp_path / "a.txt").write_text(lines)
    with pytest.raises(ValueError, match=r"line 1 .*join the id"):
        look_up([31], tmp_path / "a.txt")
    (tmp_path / "b.txt").write_text(f"2 2\n{lines}")
    assert look_up([f"31{mark}0.5"], tmp_path / "b.txt").tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize("mmap", [False, True])
def test_the_constructor_points_to_from_file(tmp_path, mmap):
    for path in tmp_path, write(tmp_path / "a.parquet", {"vector": [[0.5]]}):
        with pytest.raises(ValueError, match="from_file"):
            EmbeddingOperator(path, mmap=mmap)


def test_damaged_notes_of_pandas_are_passed_over(look_up, tmp_path):
    table = pa.table({"id": [7], "vector": [[0.5, 1.0]]}, metadata={"pandas": "{bad"})
    pq.write_table(table, tmp_path / "a.parquet")
    assert look_up([7], tmp_path / "a.parquet").tolist() == [[0.5, 1]]


def test_a_column_of_numbers_with_gaps_is_not_left_out_of_the_vectors(look_up, tmp_path):
    (tmp_path / "a.csv").write_text("id,0,1,bias\n7,0.5,1,NA\n8,0.5,1,2.5\n")
    with pytest.raises(ValueError, match=r"'bias'.*vector_columns="):
        look_up([7], tmp_path / "a.csv")


@pytest.mark.parametrize("ids", [["tea", "rum"], [7, 8]])
def test_a_row_of_totals_is_no_vector(look_up, tmp_path, ids):
    rows = "id,0,1\n{},0.5,1\n{},0.25,2\n".format(*ids)
    (tmp_path / "a.csv").write_text(f"{rows}Total,0.75,3\n")
    with pytest.raises(ValueError, match="'Total'"):
        look_up(ids, tmp_path / "a.csv")


def test_the_word_total_may_have_a_vector(look_up, tmp_path):
    (tmp_path / "a.csv").write_text("id,0,1\ntea,0.5,1\ntotal,0.25,2\n")
    assert look_up(["total"], tmp_path / "a.csv").tolist() == [[0.25, 2]]


def test_numbered_columns_out_of_order_need_their_order_given(look_up, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,d2,d0,d1\n7,2.5,0.5,1.5\n")
    with pytest.raises(ValueError, match="vector_columns="):
        look_up([7], path)
    assert look_up([7], path, vector_columns=["d0", "d1", "d2"]).tolist() == [[0.5, 1.5, 2.5]]
