import numpy as np
import pytest

from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig
from merlin.loader.sharded.layouts import Layout, lay_out
from tests.sharded.cases import IDS, assert_close, state, tpu_features, train


@pytest.mark.parametrize("size", [1, 2, 7, 8, 29])
def test_rows_are_where_each_layout_says(shards, size):
    ids = np.arange(size)
    expected = {
        "mod": [ids[shard::shards] for shard in range(shards)],
        "div": np.array_split(ids, shards),
        "table": [ids[:0]] * (shards - 1) + [ids],
    }
    for kind, parts in expected.items():
        layout = Layout(kind, size, shards, shards - 1 if kind == "table" else 0)
        assert [list(layout.rows(shard)) for shard in range(shards)] == list(map(list, parts))
        assert [parts[shard][row] for shard, row in zip(*layout.locate(ids), strict=True)] == list(
            ids
        )
        assert layout.height == max(map(len, parts))


@pytest.mark.parametrize("kind", ["mod", "div", "table"])
def test_ids_beyond_32_bits_are_located(kind):
    layout, ids = Layout(kind, 2**40 + 1, 3), [0, 2**31, 2**32 + 5, 2**39, 2**40]
    places = zip(*layout.locate(np.array(ids)), strict=True)
    assert [layout.rows(int(shard))[row] for shard, row in places] == ids


def test_whole_tables_take_turns():
    tables = [TableConfig(str(i), 10 + i, 1, sharding="table") for i in range(5)]
    assert [one.owners for one in lay_out(tables, [4] * 5, 3)] == [[0], [1], [2], [0], [1]]


def test_auto_splits_large_tables_and_balances_bytes():
    sizes = [100_000, 30_000, *range(100, 2000, 100)]
    layouts = lay_out([TableConfig(str(size), size, 1) for size in sizes], [4] * len(sizes), 4)
    assert [layout.kind for layout in layouts] == ["mod"] * 2 + ["table"] * 19
    loads = [sum(len(layout.rows(shard)) for layout in layouts) for shard in range(4)]
    assert max(loads) < 1.01 * min(loads)


def test_printing_shows_each_shards_rows_and_bytes():
    tables = TableConfig("a", 1001, 4, sharding="mod"), TableConfig("b", 5, 2, sharding="table")
    sharded = ShardedEmbedding([FeatureConfig(t.name, t) for t in tables], Adagrad(), shards=2)
    assert str(sharded).splitlines() == [
        "ShardedEmbedding(features=['a', 'b'], shards=2)",
        "  shard 0: 16.0kB",
        "    a[0:1001:2]  501 x 4  16.0kB",
        "  shard 1: 16.1kB",
        "    a[1:1001:2]  500 x 4  16.0kB",
        "    b[0:5]  5 x 2  80 B",
    ]


def default_table(engine, shards=1, sharding="mod", name="t", **options):
    table = TableConfig(name, 501, 16, sharding=sharding)
    return engine([FeatureConfig("ids", table)], None, shards, **options).weights(name)


def test_default_values_do_not_depend_on_the_layout(engine, shards, sharding):
    assert_close(default_table(engine, shards, sharding), default_table(ShardedEmbedding), 0)


def test_default_values_are_a_truncated_normal_that_follows_seed_and_name():
    values = default_table(ShardedEmbedding) * 4
    assert 1.99 < abs(values).max() <= 2
    assert values.mean() == pytest.approx(0, abs=0.03)
    assert values.std() == pytest.approx(0.8796, abs=0.02)
    assert (abs(values) < 1).mean() == pytest.approx(0.6827 / 0.9545, abs=0.015)
    others = [default_table(ShardedEmbedding, **change) for change in ({"seed": 1}, {"name": "u"})]
    for other in (*others, np.roll(values, 1, 0), np.roll(values, 1, 1)):
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < 0.04


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [(0.5, [[0.5]] * 3), (lambda rows: rows[:, None], [[0], [1], [2]]), ([[4], [5], [6]],) * 2],
)
def test_an_initializer_is_a_number_a_function_or_rows(engine, initializer, expected):
    table = TableConfig("t", 3, 1, initializer=initializer, sharding="mod")
    assert engine([FeatureConfig("ids", table)], None, 2).weights("t").tolist() == expected


def test_shards_in_a_directory_are_files_that_training_writes_to(tmp_path):
    mapped = ShardedEmbedding(tpu_features(), Adagrad(0.1), 3, directory=tmp_path)
    neighbour = ShardedEmbedding(tpu_features(), None, 1, directory=tmp_path)
    plain = ShardedEmbedding(tpu_features(), Adagrad(0.1), 3)
    assert train(mapped, IDS) == train(plain, IDS) == 335
    assert_close(state(mapped), state(plain), 0)
    assert neighbour.weights("video")[0].tolist() == [0, 1, 2, 3]

    files = [np.load(path) for path in tmp_path.rglob("*.npy")]
    assert len(files) == 2 * 2 * 3 + 2
    assert any(np.array_equal(file, plain.weights("video")[1::3]) for file in files)
    del mapped, neighbour
    assert not list(tmp_path.iterdir())
