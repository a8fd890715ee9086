"""While kernels are compiled, their stand-ins give the same bits, also in turn with them.

`test_references.py` has more cases for both.
"""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_equal

from merlin.loader import Dataset, LoaderBase, Workflow, ops
from merlin.loader.arrays import Strings
from merlin.loader.kernels import (
    batching,
    events,
    hashing,
    logarithm,
    lookup,
    mixing,
    moments,
    pad,
    pool,
    text,
)
from merlin.loader.kernels.count import CountTable
from merlin.loader.kernels.memory import address
from merlin.loader.kernels.packing import pack, unpack
from merlin.loader.kernels.parquet import format, group, marks, thinning
from tests.kernels.standing_in import standing_in

ROWS = 3000


def shuffles(rng):
    return [hashing.permutation(size, 2**64 - size - 1) for size in (0, 1, 2, 100, 50_000)]


def string_hashes(rng):
    strings = Strings.from_numpy(np.array([rng.bytes(size % 35) for size in range(99)], object))
    return hashing.hash_strings(strings.data, strings.offsets[5:], salt=3)


def words(rng):
    texts = [bytes(rng.choice([0, 1, 255], size % 11).tolist()) for size in range(200)]
    strings = Strings.from_numpy(np.array(texts, object))
    return lookup.as_words(strings.data, strings.offsets[5:])


def mixes(rng):
    shapes = itertools.product([1, 7], [0, 123], [1, 100, 4096], [0, 777, 10**6], [256, 1024])
    return [mixing.mix_places([*rng.integers(0, 900, n).tolist(), 0], *rest) for n, *rest in shapes]


def deals(rng):
    """Some do not fit, for their items or for their rows."""
    found = []
    for rows, most_rows, batches in itertools.product([1, 40, 900], [12, 40, 999], [1, 25, 80]):
        lengths = (np.minimum(rng.zipf(1.6, rows), 50) - rng.integers(2)).astype(np.uint32)
        kinds = np.flatnonzero(counts := np.bincount(lengths))[::-1].copy()
        counts = counts[kinds]
        if dealt := batching.deal_rows(kinds, counts, batches, most_rows, 260):
            chosen, sizes = dealt
            kind_of = np.searchsorted(-kinds, -np.arange(51)).astype(np.uint16)
            starts = sizes.cumsum() - sizes
            places = batching.place_rows(lengths, kind_of, counts, chosen.copy(), starts, rows)
            assert sorted(places) == list(range(rows))
            dealt = chosen, sizes, places
        found.append(dealt)
    assert 5 < found.count(None) < 15
    return found


def padded_offsets(rng):
    offsets, counts = np.append(0, rng.integers(0, 9, 30).cumsum()), np.array([3, 0, 7, 6])
    return pad.pad_offsets(offsets, np.array([0, 7, 7, 24]), counts, 7, np.array([9, 3, 0, 5]))


def logarithms(rng):
    values = rng.integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    return logarithm.log1p(np.append(values[values > -1], np.float32([0, -0.0, np.inf]))).view("i4")


def statistics(rng):
    data = rng.normal(1e6, 1, (500, 3))
    data[::7, 0] = data[:, 1] = np.nan
    return [moments.moments(data, valid) for valid in (None, rng.random(data.shape) < 0.5)]


def counts(rng):
    table = CountTable()
    for size in 10, 30_000, 500:
        table.add(rng.integers(-9000, 9000, size))
        table.add(rng.integers(-5, 5, 20), rng.integers(1, 9, 20))
    return dict(zip(*(array.tolist() for array in table.items()), strict=True))


def earlier_events(rng):
    def stream(size):
        places = rng.integers(0, 5, (4, size), np.uint64) << np.uint64(61)
        places = places[:, events.sort_places(places)]
        return map(np.ascontiguousarray, np.split(places, [0, 1, 40, 41, 90], axis=1))

    return [list(events.find_earlier(stream(100), stream(size))) for size in (1, 50, 400)]


def packed_integers(rng):
    wide = rng.integers(-(2**63), 2**63, (64, 128)) >> np.arange(64)[:, None]
    cases = [np.append(wide, [7] * 200), wide[9, :5], wide[0, :0]]
    packed = list(map(pack, cases))
    blocks, roomy = [one for one, _ in packed], [np.pad(one, (0, 8)) for _, one in packed]
    damaged = unpack(blocks[0], roomy[0] ^ 1, 128) is None
    values = list(map(unpack, blocks, roomy, map(len, cases)))
    return [one.view(np.uint8) for one in blocks], roomy, values, damaged


def number_forms(rng):
    cells = ["".join(rng.choice(list("0159.-e"), size % 4)) for size in range(300)]
    numbers, firsts, _ = text.number_forms(pa.array(["", *cells, None])[1:])
    return numbers, firsts


