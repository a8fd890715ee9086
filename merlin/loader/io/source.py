"""The two protocols of reading: a `Source` gives Arrow tables, and a `Reader` gives batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from merlin.loader.columns import Batch
from merlin.loader.io.fields import Field
from merlin.loader.schema import Schema


class Reader(Protocol):
    """The chosen columns of a data set, in groups whose sizes are known up front.

    Every batch has exactly the columns, dtypes and dense shapes of `schema`, in its order.
    Its arrays may be read-only and shared: the pipeline copies before it hands anything over.
    Methods are called from several threads at once.
    """

    @property
    def schema(self) -> Schema: ...

    @property
    def group_rows(self) -> Sequence[int]:
        """The number of rows in each group, which may be 0."""

    @property
    def row_bytes(self) -> int:
        """The estimated size of a decoded row. It sizes windows, so it decides the order of rows,
        and must depend on the data alone."""

    @property
    def concurrency(self) -> int:
        """How many reads to keep in flight to hide latency; 0 when reading is local work."""

    def read(self, group: int) -> Batch:
        """One whole group."""

    def stream(self, group: int, rows: int) -> Iterator[Batch]:
        """One group from its start, in batches of at most `rows`, without holding all of it."""

    def empty(self) -> Batch:
        """A batch of no rows, made without reading."""


class Bounds(NamedTuple):
    """Limits on the values of a column in one group. They need not be reached."""

    low: Any
    high: Any
    has_nulls: bool


class Source(Protocol):
    """Data in groups whose sizes are known up front.

    Tables have the columns `names`, which is never empty, in that order and with structs and maps
    flattened. Their types are as stored, and may differ from group to group. A source can be
    pickled, survives a fork, and is called from several threads at once.
    Subclass this to get the methods that have a body.
    """

    fields: Mapping[str, Field]
    group_rows: Sequence[int]
    concurrency: int = 0

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        """One whole group."""

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """One group from its start, at most `rows` at a time."""
        table = self.read(group, names)
        for start in range(0, table.num_rows, rows):
            yield table.slice(start, rows)

    def row_bytes(self, names: Sequence[str]) -> float:
        """The estimated size of a decoded row of these columns, from the data alone."""

    def bounds(self, group: int, name: str) -> Bounds | None:
        """What is known of a column's values without reading them."""
        return None

    def identity(self) -> Any:
        """JSON values that tell this data from other data of the same layout, wherever it lies."""

    def locate(self, group: int) -> str:
        """Where a group is, in words for an error message."""
