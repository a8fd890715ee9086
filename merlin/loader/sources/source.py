"""What a source of rows must offer. A `Reader` turns its Arrow tables into batches."""

import contextlib
import copy
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from merlin.loader.arrays.device import Device
from merlin.loader.arrow.fields import Field
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.arrow.nested import conform, is_matrix, retyped, safe_to_take
from merlin.loader.arrow.sizes import spread
from merlin.loader.columns import Column
from merlin.loader.kernels.memory import HostArray
from merlin.loader.storage.file import File
from merlin.loader.threads import map_in_threads

Result = TypeVar("Result")

_CHECKED_LEAVES = 256  # Saved loader states depend on it, so it never changes.


class ValueRange(NamedTuple):
    """Limits on the values of a column in one group. They need not be reached."""

    low: Any
    high: Any
    has_nulls: bool


@dataclass(frozen=True)
class Revised:
    """A part of an `identity` that release 0.1 wrote as `former()`, as its states still hold it."""

    now: Any
    former: Callable[[], Any]


class Pooled(NamedTuple):
    """Lists that may overlap: row `i` is `items[bounds[i, 0]:bounds[i, 1]]`."""

    items: pa.Array
    bounds: HostArray


class Group(NamedTuple):
    """Where a group's rows are stored: in group `number` of `leaf`.

    `rows` are their positions there, ascending, or None for all. `constants` are the columns that
    are known without `leaf`: each with its one value or, in an `innermost` group, with one for each
    of the rows. `columns` are those that `leaf` stores, each with its name there, or None for all
    under their own names. Any other column is computed, and must be read from the source.
    """

    leaf: "Leaf"
    number: int
    rows: HostArray | None
    constants: Mapping[str, pa.Scalar | pa.Array]
    columns: Mapping[str, str] | None = None

    def innermost(self) -> "Group":
        """The same rows beneath any leaves that only rename, retype or add columns."""
        if (inner := self.leaf.beneath(self.number)) is None:
            return self
        if self.rows is not None:
            inner = inner.take(self.rows)
        return inner._replace(constants={**inner.constants, **self.constants})

    def take(self, rows: HostArray) -> "Group":
        """Some of these rows, by their rising positions among them."""
        constants = {
            name: value if isinstance(value, pa.Scalar) else value.take(rows)
            for name, value in self.constants.items()
        }
        return self._replace(
            rows=rows if self.rows is None else self.rows[rows], constants=constants
        )

    def pooled(self, names: Sequence[str]) -> dict[str, Pooled]:
        """Those of `names` that `leaf` can give as pools."""
        own = dict(zip(names, self.stored_names(names), strict=True))
        rows = np.arange(self.leaf.group_rows[self.number]) if self.rows is None else self.rows
        found = self.leaf.take_pooled(self.number, list(filter(None, own.values())), rows)
        return {name: found[one] for name, one in own.items() if one and one in found}

    def stored_names(self, names: Sequence[str]) -> tuple[str | None, ...]:
        """What `leaf` calls each of `names`, or None if it does not store it."""
        return tuple(names if self.columns is None else map(self.columns.get, names))


