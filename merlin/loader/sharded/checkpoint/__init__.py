"""Checkpoints that any number of processes write and read, shard by shard."""

from merlin.loader.sharded.checkpoint.folder import Folder
from merlin.loader.sharded.checkpoint.loading import Checkpoint, open_together
from merlin.loader.sharded.checkpoint.saving import ShardArray, save

__all__ = ["Checkpoint", "Folder", "ShardArray", "open_together", "save"]
