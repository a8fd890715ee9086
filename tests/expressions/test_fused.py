"""The fused kernel against an expression's own steps, which run while the kernel is compiled."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import col, when
from merlin.loader.columns.leaves import leaf
from merlin.loader.expressions import Evaluator
from merlin.loader.kernels.opcodes import BLOCK
from merlin.loader.program import fusion, runner
from tests.expressions import generated


def outcome(expression, table):
    """All that a model would get, even under the nulls. Any NaN is as good as another."""
    try:
        result = leaf(Evaluator(expression.term, table.schema).column(table))
    except ValueError as error:
        return str(error)
    if (values := result.values).dtype.kind == "f":
        values = np.where(np.isnan(values), np.nan, values)
    held = values.tolist() if values.dtype == object else values.tobytes()
    return result.dtype, held, None if result.valid is None else result.valid.tobytes()


@pytest.fixture
def compare(monkeypatch):
    """Its result is whether the kernel ran, and declined nothing."""
    real = fusion.run_chains

    def compare(expression, table):
        declined = []
        with monkeypatch.context() as patch:
            patch.setattr(
                fusion, "run_chains", lambda *all: declined.append(real(*all)) or declined[-1]
            )
            fused = outcome(expression, table)
            patch.setattr(runner, "fuse", lambda program: program)
            assert fused == outcome(expression, table), expression
        return bool(declined) and not any(declined)

    return compare


@pytest.mark.parametrize("seed", range(2))
def test_random_expressions(seed, compare):
    table = generated.table(seed, BLOCK + 77)
    expressions = [generated.Writer(100 * seed + number).expression() for number in range(70)]
    assert sum(compare(each, table) for each in expressions) > 35


@pytest.mark.parametrize("kind", ["i1", "i4", "u4", "i8"])
@pytest.mark.parametrize("function", generated.ARITHMETIC)
def test_integers_at_the_edges_of_each_short_cut(function, kind, compare):
    least, most = np.iinfo(kind).min, np.iinfo(kind).max
    sizes = [0, 1, 3, 2**31, 2**32 + 1, 2**51, 2**53 + 1, 2**62, most]
    edges = {sign * size - less for size in sizes for sign in (1, -1) for less in (0, 1)}
    pairs = list(itertools.product([one for one in edges if least <= one <= most], repeat=2))
    result = function(col("a"), col("b"))
    for at in np.random.default_rng(0).permutation(len(pairs))[:25]:
        a, b = (np.array([each, 1], kind) for each in pairs[at])
        compare(result, pa.table({"a": a, "b": b}))
    # Each pair that is an error lies in a case that is not taken, or under a null.
    a, b = np.array(pairs, kind).T
    fits = np.array([not y or least <= function(x, y) <= most for x, y in pairs])
    table = pa.table({"a": a, "b": b, "fits": fits})
    compare(when("fits").then(result), table)
    compare(result, table.set_column(0, "a", pa.array(a, mask=~fits)))


def test_ten_terms_are_one_call_of_the_kernel(compare):
    rate = (col("i8") + 1) / (col("i4") + 20)
    terms = when(col("u1") < 3).then(rate * col("f8") + col("i2") * 0.1).otherwise(rate.clip(0, 1))
    table = generated.table(1)
    assert compare(terms, table)
    assert len(Evaluator(terms.term, table.schema)._runner._steps) == 1
