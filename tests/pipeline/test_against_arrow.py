"""The loader's values against plain pyarrow, over random schemas, layouts and sizes."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import example, given
from hypothesis import strategies as st

from merlin.loader import Dataset, ListColumn
from tests.pipeline.support import ids, on_ranks, write_files

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64", "bool"]
TEXT = [pa.string(), pa.large_string()]
WORDS = ["", "a", "naïve", "日本語", "nul\0", "long " * 9]

leaves = st.sampled_from([*map(pa.from_numpy_dtype, NUMBERS), *TEXT])
kinds = st.one_of(
    leaves,
    leaves.map(pa.list_),
    leaves.map(pa.large_list),
    leaves.map(lambda leaf: pa.list_(pa.list_(leaf))),
    st.builds(pa.list_, leaves, st.integers(1, 3)),
    leaves.map(lambda leaf: pa.list_(pa.list_(leaf, 2))),
    leaves.map(lambda leaf: pa.list_(pa.list_(leaf, 2), 3)),
)
layouts = st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=3), min_size=1, max_size=3)


def random_array(kind, rows, null_rate, rng):
    mask = rng.random(rows) < null_rate
    if pa.types.is_fixed_size_list(kind):
        items = random_array(kind.value_type, rows * kind.list_size, null_rate, rng)
        return pa.FixedSizeListArray.from_arrays(items, kind.list_size)
    if kind.num_fields:
        offsets = np.r_[0, np.cumsum(rng.integers(0, 4, rows) * ~mask)]
        items = random_array(kind.value_type, offsets[-1], null_rate, rng)
        lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(mask))
        return lists.cast(kind)
    if kind in TEXT:
        return pa.array([WORDS[i] for i in rng.integers(0, len(WORDS), rows)], kind, mask=mask)
    dtype = np.dtype(kind.to_pandas_dtype())
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, rows, dtype, endpoint=True)
    else:
        values = rng.random(rows) < 0.5 if dtype.kind == "b" else rng.normal(size=rows)
    return pa.array(values.astype(dtype), mask=mask)


def expected(value, kind):
    """Arrow's value, but that a null list is empty."""
    return [expected(item, kind.value_type) for item in value or []] if kind.num_fields else value


def with_nones(column):
    """The column's rows, with None for each value that is not valid."""
    if isinstance(column.values, ListColumn):
        items = with_nones(column.values)
    else:
        values = column.values.astype(object)
        if column.valid is not None:
            values[~column.valid] = None
        items = values.tolist()
    if column.offsets is None:
        return items
    assert (column.offsets.dtype, column.offsets[0]) == (np.int64, 0)
    return [items[a:b] for a, b in zip(column.offsets, column.offsets[1:], strict=False)]


def value_dtype(kind):
    if kind.num_fields:
        return value_dtype(kind.value_type)
    return np.dtype(object if kind in TEXT else kind.to_pandas_dtype())


STREAMED = {  # Its first group is too large to be read whole.
    "kinds": [(pa.list_(pa.list_(pa.string())), 0.02), (pa.list_(pa.int16(), 2), 0.0005)],
    "layout": [[4500], [1500, 30]],
    "buffer_size": 1,
}


@example(**STREAMED, batch=700, ranks=2, shuffle=False, in_memory=False, pad_last=True)
@given(
    kinds=st.lists(st.tuples(kinds, st.sampled_from([0, 0.02, 0.4])), min_size=1, max_size=5),
    layout=layouts,
    batch=st.integers(1, 40),
    ranks=st.integers(1, 3),
    buffer_size=st.sampled_from([1, 2_000, 20_000, "256MB"]),
    shuffle=st.booleans(),
    in_memory=st.booleans(),
    pad_last=st.booleans(),
)
def test_batches_hold_what_pyarrow_reads(
    kinds, layout, batch, ranks, buffer_size, shuffle, in_memory, pad_last
):
    rows, rng = sum(map(sum, layout)), np.random.default_rng(len(kinds))
    arrays = {f"c{i}": random_array(kind, rows, rate, rng) for i, (kind, rate) in enumerate(kinds)}
    table = pa.table({"id": np.arange(rows), **arrays})
    fills = {name: "" if value_dtype(a.type).kind == "O" else False for name, a in arrays.items()}
    pad_last = pad_last or rows < ranks * -(-rows // (ranks * batch))
    options = {"shuffle": shuffle, "buffer_size": buffer_size, "pad_last": pad_last}
    with tempfile.TemporaryDirectory() as folder:
        if not in_memory:
            table = pq.read_table(write_files(Path(folder), layout, table))
        dataset = Dataset(table if in_memory else folder, fill_null=fills)
        steps = [step for loader in on_ranks(dataset, ranks, batch, **options) for step in loader]
    order = [row for step in steps for row in ids(step)]
    assert (sorted(order) if shuffle else order) == list(range(rows))
    for name, array in arrays.items():
        truth = [expected(value, array.type) for value in table[name].to_pylist()]
        for step in steps:
            column, real = step[0][name], ids(step)
            assert column.dtype == value_dtype(array.type)
            assert len(column) == (batch if pad_last else len(real))
            assert with_nones(column)[: len(real)] == [truth[row] for row in real]
