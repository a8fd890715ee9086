"""The rows that one rank holds."""

import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from merlin.loader.sharded.checkpoint import Piece
from merlin.loader.sharded.placement import Placement, Source


class Shard:
    """Shard number `index` of every table: its weights and slots, which may have no rows.

    They are neither parameters nor buffers, or DistributedDataParallel would overwrite them with
    those of rank 0.
    """

    def __init__(self, placement: Placement, index: int, device: torch.device) -> None:
        self._tables, self.index, self.device = placement.tables, index, device
        self.arrays = {
            table.name: {
                name: torch.empty(
                    (len(table.layout.rows(index)), table.dim), dtype=torch.float32, device=device
                )
                for name in table.array_names
            }
            for table in placement.tables.values()
        }

    def pieces(self) -> Iterator[Piece]:
        for name, arrays in self.arrays.items():
            for array_name, array in arrays.items():
                yield self._tables[name], array_name, self.index, array

    def fill(self, source: Source) -> int:
        """Set every value, a block at a time, and return their checksum."""
        checksum = 0
        for table, array_name, index, array in self.pieces():
            rows = table.layout.rows(index)
            for block in table.blocks(rows):
                values = torch.from_numpy(source(table, array_name, rows[block])).contiguous()
                checksum = zlib.crc32(values.numpy().data, checksum)
                array[block] = values
        return checksum

    def move(self, device: torch.device) -> None:
        self.device = device
        for arrays in self.arrays.values():
            for name in arrays:
                arrays[name] = arrays[name].to(device)

    def state(self) -> dict[str, Tensor]:
        """The arrays, under names that give their rows, so that shards cannot be mixed up."""
        return {
            f"{table.name}.{name}[{rows.start}:{rows.stop}:{rows.step}]": array
            for table, name, index, array in self.pieces()
            if (rows := table.layout.rows(index))
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        own = self.state()
        shapes = [{key: tuple(one[key].shape) for key in one} for one in (state, own)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"A state_dict holds one rank's rows. This one has {shapes[0]}, but this rank "
                f"needs {shapes[1]}. Use ShardedEmbedding.save and load, which take any layout."
            )
        for key, array in own.items():
            array.copy_(state[key])
