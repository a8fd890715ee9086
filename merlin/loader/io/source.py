"""What the pipeline needs from any kind of data."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from merlin.loader.columns import Batch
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