class Source(Protocol):
    """Data in groups whose sizes are known up front.

    Tables have the columns `names`, which is never empty, in that order and with structs and maps
    flattened. Their types are as stored, and may differ from group to group. A source can be
    pickled, survives a fork, and is called from several threads at once.
    A view of other sources subclasses this, and anything that holds rows subclasses `Leaf`.

    Attributes:
        concurrency: How many reads to keep in flight to hide latency; 0 for local work.
        device: Where batches are mixed, if `Leaf.read_on_device` can give any of their columns.
        later_names: The columns that the first part with rows lacks. They are read only on request.
        takes_rows: Whether `take` costs less than reading the whole group.
        seeks: Whether `take` of rows that lie together decodes few others.
        redraws: Whether `redrawn` gives other rows for other epochs.
        sorted_by: The `Keys` by which the rows were sorted as events, if they were.
        origin_limit: A bound on `origins`, or 0 if the rows are still in their original order.
    """

    fields: Mapping[str, Field]
    group_rows: Sequence[int]
    concurrency: int = 0
    device: Device | None = None
    later_names: Sequence[str] = ()
    takes_rows: bool = False
    seeks: bool = False
    redraws: bool = False
    sorted_by: object = None
    origin_limit: int = 0

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        """One whole group."""

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """One group from its start, at most `rows` at a time."""
        yield from _slices(self.read(group, names), rows)

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        """Some rows of a group, by their rising positions, of which there is at least one."""
        table = self.read(group, names)
        check_rows(table.num_rows, self.group_rows[group])
        is_run = rows[-1] - rows[0] == len(rows) - 1
        return table.slice(rows[0], len(rows)) if is_run else unsliced(table).take(rows)

    def origins(self, group: int) -> HostArray:
        """Numbers that put the rows in their original order. With no `origin_limit`, positions."""
        return np.arange(self.group_rows[group]) + sum(self.group_rows[:group])

    def redrawn(self, epoch: int) -> "Source":
        """The source that a shuffled loader reads in an epoch. Its groups are as large."""
        return self

    def resolve(self, group: int) -> Group:
        """Where a group's rows are stored. To say which they are, a filter reads its columns."""

    def stored_rows(self, group: int) -> int:
        """The size of the group that `resolve` would point to. Nothing is read to find it."""
        return self.group_rows[group]

    def leaves(self) -> Sequence["Leaf"]:
        """What holds the rows, in order, with those of which no row is kept."""

    def innermost_leaves(self) -> Sequence["Leaf"]:
        """Those that `Group.innermost` leads to."""
        return [inner for leaf in self.leaves() for inner in leaf.innermost_leaves()]

    def overlap(self, name: str) -> float:
        """About how many lists of a column have each item of its pool, or 0 if some have none."""
        return min((leaf.overlap(name) for leaf in self.leaves()), default=0)

    def files(self) -> Sequence["FileSource"]:
        """The leaves that are files."""
        return [file for leaf in self.leaves() for file in leaf.files()]

    def row_bytes(self, names: Sequence[str]) -> float:
        """The estimated size of a decoded row of these columns, from the data alone."""

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        """For each group, the least that a decoded row can average, as far as a footer tells."""
        return np.zeros(len(self.group_rows))

    def bounds(self, group: int, name: str) -> ValueRange | None:
        """What is known of a column's values without reading them."""
        return None

    def identity(self) -> Any:
        """JSON values that tell this data from other data of the same layout, wherever it lies."""

    def group_ids(self, groups: Sequence[int]) -> Any:
        """What names these groups in the `identity` of a view."""
        return groups

    def checksums(self, *, reads: bool = True) -> list[int]:
        """More evidence than `identity` has of the user's values and their order, in any columns.

        It stays cheap for any size of data. Unless it `reads`, it uses only footers and the like.
        """
        leaves = [leaf for leaf in self.leaves() if any(leaf.group_rows)]
        ends = spread(len(leaves), 2 * reads)
        found = map_in_threads(
            lambda at: leaves[at].checksums(reads=at in ends),
            spread(len(leaves), _CHECKED_LEAVES),
            self.concurrency or 1,
        )
        return [checksum for each in found for checksum in each]

    def version(self, names: Sequence[str]) -> Any:
        """A cache's key for these columns. Unlike `identity`, it changes whenever a value does."""

        def digest(group: int) -> str:
            found = hashlib.sha256()
            for table in self.stream(group, names, 2**16):
                for chunk in (chunk for column in table.columns for chunk in column.chunks):
                    plain = conform(chunk, retyped(chunk.type))  # Without a dictionary.
                    found.update(str(plain.type).encode())
                    found.update(pa.record_batch([plain], [""]).serialize())
            return found.hexdigest()

        return [list(names), list(map_groups(self, digest).values())]

    def locate(self, group: int) -> str:
        """Where a group is, in words for an error message."""

    def inherit(self, whole: "Source") -> None:
        """For a view that keeps the order of `whole`: take on the attributes that then hold."""
        self.concurrency, self.takes_rows = whole.concurrency, whole.takes_rows
        self.sorted_by, self.origin_limit = whole.sorted_by, whole.origin_limit
        self.redraws, self.seeks = whole.redraws, whole.seeks

    def copy_with(self, **attributes: object) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed


class Leaf(Source, Protocol):
    """A source that holds rows, and can also give its columns as they are stored.

    Attributes:
        has_pools: Whether `take_pooled` ever gives anything.
    """

    stored_schema: pa.Schema
    has_pools: bool = False

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        """As `read`, but with the structs and maps that hold `names` left whole."""

    @abstractmethod
    def checksums(self, *, reads: bool = True) -> list[int]:
        """A leaf that computes columns gives those of what it computes them from."""

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return flat_table(self.read_stored(group, names), self.fields, names)

    def stream_stored(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        """As `stream`, but with the structs and maps that hold `names` left whole."""
        return _slices(self.read_stored(group, names), rows)

    def stored_names(self, names: Sequence[str]) -> list[str]:
        """The stored columns that hold `names`."""
        return list(dict.fromkeys(self.fields[name].path[0] for name in names))

    def take_pooled(self, group: int, names: Sequence[str], rows: HostArray) -> dict[str, Pooled]:
        """As `take`, for those of `names` whose lists it would have to cut from a pool."""
        return {}

    def list_lengths(self, group: int, name: str) -> HostArray | None:
        """The length of each row's list, if that is known without the values."""
        return None

    def read_on_device(self, group: int, names: Sequence[str]) -> dict[str, Column]:
        """Those of `names` that it can give without the host's help. A null may hold anything."""
        return {}

    def resolve(self, group: int) -> Group:
        return Group(self, group, None, {})

    def leaves(self) -> Sequence["Leaf"]:
        return (self,)

    def beneath(self, group: int) -> Group | None:
        """The innermost group whose columns this one passes on, if it is a `Projected`."""
        return None

    def innermost_leaves(self) -> Sequence["Leaf"]:
        return (self,)

    def overlap(self, name: str) -> float:
        return 0

    def files(self) -> Sequence["FileSource"]:
        return ()


class FileSource(Leaf, Protocol):
    """One file."""

    file: File

    def files(self) -> Sequence["FileSource"]:
        return (self,)

    def version(self, names: Sequence[str]) -> Any:
        kinds = [self.fields[name].column_type() for name in names]
        return [self.file.identity(), list(names), kinds, self.identity()]


def unsliced(table: pa.Table) -> pa.Table:
    """For a `take` or a `filter`: every chunk as `safe_to_take` gives it."""
    for at, kind in enumerate(table.schema.types):
        if is_matrix(kind):
            chunks = list(map(safe_to_take, table.column(at).chunks))
            table = table.set_column(at, table.field(at), pa.chunked_array(chunks, kind))
    return table


def _slices(table: pa.Table, rows: int) -> Iterator[pa.Table]:
    return (table.slice(start, rows) for start in range(0, table.num_rows, rows))


@contextlib.contextmanager
def located(source: Source, group: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"While reading {source.locate(group)}.")
        raise


def map_groups(
    source: Source, function: Callable[[int], Result], groups: Sequence[int] | None = None
) -> dict[int, Result]:
    """`function(group)`, on several threads, for `groups` or else for all that have rows."""

    def call(group: int) -> Result:
        with located(source, group):
            return function(group)

    if groups is None:
        groups = [group for group, rows in enumerate(source.group_rows) if rows]
    results = map_in_threads(call, groups, source.concurrency or min(8, pa.cpu_count()))
    return dict(zip(groups, results, strict=True))


def check_rows(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"Found {found} rows where there were {expected} when the Dataset was made. The data "
            "must not change while it is in use: store it first, or make a new Dataset."
        )
