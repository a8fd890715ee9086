"""Yesterday's checkpoint in today's tables."""

import tracemalloc

import numpy as np
import pytest

from merlin.loader.sharded import Adagrad, Adam, FeatureConfig, ShardedEmbedding, TableConfig
from tests.sharded.cases import VIDEO, assert_close, one_feature, state, train, with_ids

RATE, START = 0.3, 0.1


class DenseById:
    """Adagrad over a dict from id to weights and accumulators. The key None is the unknown row."""

    def __init__(self, rowwise):
        self.rows, self.rowwise = {}, rowwise

    def begin_day(self, ids):
        def new(key):
            fresh = ShardedEmbedding(with_ids([] if key is None else [key]))
            return fresh.weights("table")[0].astype(float), np.full(1 if self.rowwise else 4, START)

        self.rows = {key: self.rows.get(key) or new(key) for key in [*ids, None]}

    def train(self, bags):
        bags = [[each if each in self.rows else None for each in bag] for bag in bags]
        sums = [sum((self.rows[key][0] for key in bag), np.zeros(4)) for bag in bags]
        gradients = {}
        for bag, total in zip(bags, sums, strict=True):
            for key in bag:
                gradients[key] = gradients.get(key, 0) + 2 * total / len(bags)
        for key, gradient in gradients.items():
            weights, squares = self.rows[key]
            squares = squares + ((gradient**2).mean() if self.rowwise else gradient**2)
            self.rows[key] = weights - RATE * gradient / np.sqrt(squares), squares

    def arrays(self):
        weights, squares = zip(*self.rows.values(), strict=True)
        return {"weights": np.array(weights), "accumulators": np.array(squares)}


@pytest.mark.parametrize(("kind", "rowwise"), [(int, False), (str, True)])
def test_three_days_on_a_changing_catalogue_equal_a_reference_keyed_by_id(
    engine, kind, rowwise, tmp_path, monkeypatch
):
    monkeypatch.setattr("merlin.loader.sharded.placement._BLOCK_BYTES", 5 * 16)
    rng, reference, yesterday = np.random.default_rng(0), DenseById(rowwise), set()
    world = list(map(kind, rng.integers(-(2**62), 2**62, 40).tolist()))
    for day, (size, shards, sharding) in enumerate(
        [(20, 2, "mod"), (31, 3, "div"), (17, 4, "mod")]
    ):
        ids = [world[i] for i in rng.permutation(40)[:size]]
        optimizer = Adagrad(RATE, START, rowwise=rowwise)
        sharded = engine(with_ids(ids, sharding=sharding), optimizer, shards)
        if day:
            sharded.load(tmp_path, strict=False)
            counts = yesterday & set(ids), set(ids) - yesterday, yesterday - set(ids)
            assert all(counts)
            assert sharded.last_load == {"table": tuple(map(len, counts))}
        reference.begin_day(ids)
        for _ in range(3):
            bags = [[world[i] for i in rng.integers(0, 40, n)] for n in [3, 0, 1, 4] * 3]
            train(sharded, {"ids": bags})
            reference.train(bags)
        assert_close(state(sharded, ["table"]), {"step": 3 * day + 3, "table": reference.arrays()})
        sharded.save(tmp_path)
        yesterday = set(ids)


def saved(features, folder, optimizer=None):
    sharded = ShardedEmbedding(features, optimizer, 2)
    sharded.save(folder)
    return folder


def test_the_same_ids_in_another_order_load_by_default(engine, shards, sharding, tmp_path):
    order = np.array([3, 0, 6, 5, 1, 2, 4])
    sharded = engine(with_ids(order.astype(np.uint64), sharding=sharding), None, shards)
    sharded.load(saved(with_ids(range(7), initializer=VIDEO), tmp_path))
    assert_close(sharded.weights("table"), VIDEO[[*order, 7]], 0)
    assert sharded.last_load == {"table": (7, 0, 0)}


@pytest.mark.parametrize(
    ("ids", "strict", "message"),
    [
        ([1, 2, 3, 4], True, "1 are new, and 0 saved.*strict=False"),
        ([1, 2], True, "0 are new, and 1 saved"),
        (["1", "2", "3"], False, "strings, but these are int64"),
    ],
)
def test_ids_that_do_not_fit_change_nothing(ids, strict, message, tmp_path):
    sharded = ShardedEmbedding(with_ids(ids, initializer=7))
    with pytest.raises(ValueError, match=message):
        sharded.load(saved(with_ids([1, 2, 3]), tmp_path), strict=strict)
    assert (sharded.weights("table") == 7).all()
    assert sharded.last_load is None


