"""On seeded random graphs, ONNX Runtime gives what `transform` gives, or fails as that does."""

import operator
import os
import random
import re

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, Workflow, col, lit, ops, when
from tests.export.serving import FAILURES, Exported, assert_same, treat_as_wide

GRAPHS = int(os.environ.get("EXPORTED_GRAPHS", 60))
REQUESTS = (0, 0, 0), (1, 0, 0), (6, 0, 0), (6, 0.2, 0), (4, 0.1, 0.5), (0, 0, 0.3)
"""The rows, the share of nulls, and that of columns that have a single row."""
IDS = [0, 1, 2, 3, 7, -1, -5, 2**53 + 1, 2**63 - 1, -(2**63)]
WORDS = ["", "a", "b", "12", "-7", "größe", "a longer word"]
AMOUNTS = [0.0, 0.25, 1.0, 1e-9, 2.0, 3.0, 17.5, 1000.0]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "ge", "and_", "or_"]
UNARY = ["abs", "log1p", "exp", "sqrt", "floor", "is_null", "is_nan", "__neg__", "__invert__"]
SCALARS = {
    "id": (pa.int64(), IDS),
    "huge": (pa.uint64(), [0, 1, 7, 2**63, 2**64 - 1, 2**64 - 5]),
    "count": (pa.int32(), [0, 1, 2, 3, 5, 100]),
    "tiny": (pa.int8(), [-128, -1, 0, 1, 2, 127]),
    "byte": (pa.uint8(), [0, 1, 2, 255]),
    "flag": (pa.bool_(), [False, True]),
    "price": (pa.float32(), AMOUNTS),
    "score": (pa.float64(), [*AMOUNTS, -0.5, -3.0]),
    "whole": (pa.float64(), [0.0, 1.0, 2.0, 7.0]),
    "word": (pa.string(), WORDS),
    "digits": (pa.string(), ["12", "0", "3"]),
}
LISTS = {f"{name}s": name for name in ("id", "count", "price", "word")}
FIXED = {"triple": "count", "vector": "price"}
TYPES = {name: kind for name, (kind, _) in SCALARS.items()}
TYPES |= {name: pa.list_(TYPES[item]) for name, item in LISTS.items()}
TYPES |= {name: pa.list_(TYPES[item], 3) for name, item in FIXED.items()}
TYPES["baskets"] = pa.list_(TYPES["counts"])


def random_rows(rng, rows, nulls, known=1.0):
    """Only the first values of each kind are `known`."""

    def value(name):
        pool = SCALARS[name][1]
        return None if rng.random() < nulls else rng.choice(pool[: max(2, int(known * len(pool)))])

    def values(name, count):
        return [value(name) for _ in range(count)]

    lengths = [rng.choice([0, 0, 1, 2, 3, 6]) for _ in range(rows)]
    columns = {name: values(name, rows) for name in SCALARS}
    columns |= {name: [values(item, n) for n in lengths] for name, item in LISTS.items()}
    columns |= {name: [values(item, 3) for _ in lengths] for name, item in FIXED.items()}
    baskets = [[values("count", rng.randrange(4)) for _ in range(n)] for n in lengths]
    return columns | {"baskets": baskets}


def random_expression(rng, names, like, depth):
    pick = rng.choice
    if not depth or rng.random() < 0.2:
        return col(pick(pick([names, like, like])))
    x, y = (random_expression(rng, names, like, depth - 1) for _ in range(2))
    other = pick([y, y, 0, 2, -1, 0.5, lit("a")])
    makers = [
        *[lambda: getattr(operator, pick(BINARY))(x, other)] * 4,
        *[lambda: getattr(x, pick(UNARY))()] * 2,
        lambda: getattr(x.list, pick(["len", "sum", "mean", "diff"]))(),
        lambda: x.list.contains(other),
        lambda: x.fill_null(other),
        lambda: x.clip(0, 2),
        lambda: x.cast(pick(["int8", "float64", str])),
        lambda: x.is_in(pick([[1, 7], range(-9, 30, 2), WORDS[:3]])),
        lambda: when(pick([x > 1, x.is_null(), (x > 1) | (y < 2), (x > 0) & (y < 2)])).then(other),
        lambda: when(x == other).then(x).otherwise(pick([y, None, 1])),
    ]
    return pick(makers)()