def pooled_vectors(rng):
    table, rows = rng.normal(size=(50, 20)), rng.integers(-2, 50, 300)
    offsets, scales = np.sort(rng.integers(0, 300, 41)), [rng.random(300), rng.random(40)]
    return [
        pool.pool_vectors(table.astype(dtype)[:, :19], rows, offsets, *given, table[0, :19])
        for dtype in ("f2", "f4")
        for given in (scales, [None, None])
    ]


def kept_lists(rng):
    offsets, values, valid = np.arange(0, 60, 3), np.arange(57), rng.random(57) < 0.5
    rows = np.array([1, 2, 7, 18])
    items = thinning.keep_lists(address(values), address(valid), 8, offsets, rows)
    return values[:items], valid[:items], offsets[:5]


def written(rng, **options):
    pq.write_table(log(rng), sink := pa.BufferOutputStream(), **options)
    stored = sink.getvalue().to_pybytes()
    return stored, stored[-8 - int.from_bytes(stored[-8:-4], "little") : -8]


def page_marks(rng):
    """Of the columns that are not lists. Some outgrow their dictionaries, and one is cut short."""
    found = []
    for version in "1.0", "2.0":
        options = {"write_batch_size": 100, "dictionary_pagesize_limit": 3000, "data_page_size": 99}
        stored, footer = written(
            rng, data_page_version=version, write_page_checksum=True, **options
        )
        chunks = format.read_chunks(footer, 1, 7, len(stored))[0, :6]
        chunks["start"] += address(np.frombuffer(stored, np.uint8))
        chunks["stored_size"][0] -= 1
        cut, *whole = marks.find_marks(group.IN_MEMORY, chunks, np.zeros(6, np.int64), ROWS)[0]
        assert cut["rows"].tolist() == [0, ROWS]
        assert min(map(len, whole)) > 3
        found += whole
    return found


def footers(rng):
    stored, footer = written(rng, row_group_size=1000)
    chunks = format.read_chunks(footer, 3, 7, len(stored))
    assert chunks["levels"].all()
    return chunks, format.read_extremes(footer, 21), format.read_extremes(footer[:-40], 21)


@pytest.mark.parametrize(
    "run",
    [
        *(shuffles, string_hashes, mixes, logarithms, statistics, counts),
        *(earlier_events, number_forms, pooled_vectors, kept_lists, page_marks, footers),
        *(packed_integers, words, deals, padded_offsets),
    ],
)
def test_a_stand_in_gives_what_its_kernel_gives(run):
    expected = run(np.random.default_rng(0))
    for turns in [True], [True, False]:
        with standing_in(itertools.cycle(turns).__next__):
            assert_equal(run(np.random.default_rng(0)), expected)


def log(rng):
    items = rng.integers(0, 300, ROWS) * 1001
    return pa.table(
        {
            "user": rng.integers(0, 40, ROWS),
            "time": rng.integers(0, 1000, ROWS),
            "item": items,
            "word": [f"{item:08x}" for item in items],
            "price": pa.array(rng.random(ROWS, np.float32), mask=rng.random(ROWS) < 0.1),
            "label": rng.integers(0, 2, ROWS),
            "tags": [list(range(item % 5)) for item in items],
        }
    )


def columns(folder):
    """Its one row group is read in runs."""
    pq.write_table(log(np.random.default_rng(0)), folder / "log.parquet", data_page_size=512)
    dataset = Dataset(folder / "log.parquet")
    graph = (["item", "word"] >> ops.Categorify()) + (["tags"] >> ops.Padding(3))
    graph += ["price"] >> ops.FillMissing(0) >> ops.LogOp() >> ops.Normalize()
    return dataset, Workflow(graph + (["user"] >> ops.HashBucket(7))).fit(dataset)


def histories(folder):
    pyarrow.csv.write_csv(log(np.random.default_rng(0)).select(range(3)), folder / "log.csv")
    rows = Dataset(folder / "log.csv", cache_dir=folder)
    rows = rows.with_history("item", by="user", order_by="time", length=5)
    train, _ = rows.split_last(1, by="user", order_by="time")
    graph = ["item", "item_history"] >> ops.Categorify() >> ops.Padding(5)
    return train, Workflow(graph).fit(train)


@pytest.mark.parametrize("pipeline", [columns, histories])
def test_an_epoch_is_the_same_whenever_the_kernels_arrive(pipeline, tmp_path):
    def epoch(batches_before):
        (folder := tmp_path / str(batches_before)).mkdir()
        batches = []
        with standing_in(lambda: len(batches) < batches_before):
            dataset, workflow = pipeline(folder)
            options = {"shuffle": True, "seed": 1, "transforms": workflow, "buffer_size": "20KB"}
            with LoaderBase(dataset, 100, **options) as loader:
                for features, _ in loader:
                    batches.append(features.to_dict())
                return batches, loader.state_dict()

    expected = epoch(0)
    assert len(expected[0]) >= 29
    assert_equal(epoch(5), expected)
    assert_equal(epoch(ROWS), expected)