@pytest.mark.parametrize("ids", [[10, 20], [20, 10], [10, 20, 30], [10], []])
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("after", [True, False])
def test_the_unknown_row_is_kept_if_both_have_one(ids, before, after, tmp_path):
    saved(with_ids([10, 20], unknown_row=before, initializer=VIDEO[: 2 + before]), tmp_path)
    after = after or not ids
    sharded = ShardedEmbedding(with_ids(ids, unknown_row=after, initializer=-1), None, 2)
    sharded.load(tmp_path, strict=False)
    rows = {10: VIDEO[0], 20: VIDEO[1]} | ({None: VIDEO[2]} if before else {})
    expected = [rows.get(key, -np.ones(4)) for key in ids + [None] * after]
    assert_close(sharded.weights("table"), expected, 0)


@pytest.mark.parametrize("size", [5, 13])
def test_a_table_without_ids_grows_and_shrinks_by_row(engine, shards, sharding, size, tmp_path):
    original = ShardedEmbedding(one_feature(), Adam(0.1), 3)
    train(original, {"ids": np.arange(8)})
    original.save(tmp_path)
    sharded = engine(one_feature(np.full((size, 4), 9), sharding=sharding), Adam(0.1), shards)
    with pytest.raises(ValueError, match="strict=False"):
        sharded.load(tmp_path)
    train(sharded, {"ids": np.arange(size)})
    sharded.load(tmp_path, strict=False)
    expected = {
        name: np.concatenate([array, np.full((5, 4), 9 * (name == "weights"))])[:size]
        for name, array in state(original, ["table"])["table"].items()
    }
    assert_close(state(sharded, ["table"]), {"step": 1, "table": expected}, 0)
    assert sharded.last_load == {"table": (5, 0, 3) if size == 5 else (8, 5, 0)}


def test_a_checkpoint_without_ids_fits_only_with_a_row_for_each_id(tmp_path):
    saved(one_feature(), tmp_path)
    sharded = ShardedEmbedding(with_ids(list("abcdefgh"), initializer=-1), None, 3)
    sharded.load(tmp_path)
    assert_close(sharded.weights("table"), [*VIDEO, -np.ones(4)], 0)
    with pytest.raises(ValueError, match=r"8 rows are not one for each of the 7 ids.*set_weights"):
        ShardedEmbedding(with_ids(list("abcdefg"))).load(tmp_path, strict=False)


def test_a_new_table_starts_afresh_and_a_thawed_one_gets_new_slots(engine, tmp_path):
    saved(one_feature(VIDEO + 1, trainable=False), tmp_path, Adagrad())
    new = FeatureConfig("new", TableConfig("new", dim=1, ids=[4, 5], initializer=3))
    sharded = engine([new, *one_feature()], Adagrad(0.1), 2)
    train(sharded, {"new": [4, 5], "ids": [0, 1]})
    with pytest.raises(ValueError, match="no table 'new'"):
        sharded.load(tmp_path)
    sharded.load(tmp_path, strict=False)
    expected = {
        name: {"weights": weights, "accumulators": np.full(weights.shape, 0.1)}
        for name, weights in {"new": np.full((3, 1), 3), "table": VIDEO + 1}.items()
    }
    assert_close(state(sharded, expected), {"step": 0, **expected})
    assert sharded.last_load == {"new": (0, 2, 0), "table": (8, 0, 0)}


def test_a_checkpoints_file_of_ids_builds_the_table_that_serves_it(tmp_path):
    saved(with_ids(["b", "a"], initializer=VIDEO[:3]), tmp_path)
    sharded = ShardedEmbedding(with_ids(tmp_path / "save-0" / "table-0.ids.parquet"))
    sharded.load(tmp_path)
    assert_close(sharded.lookup({"ids": ["a", "c"]})["ids"], VIDEO[1:3], 0)


def test_loading_by_id_and_exporting_hold_no_table(tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.sharded.placement._BLOCK_BYTES", 100_000)
    monkeypatch.setattr("merlin.loader.sources.parquet.writer.GROUP_BYTES", 100_000)
    ids = np.random.default_rng(0).permutation(22_000)
    old, new = (
        ShardedEmbedding([FeatureConfig("f", TableConfig("t", dim=128, ids=own))], None, 2, seed=n)
        for n, own in enumerate([np.arange(20_000), ids])
    )
    old.save(tmp_path)
    for traced in (False, True):  # The first round compiles.
        if traced:
            tracemalloc.start()
        new.load(tmp_path, strict=False)
        new.export("t", tmp_path / "t.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < old.weights("t").nbytes / 8
    assert np.array_equal(new.weights("t")[:-1][ids < 20_000], old.weights("t")[ids[ids < 20_000]])
