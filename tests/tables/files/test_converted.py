import pickle
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader.ops import EmbeddingOperator


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*vectors):
    pq.write_table(pa.table({"id": [30, 0], "vector": list(vectors)}), "v.parquet")


def pickled(path="v.parquet", **options):
    return pickle.dumps(EmbeddingOperator.from_file(path, mmap=True, cache_dir="cache", **options))


def vectors_of(stored):
    return (["id"] >> pickle.loads(stored)).transform({"id": [0, 30]})["embeddings"].to_list()


@pytest.mark.parametrize("loss", ["entry", "contents", "source"])
def test_a_pickle_needs_only_the_entry_or_the_source(loss, tmp_path, monkeypatch):
    write([1.0], [2.0])
    stored = pickled()
    [file] = Path("cache").rglob("vectors.npy")
    if loss == "entry":
        shutil.rmtree("cache")
        write([1.0], [2.0])  # Only its contents count.
    elif loss == "contents":
        file.write_bytes(file.read_bytes()[:-1] + b"\0")
    else:
        Path("v.parquet").unlink()
    monkeypatch.chdir(tmp_path.parent)
    assert vectors_of(stored) == vectors_of(pickle.dumps(pickle.loads(stored))) == [[2.0], [1.0]]


def test_a_pickle_never_gets_other_vectors():
    write([1.0], [2.0])
    stored = pickled()
    shutil.rmtree("cache")
    write([3.0], [4.0])
    with pytest.raises(ValueError, match=r"v\.parquet.*other vectors"):
        pickle.loads(stored)


def test_a_pickle_holds_no_credentials(tmp_path):
    Path("v.txt").write_text("30 1.0\n0 2.0\n")
    fsspec.filesystem("memory").put_file("v.txt", url := f"memory://{tmp_path}/v.txt")
    stored = pickled(url, storage_options={"token": "SECRET"})
    assert b"SECRET" not in stored
    shutil.rmtree("cache")
    with pytest.raises(FileNotFoundError, match="Call from_file as before"):
        pickle.loads(stored)
    pickled(url, storage_options={"token": "SECRET"})
    assert vectors_of(stored) == [[2.0], [1.0]]
