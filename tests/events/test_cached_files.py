"""The cache's files give back every bit, and notice damage."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader.events.cached_files import open_groups, write_groups
from merlin.loader.kernels.events import sort_places
from merlin.loader.kernels.packing import SLACK, pack, packed_bytes, unpack


@pytest.mark.parametrize("count", [0, 1, 127, 129, 1000])
def test_integers_of_every_width_are_packed_exactly(count):
    rng = np.random.default_rng(count)
    for bits in range(65):
        spans = rng.integers(0, 2**bits, count, np.uint64)
        for least in 0, 2**63, 2**64 - 5:
            values = (spans + np.uint64(least)).view(np.int64)
            blocks, packed = pack(values)
            assert packed_bytes(blocks, count) == len(packed)
            assert np.array_equal(unpack(blocks, np.pad(packed, (0, SLACK)), count), values)
        if bits <= 56:
            assert len(pack(spans)[1]) <= count * bits / 8 + 1


@pytest.fixture
def table(tmp_path):
    """Only its later groups have nulls."""
    rng = np.random.default_rng(0)
    columns = {
        "small": pa.array(rng.integers(-9, 9, 900), pa.int8(), np.arange(900) % 401 == 400),
        "hashed": rng.integers(-(2**63), 2**63, 5)[rng.integers(0, 5, 900)],
        "text": rng.integers(0, 9, 900).astype(str),
        "count": np.arange(900),
    }
    table = pa.table(columns)
    write_groups(tmp_path / "a.parquet", table.schema, (table[at:][:300] for at in (0, 300, 600)))
    return table


def test_groups_and_some_of_their_rows_come_back(table, tmp_path):
    files, names = open_groups(tmp_path), table.column_names[::-1]
    assert files.group_rows == [300] * 3
    assert pa.concat_tables(files.read(group, names) for group in range(3)) == table.select(names)
    for rows in np.array([3, 100, 299]), np.arange(100, 129), np.array([130, 256]), np.array([257]):
        for group in 1, 2:
            assert files.take(group, names, rows) == table.select(names).take(rows + 300 * group)


def test_damage_is_an_error(table, tmp_path):
    files, content = open_groups(tmp_path), (tmp_path / "a.packed").read_bytes()
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(220)]
    for damaged in content[:20], content[:100], *flipped:
        (tmp_path / "a.packed").write_bytes(damaged)
        with pytest.raises(OSError, match=r"a\.packed is damaged"):
            files.read(0, ["small"])


@pytest.mark.parametrize("time_bits", [0, 3, 50, 64])
def test_rows_in_no_order_are_sorted_by_every_bit(time_bits):
    rng = np.random.default_rng(time_bits)
    keys, times = (rng.integers(0, 2**bits, 9, np.uint64) for bits in (64, time_bits))
    parts = rng.choice(keys, 3000), rng.integers(0, 2, 3000), rng.choice(times, 3000)
    places = np.array([*parts, rng.permutation(3000) * 2**40], np.uint64)
    places[2] ^= rng.integers(0, 2, 3000, np.uint64)
    assert np.array_equal(sort_places(places), np.lexsort(places[::-1]))
