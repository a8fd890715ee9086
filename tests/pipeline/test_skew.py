"""Memory on data whose rows differ in size. Each epoch runs in a process of its own."""

import gc
import shutil
import sys
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, limits, ops
from merlin.loader.errors import PerformanceWarning
from merlin.loader.ops import Categorify, EmbeddingOperator
from tests.dataset.reading import write
from tests.processes import run

EPOCH = """
import sys
import pyarrow as pa
from merlin.loader import Dataset, LoaderBase

path, kind, shuffle = sys.argv[1:]
dataset = Dataset(path, filters=[("kind", "in", [0, 1] if kind == "any" else [1])])
loader = LoaderBase(dataset, 64, shuffle == "True", buffer_size="8MB", num_threads=2)
print(sum(features.num_rows for features, _ in loader), pa.default_memory_pool().max_memory())
"""


def histories(lengths, **others):
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return {"history": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1]) % 7), **others}


def epoch(path, kind, shuffle):
    return map(int, run("-c", EPOCH, path, kind, shuffle)[0].split())


def write_copies(folder, columns):
    first = write(folder / "0.parquet", columns)
    for number in range(1, 60):
        shutil.copy(first, first.with_stem(str(number)))


@pytest.mark.heavy
@pytest.mark.parametrize("shuffle", [True, False])
def test_one_heavy_partition_does_not_overfill_the_buffer(tmp_path, shuffle):
    for day in range(5):
        columns = histories([500 if day == 1 else 2] * 1000, kind=[0] * 1000)
        write_copies(tmp_path / f"day={day}", columns)
    rows, peak = epoch(tmp_path, "any", shuffle)
    assert rows == 300_000
    assert peak < 4 * 8e6 + 8 * 4e6  # Of 240 MB, in groups of 4 MB.


@pytest.mark.heavy
def test_a_filter_that_keeps_the_long_rows_does_not_overfill_the_buffer(tmp_path):
    kind = (np.arange(10_000) % 50 == 0).astype(int)
    write_copies(tmp_path, histories(np.where(kind, 2000, 2), kind=kind))
    rows, peak = epoch(tmp_path, "long", True)
    assert rows == 12_000
    assert peak < 4 * 8e6 + 8 * 3.5e6  # Of 192 MB.


@pytest.fixture
def read_whole(monkeypatch):
    """As a format whose groups cannot be read in parts."""
    monkeypatch.setattr("merlin.loader.dataset.reader.Reader.seeks", False)


def test_a_group_of_few_but_long_rows_is_warned_of(tmp_path, read_whole):
    path = write(tmp_path / "a.parquet", histories([5000] * 1000))
    with pytest.warns(PerformanceWarning, match=r"1,000 rows \(about 40 MB\).*convert"):
        LoaderBase(path, 10, shuffle=True, buffer_size="16MB")
    with warnings.catch_warnings(action="error"):
        LoaderBase(path, 10, shuffle=True, buffer_size="64MB")
        LoaderBase(path, 10, buffer_size="16MB")


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_group_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch, own, file):
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"1:cpu:/\n{own}\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("10000000\n")
    many = write(tmp_path / "many.parquet", {"x": np.zeros(10**6, int)}, row_group_size=10**6)
    long = write(tmp_path / "long.parquet", histories([2 * 10**6], id=[1]))
    for path, options in [
        (many, {"shuffle": True}),
        (long, {}),
        (long, {"transforms": [lambda batch: pytest.fail("It was read.")]}),
    ]:
        with pytest.raises(MemoryError, match=f"row group 0 of .*{path.name}.*to_parquet"):
            LoaderBase(path, 10, **options)
    assert len(list(LoaderBase(many, 10**5))) == 10
    assert len(list(LoaderBase(Dataset(long, columns="id"), 10, shuffle=True))) == 1


def test_operators_with_the_same_ids_share_one_index():
    ids, vectors = np.arange(0, 10**6, 2), np.zeros((500_000, 1), np.float32)
    first = Categorify(ids)
    tracemalloc.start()
    others = [Categorify(ids) for _ in range(5)]
    others += [EmbeddingOperator(vectors, id_lookup_table=ids) for _ in range(4)]
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < ids.nbytes
    assert len({id(operator._index._slots) for operator in others[5:]}) == 1
    codes = [
        (["id"] >> one).transform({"id": [4, 5]})["id"].to_list() for one in (first, others[0])
    ]
    assert (
        codes[0]
        == codes[1]
        != (["id"] >> Categorify(ids[::-1])).transform({"id": [4, 5]})["id"].to_list()
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda data: Dataset([data, Dataset(data.head(1).compute(), fill_null=1)], fill_null=0),
        lambda data: data.sample(1.0, weight="weight"),
        lambda data: Workflow(["history"] >> ops.Clip(0, 5)).fit_transform(data),
    ],
    ids=["joined", "weighted", "transformed"],
)
def test_a_heavy_group_is_seen_through_a_view(tmp_path, view, read_whole):
    for number in range(9):
        write(tmp_path / f"{number}.parquet", histories([5000 if number == 1 else 2] * 1000))
    dataset = view(Dataset(tmp_path, fill_null=0))
    with pytest.warns(PerformanceWarning, match=r"1,000 rows \(about 40 MB\)"):
        LoaderBase(dataset, 10, shuffle=True, buffer_size="16MB")
