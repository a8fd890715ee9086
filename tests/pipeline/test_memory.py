import gc

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import LoaderBase, ops
from merlin.loader.pipeline import bundles
from tests.pipeline.support import ROW_BYTES, grouped, write_files


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_last_batch_of_an_epoch_keeps_no_window_alive(shuffle):
    loader = LoaderBase(grouped([100_000] * 2), 1000, shuffle=shuffle)
    gc.collect()
    before = pa.total_allocated_bytes()
    last = list(loader)[-1]
    assert last[0].num_rows == 1000
    assert pa.total_allocated_bytes() - before < 100_000


def test_batches_in_every_window_are_aligned_for_the_frameworks():
    loader = LoaderBase(grouped([10_001] * 6), 4096, True, buffer_size=20_002 * ROW_BYTES)
    addresses = np.array([features["id"].values.ctypes.data for features, _ in loader])
    assert not (addresses[:-1] % 64).any()


def test_aligning_large_rows_takes_no_room(tmp_path):
    rows = pa.table({"x": pa.FixedSizeListArray.from_arrays(np.ones(60 * 2**15, "f4"), 2**15)})
    loader = LoaderBase(write_files(tmp_path, [[2] * 30], rows), 2, True, buffer_size=2**19)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() - before for _ in loader) < 12 * 2**19


def joined(values):
    return ["id"] >> ops.JoinExternal(pa.table({"id": range(10), "added": [values] * 10}), "id")


@pytest.mark.parametrize(
    "graph",
    [
        lambda: joined("x" * 4000),
        lambda: joined(list(range(500))),
        lambda: ["ids"] >> ops.EmbeddingOperator(np.ones((10, 200), "f4"), "ids", "added"),
    ],
    ids=["text", "lists", "vectors"],
)
def test_what_operators_add_counts_against_the_buffer(graph, monkeypatch):
    """Each row grows to 4 kB, and so each batch to 256 kB."""
    make, made = bundles._BundleMaker.make, []
    monkeypatch.setattr(
        bundles._BundleMaker, "make", lambda *given: made.extend(given[1]) or make(*given)
    )
    ids = np.arange(64 * 200) % 10
    data = {"id": ids, "ids": pa.ListArray.from_arrays(np.arange(len(ids) + 1) * 5, ids.repeat(5))}
    loader = LoaderBase(data, 64, transforms=graph(), buffer_size="16MB", num_threads=2)
    ahead = [len(made) - step for step, _ in enumerate(loader)]
    assert len(ahead) == 200
    assert max(ahead) * 256_000 < 16e6 / 2
