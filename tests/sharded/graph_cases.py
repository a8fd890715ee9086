"""Plain inputs that a graph must route as the host does, on either backend of Keras."""

import numpy as np

from merlin.loader.sharded import FeatureConfig, TableConfig

KNOWN = [70, -1, -5, 2**30, 3]


def flat(name, lists, dtype=np.int64):
    offsets = np.cumsum([0, *map(len, lists)])
    values = np.array([each for row in lists for each in row], dtype)
    return {f"{name}__values": values, f"{name}__offsets": offsets}


def mixed():
    """Features, inputs and weights, with every layout, combiner and shape of input."""
    rng = np.random.default_rng(0)
    rows = TableConfig("rows", 11, 2, combiner="sqrtn", sharding="div")
    raw = TableConfig("raw", dim=2, ids=KNOWN, sharding="mod")
    known = TableConfig("known", dim=2, ids=np.uint64([7, 9]), unknown_row=False, sharding="table")
    few = TableConfig(
        "few", 7, 2, combiner="sum", sharding="mod", max_ids_per_partition=2, allow_id_dropping=True
    )
    features = [
        FeatureConfig("bags", rows),
        FeatureConfig("slots", rows),
        FeatureConfig("sequence", rows, 2, keep="last"),
        FeatureConfig("masked", raw),
        FeatureConfig("one", raw, 2),
        FeatureConfig("nested", known, 2, keep="first"),
        FeatureConfig("dropped", few),
    ]
    lists = [[3, 10, -1], [], [0], [4, 4], [1, 2, 5, 6], [9]]
    inputs = {
        **flat("bags", lists),
        **flat("time", [[1.0, 2.0, np.nan], [], [0.0], [3.0, -1.0], [1] * 4, [2]], np.float32),
        **flat("sequence", lists),
        "slots": rng.integers(-1, 11, (6, 2, 3)),
        "masked": rng.choice([*KNOWN, 8, -2], (6, 3)),
        "masked__mask": rng.random((6, 3)) < 0.8,
        "one": np.array([*KNOWN, 4], np.int32),
        "nested__values": np.array([7, 9, 8, -1, 9, 7]),
        "nested__offsets": np.array([0, 3, 3, 4, 4, 5, 5]),
        "nested__offsets_1": np.array([0, 2, 4, 5, 5, 6]),
        "dropped": rng.integers(-1, 7, (6, 5)),
        "__mask__": np.arange(6) < 5,
    }
    return features, inputs, {"bags": "time"}