def random_operator(rng, schema, serial):
    """It may not suit its columns."""
    pick, new = rng.choice, f"new{serial}"
    names = schema.column_names
    column = schema[name := pick(names[-3:] if rng.random() < 0.4 else names)]
    is_text = column.dtype == object
    like = [each.name for each in schema if each.shape == column.shape and each.name != name]
    several = [name, *rng.sample(like, min(len(like), rng.randint(1, 4)))]
    ids = WORDS[1:5] if is_text else pick([IDS[:8], [1, 2, 100], np.uint64([1, 7, 2**64 - 1])])

    def join():
        rows = random_rows(rng, len(ids), pick([0, 0.2]))
        kept = rng.sample(list(TYPES), 2)
        table = pa.table({each: pa.array(rows[each], TYPES[each]) for each in kept} | {"key": ids})
        fill = pick([None, 0])
        return ops.JoinExternal(table, name, on_ext="key", prefix=new, unknown_value=fill)

    def embed():
        has_ids = is_text or rng.random() < 0.7
        shape, dtype = (len(ids) if has_ids else 256, 2), pick(["f4", "f4", "f2", "f8", "i1"])
        table = np.random.default_rng(serial).normal(0, 9, shape).astype(dtype)
        combiner = pick([None, "sum", "mean", "sqrtn"])
        return ops.EmbeddingOperator(
            table,
            name,
            new,
            ids if has_ids else None,
            unknown_value=pick([0, [1, 2]]),
            combiner=combiner,
            weights=pick([None, *like[:3]]) if combiner else None,
            max_sequence_length=None if combiner else pick([None, 2, 5]),
            on_unknown=pick(["fill", "fill", "skip", "raise"]),
            keep=pick([None, "last"]),
            count_padding=pick([False, True]),
            absent_id=pick([None, 0]),
        )

    def pad():
        return ops.Padding(
            pick([1, 2, 4]),
            pick([None, "-" if is_text else 1]),
            side=pick(["left", "right"]),
            keep=pick([None, "first", "last"]),
            mask=pick([False, True]),
            columns=pick([each.name for each in schema if each.is_list]),
        )

    def compute():
        return ops.Compute(columns="*", **{new: random_expression(rng, names, several, 3)})

    one = {"columns": pick([name, several])}
    types = ["int64", "int32", "uint8", "uint64", "float16", "float32", "float64", "bool", str]
    makers = [
        lambda: ops.Cast(pick(types), zero_nulls=pick([False, True]), **one),
        lambda: ops.Clip(pick([None, 0, 1]), pick([2, 100]), **one),
        lambda: ops.FillMissing("none" if is_text else pick([0, 1]), **one),
        lambda: ops.FillMedian(**one),
        lambda: ops.LogOp(**one),
        lambda: ops.Normalize(**one),
        lambda: ops.NormalizeMinMax(**one),
        lambda: ops.Bucketize(quantiles=pick([3, 40]), **one),
        lambda: ops.Bucketize([0, 1.5, 2**62], out_dtype="int8", **one),
        lambda: ops.HashBucket(pick([10, 2**63]), **one),
        lambda: ops.Categorify(start=pick([0, 2]), dtype=pick([None, "int16"]), **one),
        lambda: ops.Categorify(ids, unknown=pick([None, 2]), columns=name),
        lambda: ops.HashedCross(1000, new, columns=[name, pick(names)]),
        lambda: ops.CountEncoding(columns=name),
        lambda: ops.TargetEncoding("label", fold_by=rng.sample(names, 2), columns=name),
        lambda: ops.TimeParts(["year", "week", "minute"], unit=pick(["D", "s", "ns"]), **one),
        lambda: ops.ListSlice(*pick([(2,), (-2,), (1, -1), (0, 0), (-3, 2)]), **one),
        lambda: ops.RandomCrop(2, columns=name),
        lambda: ops.NextItem(new, columns=name),
        lambda: ops.Stack(new, columns=several),
        *[compute, compute, compute, compute],
        *[join, embed, embed, pad, pad],
    ]
    return pick(makers)()


def random_workflow(rng):
    rows = random_rows(rng, 30, rng.choice([0, 0.15]), known=0.7)
    names = rng.sample(list(TYPES), 5)
    table = {name: pa.array(rows[name], TYPES[name]) for name in names}
    fills = {n: "?" if n.startswith(("word", "digits")) else 1 for n in names if rng.random() < 0.7}
    labels = {"label": [rng.randrange(2) for _ in range(30)]}
    data = Dataset(pa.table(table | labels), targets="label", fill_null=fills)
    graph, workflow = ColumnSelector(names), None
    for serial in range(rng.randint(4, 10)):
        schema = (workflow.output_schema if workflow else data.schema).excluding_by_tag("target")
        try:
            longer = graph >> random_operator(rng, schema, serial)
            graph, workflow = longer, Workflow(longer).fit(data)
        except (ValueError, TypeError, KeyError, IndexError):
            continue
    return workflow or Workflow(graph).fit(data)


@pytest.mark.filterwarnings("ignore::merlin.loader.errors.UsageWarning")
def test_the_runtime_answers_as_the_workflow_does(tmp_path, monkeypatch):
    answered = 0
    for seed in range(GRAPHS):
        if seed == GRAPHS // 2:
            treat_as_wide(monkeypatch)
        workflow = random_workflow(rng := random.Random(seed))
        try:
            answered += compared(rng, workflow, tmp_path)
        except Exception as error:
            error.add_note(f"With seed {seed}: {workflow}")
            raise
    assert answered > len(REQUESTS) * GRAPHS / 3  # The others are errors on both sides.


def compared(rng, workflow, folder):
    try:
        exported = Exported(workflow, folder)
    except TypeError as error:
        if re.search("ONNX (cannot hash strings|prints and parses|cannot put strings)", str(error)):
            return 0
        raise
    answered = 0
    for rows, nulls, singles in REQUESTS:
        request, single = random_rows(rng, rows, nulls), random_rows(rng, 1, nulls)
        request |= {name: single[name] for name in TYPES if rng.random() < singles}
        if singles and not rows and expected_of(exported, single) is None:
            continue  # The graph refuses a bad row even if it goes with no other.
        if (expected := expected_of(exported, request)) is None:
            with pytest.raises(FAILURES):
                exported.answer(request)
        else:
            assert_same(exported.answer(request), expected)
            answered += 1
    return answered


def expected_of(exported, request):
    try:
        return exported.expected(request)
    except (ValueError, KeyError, IndexError):
        return None
