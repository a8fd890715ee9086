"""The rows that one rank holds."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from merlin.loader.sharded.checkpoint import ShardArray
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, Rows, RowValues


def checksum_of(blocks: Iterable[Rows], checksum: int = 0) -> int:
    """Of values and of the rows that they go to."""
    for places, values in blocks:
        for part in (values,) if isinstance(places, slice) else (places, values):
            checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
    return checksum


class UnsavableKey(str):
    """A key in the state of a rank that lacks rows. Such a state may be copied, but not pickled.

    A key outlasts whatever rebuilds the dicts around it. `torch.distributed.checkpoint`, which
    stores every rank's rows, takes only its text.
    """

    __slots__ = ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(
            "This rank holds only some rows of the sharded tables, so a file of its state would "
            "lose the others. Call tables.save(folder) on all ranks, and leave the tables out of "
            "what you pickle, or use torch.distributed.checkpoint. If every rank writes and reads "
            "a file of its own, make the tables with file_per_rank=True."
        )


class Shard:
    """Shard number `index` of every table: its weights and slots, which may have no rows.

    They are neither parameters nor buffers, or DistributedDataParallel would overwrite them with
    those of rank 0.
    """

    def __init__(self, placement: Placement, index: int, device: torch.device) -> None:
        self._tables, self.index = placement.tables, index
        self.arrays = {
            table.name: {
                name: torch.empty(table.shape_of(index, name), dtype=torch.float32, device=device)
                for name in table.array_names
            }
            for table in placement.tables.values()
        }

    @property
    def device(self) -> torch.device:
        """That of the arrays, which `torch.load` may have put elsewhere than they were saved."""
        return next(iter(self.arrays.values()))[WEIGHTS].device

    def pieces(self) -> Iterator[ShardArray]:
        for name, arrays in self.arrays.items():
            for array_name, array in arrays.items():
                yield self._tables[name], array_name, self.index, array

    def fill(self, source: RowValues) -> int:
        """Set every value, a block at a time, and return their checksum."""
        return zlib.crc32(
            repr([self.write(*piece[:2], source) for piece in self.pieces()]).encode()
        )

    def write(self, table: PlacedTable, array_name: str, source: RowValues) -> int:
        """Set the rows of one array that `source` has, and return their checksum."""
        array, checksum = self.arrays[table.name][array_name], 0
        for places, values in source(table, array_name, self.index):
            values = np.require(values, requirements=["C", "W"])  # Not a read-only mapping.
            checksum = checksum_of([(places, values)], checksum)
            array[places] = torch.from_numpy(values).to(self.device)
        return checksum

    def move(self, device: torch.device) -> None:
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
