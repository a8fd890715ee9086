"""Each kernel against the plainest NumPy or Python that gives the same answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from merlin.loader.arrays import Strings
from merlin.loader.kernels import events, gather, hashing, lookup, pad, pool, scatter
from merlin.loader.kernels.memory import address, empty
from tests.kernels.standing_in import standing_in


@pytest.fixture(scope="module", autouse=True, params=["kernels", "stand-ins"])
def _runner(request):
    with standing_in(lambda: request.param == "stand-ins"):
        yield


rngs = st.integers(0, 2**32).map(np.random.default_rng)
dtypes = st.sampled_from(["?", "i1", "f2", "i4", "f8"])
row_shapes = st.sampled_from([(), (3,), (2, 5), (0,)])


def random_array(rng, rows, dtype, shape=()):
    return rng.integers(0, 100, (rows, *shape)).astype(dtype)


def random_offsets(rng, rows):
    return np.concatenate([[0], np.cumsum(rng.integers(0, 7, rows))]).astype(np.int64)


def bases(arrays):
    return np.array([address(array) for array in arrays])


def test_integer_hashes_are_splitmix64():
    # The generator's first outputs for the seeds 0 and 1234567.
    hashes = hashing.hash_integers(np.array([0, 1234567]))
    assert hashes.tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]


@given(st.integers(0, 60), st.integers(0, 2**64 - 1))
def test_permutation_is_an_inside_out_shuffle(size, key):
    states = [(key + step * 0x9E3779B97F4A7C15) % 2**64 for step in range(size)]
    order = []
    for position, draw in enumerate(hashing.hash_integers(np.array(states, np.uint64)).tolist()):
        order.append(position)
        other = (draw >> 32) * (position + 1) >> 32
        order[position], order[other] = order[other], position
    assert hashing.permutation(size, key).tolist() == order


def test_every_permutation_is_equally_likely():
    orders = [hashing.permutation(4, key) for key in range(4800)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 50  # Chi-squared at p = 0.001.


@given(st.lists(st.binary(max_size=20), min_size=1, max_size=30))
def test_string_hashes_are_equal_just_where_the_strings_are(items):
    items = [*items, *items, *(item + b"\0" for item in items)]
    strings = Strings.from_numpy(np.array(items, object))
    hashes = hashing.hash_strings(strings.data, strings.offsets)
    assert_array_equal(hashes[:, None] == hashes, [[a == b for b in items] for a in items])


@given(rngs, dtypes, row_shapes, st.integers(0, 300))
def test_scatter_is_indexed_assignment(rng, dtype, shape, count):
    source, target = (random_array(rng, 300, dtype, shape) for _ in range(2))
    rows, places = (rng.permutation(300)[:count].astype(np.uint32) for _ in range(2))
    expected = target.copy()
    expected[places] = source[rows]
    scatter.scatter_rows([scatter.Copy(target, source)], rows, places)
    assert_array_equal(target, expected)


@pytest.mark.parametrize("longest", [3, 7, 16, 79])
@given(rngs, st.lists(st.tuples(dtypes, row_shapes), min_size=1, max_size=4))
def test_scatter_fills_runs_of_any_length_and_nothing_between_them(longest, rng, columns):
    lengths = rng.integers(1, longest + 1, 10)
    places = np.arange(lengths.sum()) + np.repeat(np.arange(10), lengths)
    rows = rng.integers(0, 300, len(places))
    pairs = [(random_array(rng, 810, *each), random_array(rng, 300, *each)) for each in columns]
    expected = [target.copy() for target, _ in pairs]
    copies = [scatter.Copy(*pair) for pair in pairs]
    scatter.scatter_rows(copies, rows.astype(np.uint32), places.astype(np.uint32))
    for wanted, (target, source) in zip(expected, pairs, strict=True):
        wanted[places] = source[rows]
        assert_array_equal(target, wanted)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_scatter_fills_runs_of_every_short_length(dtype):
    source = np.arange(1, 201, dtype=dtype)
    for length in range(1, 41):
        places = np.arange(5 * length, dtype=np.uint32)
        places += places // length
        rows = np.random.default_rng(length).permutation(200)[: len(places)].astype(np.uint32)
        target, expected = np.zeros((2, 210), dtype)
        expected[places] = source[rows]
        scatter.scatter_rows([scatter.Copy(target, source)], rows, places)
        assert_array_equal(target, expected)


@pytest.mark.parametrize(("row", "place"), [(5, 0), (0, 5)])
def test_scatter_refuses_indices_out_of_range(row, place):
    with pytest.raises(IndexError):
        scatter.scatter_rows([scatter.Copy(*np.zeros((2, 5)))], *np.uint32([[row], [place]]))


@given(rngs, dtypes, row_shapes)
def test_scatter_goes_through_picks(rng, dtype, shape):
    pool, picks = random_array(rng, 20, dtype, shape), rng.integers(0, 20, 300, np.uint32)
    picked, plain = (random_array(rng, 300, dtype, shape) for _ in range(2))
    rows, places = (rng.permutation(300).astype(np.uint32) for _ in range(2))
    copies = [scatter.Copy(picked, pool, picks), scatter.Copy(plain, pool[picks])]
    scatter.scatter_rows(copies, rows, places)
    assert_array_equal(picked[places], pool[picks[rows]])
    assert_array_equal(plain, picked)


@given(rngs, dtypes, row_shapes, st.integers(0, 50))
def test_gathers_pick_items_and_lists_from_several_arrays(rng, dtype, shape, count):
    offsets = [random_offsets(rng, 20) for _ in range(3)]
    values = [random_array(rng, max(bounds[-1], 20), dtype, shape) for bounds in offsets]
    parts, rows = rng.integers(0, 3, count), rng.integers(0, 20, count)
    picks, pairs = parts << gather.PART_SHIFT | rows, list(zip(parts, rows, strict=True))

    items = gather.gather_items(bases(values), values[0], picks)
    assert items.tolist() == [values[part][row].tolist() for part, row in pairs]

    lists = [values[part][offsets[part][row] : offsets[part][row + 1]] for part, row in pairs]
    starts, bounds = gather.find_spans(bases(offsets), picks)
    assert np.diff(bounds).tolist() == list(map(len, lists))
    expected = np.concatenate([values[0][:0], *lists])
    assert_array_equal(gather.gather_spans(bases(values), values[0], starts, bounds), expected)
    each = gather.expand_spans(starts, bounds)
    assert_array_equal(gather.gather_items(bases(values), values[0], each), expected)


@given(rngs, dtypes, row_shapes, st.integers(1, 8), st.booleans(), st.booleans())
def test_padding_is_slicing_each_list(rng, dtype, shape, size, left, last):
    offsets = random_offsets(rng, 12)
    values = random_array(rng, offsets[-1], dtype, shape)
    expected, real = np.ones((12, size, *shape), dtype), np.zeros((12, size), bool)
    for row, items in enumerate(np.split(values, offsets[1:-1])):
        kept = items[-size:] if last else items[:size]
        where = slice(size - len(kept), size) if left else slice(len(kept))
        expected[row, where], real[row, where] = kept, True
    padded, mask = pad.pad_lists(values, offsets, size, 1, left=left, last=last)
    assert_array_equal(padded, expected)
    assert_array_equal(mask, real)


@pytest.mark.parametrize("offsets", [[0, 9], [-1, 2], [2, 1]])
def test_bad_offsets_are_errors(offsets):
    rows, offsets = np.zeros(3, np.int64), np.array(offsets)
    with pytest.raises(IndexError):
        pad.pad_lists(rows, offsets, 2, 0, left=False, last=False)
    with pytest.raises(IndexError):
        pool.pool_vectors(np.ones((2, 2), "f4"), rows, offsets, None, None, np.zeros(2))


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3), max_size=60), rngs)
def test_the_hash_table_is_a_dict(keys, rng):
    known = list(dict.fromkeys(keys[::2]))
    slots, repeat = lookup.build_slots(np.array(known, np.int64))
    asked = rng.permutation(np.array(keys * 2, np.int64))
    assert repeat == -1
    assert lookup.find_rows(slots, asked).tolist() == [
        known.index(key) if key in known else lookup.UNKNOWN for key in asked.tolist()
    ]


def test_ids_that_count_up_get_a_direct_table_that_is_no_larger():
    known, asked = np.array([30, 0, 7, 2]), np.array([7, -1, 31, 32, 30, 0, 1, -(2**63), 2**32 + 7])
    (direct, _), (hashed, _) = lookup.build_slots(known), lookup.build_slots(known * 9)
    assert (direct.ndim, hashed.ndim) == (1, 2)
    assert direct.nbytes <= hashed.nbytes
    assert lookup.find_rows(direct, asked).tolist() == [2, -1, -1, -1, 0, 1, -1, -1, -1]
    assert lookup.build_slots(np.array([3, 1, 2, 1, 3]))[1] == 3


@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 21])
def test_strings_found_by_hash_must_match_in_every_byte(size):
    changed = ["a" * at + "b" + "a" * (size - at - 1) for at in range(size)]
    known = Strings.from_numpy(np.array(["a" * size]))
    asked = Strings.from_numpy(np.array(["a" * size, "a" * (size + 1), *changed]))
    rows = np.zeros(len(asked), np.int64)
    lookup.confirm_strings(
        address(known.data), known.offsets, address(asked.data), asked.offsets, rows
    )
    assert rows.tolist() == [0] + [lookup.UNKNOWN] * (size + 1)


@given(rngs, st.sampled_from(["f2", "f4", "f8"]), st.integers(1, 70), st.booleans())
def test_gathering_and_pooling_vectors_is_indexing_and_summing(rng, dtype, dim, weighted):
    table = rng.normal(size=(9, dim + 1)).astype(dtype)[:, 1:]
    unknown, offsets = rng.normal(size=dim).astype(dtype), random_offsets(rng, 8)
    rows = rng.integers(-2, 9, offsets[-1])
    vectors = np.vstack([table, np.zeros(dim, dtype), unknown])[rows]
    assert_array_equal(pool.gather_vectors(table, rows, unknown), vectors)

    weights, divisors = (rng.random(len(rows)), rng.random(8) + 1) if weighted else (None, None)
    terms = vectors.astype(float) * (weights[:, None] if weighted else 1)
    sums = np.array([bag.sum(0) for bag in np.split(terms, offsets[1:-1])])
    pooled = pool.pool_vectors(table, rows, offsets, weights, divisors, unknown)
    assert_allclose(pooled, sums / (divisors[:, None] if weighted else 1), atol=1e-5)


@pytest.mark.parametrize("dim", [1, 7, 8, 12, 16, 31, 32, 50, 64, 100, 300])
def test_pooling_covers_every_part_of_a_vector(dim):
    rng = np.random.default_rng(dim)
    table, offsets = rng.integers(-9, 9, (20, dim)).astype("f4"), random_offsets(rng, 30)
    rows = rng.integers(0, 20, offsets[-1])
    pooled = pool.pool_vectors(table, rows, offsets, None, None, np.zeros(dim))
    assert_array_equal(pooled, [bag.sum(0) for bag in np.split(table[rows], offsets[1:-1])])


@pytest.mark.parametrize("dim", [16, 50, 64])
def test_a_gather_too_large_for_the_cache_is_still_indexing(dim):
    rng = np.random.default_rng(dim)
    table, unknown = rng.random((99, dim + 1), "f4")[:, 1:], rng.random(dim, "f4")
    rows = rng.integers(-2, 99, 70_000)
    expected = np.vstack([table, np.zeros(dim, "f4"), unknown])[rows]
    assert_array_equal(pool.gather_vectors(table, rows, unknown), expected)


def test_every_float16_is_widened_exactly():
    table = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    pooled = pool.pool_vectors(table, np.array([0]), np.array([0, 1]), None, None, np.zeros(1))
    assert_array_equal(pooled, table.astype(np.float32))


def test_rows_past_the_end_of_a_table_are_errors():
    table, rows, zeros = np.ones((2, 2), "f4"), np.array([2]), np.zeros(2)
    with pytest.raises(IndexError):
        pool.gather_vectors(table, rows, zeros)
    with pytest.raises(IndexError):
        pool.pool_vectors(table, rows, np.array([0, 1]), None, None, zeros)


def test_large_buffers_are_aligned_and_writable():
    buffer = empty((10_001, 3), np.float32)
    assert address(buffer) % 64 == 0
    assert buffer.flags.writeable


def test_an_address_is_the_one_that_numpy_gives():
    whole = np.arange(24).reshape(4, 6)
    views = whole[1:, ::2], whole[::-1], whole[:0], whole.view(np.recarray), np.frombuffer(bytes(8))
    for array in whole, empty((2**16,), "f4"), *views:
        assert address(array) == array.ctypes.data


@given(rngs, dtypes)
def test_dealing_is_a_stable_sort_by_part(rng, dtype):
    values, parts = rng.integers(0, 100, 50).astype(dtype), rng.integers(0, 7, 50, np.uint16)
    bits = values.view(f"u{values.itemsize}")
    dealt = events.deal(np.split(bits, [3, 20]), parts, np.bincount(parts))
    assert_array_equal(dealt, bits[np.argsort(parts, kind="stable")])


@given(rngs, st.sampled_from([1, 3, 2**62]))
def test_a_pool_has_each_item_of_overlapping_spans_once(rng, length):
    firsts, stops = np.sort(np.sort(rng.integers(0, 60, (2, 20)), axis=0), axis=1)
    spans = [list(range(first, stop))[-length:] for first, stop in zip(firsts, stops, strict=True)]
    positions, bounds = gather.pool_spans(firsts, stops, length)
    assert positions.tolist() == sorted(set().union(*spans))
    assert [positions[start:stop].tolist() for start, stop in bounds] == spans
