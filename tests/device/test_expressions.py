"""Expressions give on a device what they give on the host."""

import contextlib

import numpy as np
import pytest

from merlin.loader import Batch, Dataset, LoaderBase, col, ops
from merlin.loader.columns.backends import HOST, backend_of, backend_on
from merlin.loader.columns.leaves import leaf
from merlin.loader.expressions.terms import column_names
from merlin.loader.graph.binder import bind
from merlin.loader.program.runner import Runner
from tests.expressions import generated

OTHERS = [col("ints").list.diff(), col("floats") - col("floats").list.mean(), col("f4").log1p()]


@pytest.mark.parametrize("first", [ops.AddTags("plain"), ops.Padding(3)], ids=["ragged", "padded"])
def test_random_expressions(device, first):
    rows, backend, compared = Dataset(generated.table(1, 50)), backend_on(device), 0
    batch, _ = LoaderBase(rows, 50).peek()
    moved = Batch.unchecked({name: backend.move(each) for name, each in batch.items()}, 50)
    for expression in [*OTHERS, *(generated.Writer(seed).expression(2) for seed in range(50))]:
        graph, expected = "*" >> first >> ops.Compute(z=expression), None
        runner = Runner(bind(graph, rows.schema, *[lambda names: []] * 2).program)
        with contextlib.suppress(ValueError):
            expected = runner.run(batch)["z"]
        if expected is None:
            with pytest.raises(ValueError, match="overflows"):
                runner.run(moved)
            continue
        found, compared = runner.run(moved)["z"], compared + 1
        assert backend_of(found) == backend or {"s", "t"} & set(column_names(expression.term))
        found = found.cpu()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_equal(*map(HOST.valid_values, (found, expected)))
        compare = np.testing.assert_allclose if found.dtype.kind == "f" else np.testing.assert_equal
        compare(leaf(found).values, leaf(expected).values, *[1e-6] * (found.dtype.kind == "f"))
    assert compared > 45
