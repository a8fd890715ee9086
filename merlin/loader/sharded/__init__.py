"""Embedding tables that are split into shards, with their lookups and sparse updates."""

from merlin.loader.sharded.configs import FeatureConfig, TableConfig
from merlin.loader.sharded.engine import recommend_max_ids
from merlin.loader.sharded.numpy import ShardedEmbedding
from merlin.loader.sharded.optimizers import FTRL, SGD, Adagrad, Adam
from merlin.loader.sharded.routing.keys import distribute_keys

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
