"""Embedding tables that are split into shards, with their lookups and sparse updates."""

from merlin.loader.sharded.capacity import recommend_max_ids
from merlin.loader.sharded.configs import FeatureConfig, TableConfig
from merlin.loader.sharded.keys import distribute_keys
from merlin.loader.sharded.numpy import ShardedEmbedding
from merlin.loader.sharded.optimizers import FTRL, SGD, Adagrad, Adam

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "FeatureConfig",
    "ShardedEmbedding",
    "TableConfig",
    "distribute_keys",
    "recommend_max_ids",
]
