"""What each format's reader is given, and what it gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from merlin.loader.kernels.memory import HostArray

PART_BYTES = 16 * 2**20


class Part(NamedTuple):
    """Consecutive rows of a table. `ids` is None if an id is its row."""

    vectors: HostArray
    ids: pa.Array | None


@dataclass(frozen=True)
class Request:
    path: str
    id_column: str | None
    vector_columns: Sequence[str] | None
    wants_ids: bool  # False if the user has them from elsewhere.
    encoding: str | None
    storage_options: Mapping[str, Any] | None
    cache_dir: str | os.PathLike[str] | None

    def choose_ids(self, candidates: Sequence[str]) -> str | None:
        """The name of the ids, of those that could be."""
        if self.id_column is not None or not self.wants_ids:
            return self.id_column
        if "id" in candidates:
            return "id"
        if len(candidates) > 1:
            raise ValueError(f"Say with id_column= which of {list(candidates)[:10]} holds the ids.")
        return candidates[0] if candidates else None


Advance = Callable[[float], object]
"""Is told what further share of the input has been read."""
