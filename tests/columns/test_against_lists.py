"""Every way of moving rows, on random columns, against plain Python lists."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from merlin.loader import Batch
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.backends.host import HOST, Parts, picks_of
from merlin.loader.columns.leaves import all_offsets, leaf
from merlin.loader.columns.rows import concatenate, pad_rows
from tests.graph.running import with_nulls

VALUES = {
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): st.text("a\0é", max_size=3),
    pa.binary(): st.binary(max_size=3),
}


@st.composite
def arrays(draw, least_depth=0):
    """An Arrow array that starts within its buffers: up to two ragged and two dense axes."""
    kind = draw(st.sampled_from(list(VALUES)))
    rows = VALUES[kind] | st.none() if draw(st.booleans()) else VALUES[kind]
    for size in draw(st.lists(st.integers(1, 2), max_size=2)):
        kind, rows = pa.list_(kind, size), st.lists(rows, min_size=size, max_size=size)
    for _ in range(draw(st.integers(least_depth, 2))):
        kind, rows = pa.list_(kind), st.lists(rows, max_size=3)
    return pa.array(draw(st.lists(rows, min_size=2, max_size=7)), kind)[draw(st.integers(0, 1)) :]


def check(column, rows, like):
    assert with_nulls(column) == rows
    assert (len(column), column.dtype) == (len(rows), like.dtype)
    for offsets in all_offsets(column):
        assert (offsets.dtype, offsets[0]) == (np.int64, 0)


def nothing(shape):
    return [nothing(shape[1:])] * shape[0] if shape else None


@settings(max_examples=30)
@given(arrays(), st.slices(7), st.slices(7))
def test_slices(array, first, second):
    column = from_arrow(array)
    check(column[first][second], array.to_pylist()[first][second], column)


@settings(max_examples=30)
@given(arrays(), st.data())
def test_take(array, data):
    column, rows = from_arrow(array), array.to_pylist()
    positions = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1)))
    check(column.take(positions), [rows[position] for position in positions], column)
    mask = np.arange(len(rows)) % 2 == 1
    check(column[mask], rows[1::2], column)


@settings(max_examples=30)
@given(arrays(), st.data())
def test_taking_from_parts_and_joining_them(array, data):
    cut, rows = data.draw(st.integers(0, len(array))), array.to_pylist()
    parts = [from_arrow(array[:cut]), from_arrow(array[:0]), from_arrow(array)[cut:]]
    check(concatenate([Batch({"x": part}) for part in parts])["x"], rows, parts[0])
    picks = np.concatenate([picks_of(number, len(part)) for number, part in enumerate(parts)])
    positions = data.draw(st.lists(st.integers(0, len(rows) - 1)))
    check(Parts(parts).take(picks[positions]), [rows[each] for each in positions], parts[0])


@settings(max_examples=30)
@given(arrays(least_depth=1), st.integers(1, 4), st.booleans(), st.booleans())
def test_padding_lists(array, size, left, last):
    column = from_arrow(array)[1:]

    def padded(items, depth):
        if not depth:
            return items
        kept = [padded(item, depth - 1) for item in (items[-size:] if last else items[:size])]
        filling = [nothing((size,) * (depth - 1) + leaf(column).shape[1:])] * (size - len(kept))
        return filling + kept if left else kept + filling

    expected = [padded(row, len(all_offsets(column))) for row in array.to_pylist()[1:]]
    check(HOST.pad(column, size, left=left, last=last), expected, column)


@settings(max_examples=30)
@given(arrays(), st.integers(0, 2), st.integers(0, 3))
def test_padding_rows(array, start, added):
    column = from_arrow(array)[start:]
    filler = nothing(column.shape[1:]) if column.offsets is None else []
    result = pad_rows(Batch({"x": column}), len(column) + added)["x"]
    check(result, array.to_pylist()[start:] + [filler] * added, column)
