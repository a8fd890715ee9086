"""No leak, and serving equals training: over random logs and graphs, with default arguments."""

import numpy as np
import pytest

from merlin.loader import ColumnSelector, LoaderBase, Workflow, ops
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.leaves import all_offsets, leaf, nest, valid_values
from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig
from tests.promises import draws

SEEDS = range(20)


@pytest.fixture(autouse=True)
def needs_duckdb():
    pytest.importorskip("duckdb")


def drawn(seed, cache):
    rng = np.random.default_rng(seed)
    events, length = draws.random_log(rng), int(rng.integers(1, 6))
    rows = draws.with_histories(events, length, cache)
    return rng, events, length, rows, Workflow(draws.random_graph(rng)).fit(rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_request_with_a_rows_whole_history_gets_that_rows_features(seed, tmp_path):
    rng, events, _, rows, workflow = drawn(seed, tmp_path)
    trained = draws.features_by_row(rows, workflow)
    workflow.save(tmp_path / "saved")
    loaded = Workflow.load(tmp_path / "saved")
    for row in rng.choice(len(events), 8):
        request = events[row] | draws.whole_history(events, events[row])
        del request["y"]
        for each in workflow, loaded:
            served = {name: draws.both_ways(c) for name, c in each.transform([request]).items()}
            np.testing.assert_equal(
                served, {name: [values[row]] for name, values in trained.items()}
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_no_feature_depends_on_its_rows_label_or_on_later_events(seed, tmp_path):
    rng, events, length, rows, workflow = drawn(seed, tmp_path)
    before = draws.features_by_row(rows, workflow)
    for row in rng.choice(len(events), 2):
        own = events[row]
        changed = [
            draws.event(rng, each["row"]) | {"time": each["time"]}
            if each["time"] > own["time"]
            else each
            for each in events
        ]
        changed[row] = own | {"y": 1 - own["y"]}
        after = draws.features_by_row(draws.with_histories(changed, length, tmp_path), workflow)
        np.testing.assert_equal(
            *({name: values[row] for name, values in f.items()} for f in (after, before))
        )


def scrambled(batch):
    """Other numbers under all that is not valid."""
    columns = dict(batch)
    for name, column in batch.items():
        if (valid := valid_values(column)) is not None and column.dtype != object:
            values = np.where(valid, leaf(column).values, column.dtype.type(3))
            inner = ScalarColumn(values, valid=leaf(column).valid)
            columns[name] = nest(inner, all_offsets(column))
    return columns


@pytest.mark.parametrize("seed", SEEDS)
def test_no_output_depends_on_what_lies_under_nulls_and_padding(seed, tmp_path):
    _, events, length, rows, _ = drawn(seed, tmp_path)
    fills = {"item": 5, "price": 77.0, "views": 9, "tags": 2, "city": "Oslo"}
    other = draws.with_histories(events, length, tmp_path, fill_null=fills)
    results = []
    for data, between in (rows, None), (other, lambda node: node >> scrambled):
        graph = draws.random_graph(np.random.default_rng([seed, 1]), between)
        features = draws.features_by_row(data, Workflow(graph).fit(data))
        results.append(
            {name: [marked for _, marked in values] for name, values in features.items()}
        )
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_no_tables_update_depends_on_it_either(seed, tmp_path):
    rng, _, _, rows, _ = drawn(seed, tmp_path)
    names, size = ["item", "item_history", "tags"], int(rng.integers(1, 7))
    table = TableConfig("t", draws.IDS, 2, combiner=str(rng.choice(["sum", "mean", "sqrtn"])))
    features = [FeatureConfig(name, table) for name in names]
    padding = ops.Padding(size, side=str(rng.choice(["left", "right"])))
    trained = []
    for node in ColumnSelector(names) >> padding, names >> padding >> scrambled:
        tables = ShardedEmbedding(features, optimizer=Adagrad(0.1), shards=2)
        first = tables.weights("t")
        for batch, _ in LoaderBase(rows, 16, transforms=node >> ops.Preprocess(tables)):
            tables.apply_gradients(batch["routed"], tables.lookup(batch["routed"]))
        trained.append(tables.weights("t"))
    assert not np.array_equal(first, trained[0])
    np.testing.assert_array_equal(*trained)
