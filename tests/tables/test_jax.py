import io
import logging
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from merlin.loader.ops import EmbeddingOperator
from tests.tables import kinds
from tests.tables.reference import apply, dataset

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("make", [kinds.jax_array, kinds.jax_row_sharded, kinds.jax_blocks])
@pytest.mark.parametrize("combiner", [None, "mean"])
def test_ragged_batches_do_not_compile_anew(make, combiner, monkeypatch):
    jax = pytest.importorskip("jax")
    operator = EmbeddingOperator(make(np.ones((8, 2), np.float32)), combiner=combiner)
    data = dataset(id=[[row % 8] * row for row in range(40)])
    steps = iter(kinds.loader_class("jax")(data, 1, transforms=[operator, lambda batch: batch]))
    next(steps)
    log = io.StringIO()
    monkeypatch.setattr(logging.getLogger("jax"), "handlers", [logging.StreamHandler(log)])
    jax.config.update("jax_log_compiles", True)  # For worker threads too.
    try:
        assert len(list(steps)) == 39
        assert "Compiling" not in log.getvalue()
        jax.jit(lambda value: value + 1)(0)
        assert "Compiling" in log.getvalue()
    finally:
        jax.config.update("jax_log_compiles", False)


@pytest.mark.parametrize("make", [kinds.jax_row_sharded, kinds.jax_blocks])
def test_a_sharded_table_is_never_collected(make):
    array = np.random.default_rng(0).random((400_000, 8), np.float32)
    apply(EmbeddingOperator(make(array)), id=[0])  # Whatever compiles does so here.
    table = make(array)
    tracemalloc.start()
    try:
        operator = EmbeddingOperator(table)
        vectors = apply(operator, id=[399_999, 0, 200_000])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(vectors, array[[399_999, 0, 200_000]])
    assert peak < array.nbytes / 10
