"""The tables and data of a small DLRM, for the engines that train one."""

import numpy as np
import pyarrow as pa

from merlin.loader import Dataset
from merlin.loader.sharded import FTRL, Adam, FeatureConfig, TableConfig
from tests.sharded.cases import random_lists

DIM = 4
TABLES = ("item", "user", "country")


def click_features(**options):
    item = TableConfig("item", 101, DIM, combiner="sqrtn", sharding="mod", **options)
    user = TableConfig("user", 53, DIM, sharding="div", optimizer=Adam(0.01), **options)
    country = TableConfig("country", 3, DIM, sharding="table", optimizer=FTRL(0.1), **options)
    tables = {"item": item, "history": item, "user": user, "country": country}
    return [FeatureConfig(name, table) for name, table in tables.items()]


def clicks(rows):
    """Odd items are clicked."""
    rng = np.random.default_rng(0)
    columns = {
        "item": rng.integers(0, 101, rows),
        "history": random_lists(rng, rows, 101),
        "user": rng.integers(0, 53, rows),
        "country": rng.integers(0, 3, rows),
        "price": rng.standard_normal(rows, np.float32),
    }
    columns["click"] = (columns["item"] % 2).astype(np.float32)
    return Dataset(pa.table(columns), targets="click")
