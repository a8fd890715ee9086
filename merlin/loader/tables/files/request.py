"""What each format's reader is given, and what it gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from merlin.loader.kernels.memory import HostArray

PART_BYTES = 16 * 2**20


class VectorBlock(NamedTuple):
    """Consecutive rows of a table. `ids` is None if an id is its row."""

    vectors: HostArray
    ids: pa.Array | None


@dataclass(frozen=True)
class TableRequest:
    path: str
    id_column: str | None
    vector_columns: Sequence[str] | None
    wants_ids: bool  # False if the user has them from elsewhere.
    encoding: str | None
    storage_options: Mapping[str, Any] | None
    cache_dir: str | os.PathLike[str] | None
    mapped: bool

    def choose_ids(self, candidates: Sequence[str]) -> str | None:
        """The name of the ids, of those that could be."""
        if self.id_column is not None or not self.wants_ids:
            return self.id_column
        if "id" in candidates:
            return "id"
        if len(candidates) > 1:
            raise ValueError(f"Say with id_column= which of {list(candidates)[:10]} holds the ids.")
        return candidates[0] if candidates else None

    def choose_arrays(
        self, shapes: Mapping[str, tuple[int, ...]], id_candidates: Sequence[str]
    ) -> tuple[str, str | None]:
        """Among arrays of these `shapes`, the name of the vectors and that of their ids."""
        names = self.vector_columns or [name for name in shapes if len(shapes[name]) == 2]
        if len(names) != 1 or len(shapes.get(names[0], ())) != 2:
            raise ValueError(f"Name one 2-D array with vector_columns=. The arrays are {shapes}.")
        id_name, rows = self.choose_ids(id_candidates), shapes[names[0]][0]
        if id_name is not None and id_name not in shapes:
            raise ValueError(f"id_column={id_name!r} is not one of the arrays, which are {shapes}.")
        if id_name is not None and shapes[id_name] != (rows,):
            raise ValueError(
                f"There are {rows} vectors, but the ids {id_name!r} are {shapes[id_name]}."
            )
        return names[0], id_name


Advance = Callable[[float], object]
"""Is told what further share of the input has been read."""
