"""Seeded Parquet files of every kind that the page decoder reads, and ways to compare readings."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.columns.encoded import Picked
from merlin.loader.columns.leaves import all_offsets, leaf
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.dataset.to_column import decode
from merlin.loader.sources.parquet.dictionaries import DictionaryStore
from merlin.loader.sources.parquet.pages import PageReader
from merlin.loader.sources.source import check_rows
from merlin.loader.sources.specs import ColumnSpec

TYPES = [
    *map(
        pa.from_numpy_dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "?"]
    ),
    *[pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.date32()],
]
TEXT_TYPES = [pa.string(), pa.large_string(), pa.binary()]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def in_runs(rng, values):
    """Values that come in runs make other encodings and copies than those that do not."""
    return np.repeat(values, rng.geometric(pick(rng, 1, 1, 0.3, 0.02), len(values)))[: len(values)]


def random_mask(rng, count):
    return in_runs(rng, rng.random(count) < pick(rng, 0, 0, 0.01, 0.3, 1))


def random_values(rng, kind, count, nullable):
    if kind == pa.bool_():
        values = pa.array(in_runs(rng, rng.random(count) < 0.5))
    elif kind in TEXT_TYPES:
        letters = pick(rng, "ab", "abcdefgh", "aé語\0")
        sizes = rng.geometric(pick(rng, 0.5, 0.05), pick(rng, 1, 5, 300, count + 1)) - 1
        pool = ["".join(letters[i] for i in rng.integers(len(letters), size=n)) for n in sizes]
        values = pa.array(pool).cast(kind).take(in_runs(rng, rng.integers(len(pool), size=count)))
    else:
        distinct = pick(rng, 1, 2, 5, 300, count + 1)
        pool = np.frombuffer(rng.bytes(distinct * kind.byte_width), f"u{kind.byte_width}")
        pool = pool >> pick(rng, 0, 0, 4 * kind.byte_width)
        values = pa.array(in_runs(rng, rng.choice(pool, count))).view(kind)
    mask = random_mask(rng, count) if nullable else None
    return values.take(pa.array(np.arange(count), mask=mask))


def random_column(rng, name, rows):
    kind, nullable = pick(rng, *TYPES, *TEXT_TYPES * 2), pick(rng, True, True, False)
    form = pick(rng, "value", "value", "list", "list", "list" if kind in TEXT_TYPES else "fixed")
    if form == "value":
        return pa.field(name, kind, nullable), random_values(rng, kind, rows, nullable)
    item = pa.field("item", kind, pick(rng, True, False))
    if form == "fixed":
        size = pick(rng, 1, 3, 70)
        values = random_values(rng, kind, rows * size, item.nullable)
        array = pa.FixedSizeListArray.from_arrays(values, type=pa.list_(item, size))
    else:
        nulls = random_mask(rng, rows) & nullable
        lengths = rng.geometric(pick(rng, 1, 0.5, 0.05), rows) * ~(nulls | random_mask(rng, rows))
        values = random_values(rng, kind, lengths.sum(), item.nullable)
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
        array = pa.ListArray.from_arrays(offsets, values, pa.list_(item), mask=pa.array(nulls))
    return pa.field(name, array.type, nullable), array


def write_random(rng, path, rows, columns, **options):
    fields, arrays = zip(*(random_column(rng, f"c{i}", rows) for i in range(columns)), strict=True)
    options = {
        "row_group_size": pick(rng, rows, rows // 2 + 1),
        "compression": pick(rng, "none", "snappy", "zstd"),
        "data_page_version": pick(rng, "1.0", "2.0"),
        "use_dictionary": pick(rng, True, True, False),
        "dictionary_pagesize_limit": pick(rng, 64, 2**20),  # Past it, a chunk goes on as plain.
        "data_page_size": pick(rng, 50, 1000, 2**20),
        "write_batch_size": pick(rng, 7, 100, 1024),
        "write_page_checksum": pick(rng, True, False),
        "write_statistics": pick(rng, True, False),
        "write_page_index": pick(rng, True, False),
        "use_compliant_nested_type": pick(rng, True, False),
    } | options
    pq.write_table(pa.Table.from_arrays(arrays, schema=pa.schema(fields)), path, **options)
    return path


def contents(column):
    """All that can be seen of a column, to the bit."""
    column = column.expanded() if isinstance(column, Picked) else column
    values = leaf(column)
    stored = values.values.tolist() if column.dtype == object else values.values.tobytes()
    valid = None if values.valid is None else (values.valid.shape, values.valid.tobytes())
    offsets = [one.tolist() for one in all_offsets(column)]
    return column.dtype, column.shape, stored, valid, offsets


class Readings:
    """A data set's groups by our decoder alone, and by pyarrow alone."""

    def __init__(self, dataset, fill_null=None):
        found = contents_of(dataset)
        self.source, self.groups = found.source, np.flatnonzero(found.source.group_rows).tolist()
        self.specs = {
            column.name: ColumnSpec.of(column, found.fields[column.name], fill_null)
            for column in dataset.schema
        }
        store = DictionaryStore()
        store.limit_to(2**30)
        self.ours = PageReader(self.source, list(self.specs.values()), store).read

    def pyarrows(self, groups, name, span=None):
        parts = [self.source.read(group, [name])[name] for group in groups]
        for group, part in zip(groups, parts, strict=True):
            check_rows(len(part), self.source.group_rows[group])
        array = pa.chunked_array([one for part in parts for one in part.chunks])
        return decode(self.specs[name], array[span.start : span.stop] if span else array)
