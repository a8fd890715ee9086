"""A batch: named columns of one length."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.column import Column
from merlin.loader.columns.flat import flatten, unflatten
from merlin.loader.columns.leaves import leaf
from merlin.loader.columns.marks import mark_memory, needs_mark
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema.schema import UnknownColumnError


class Randomness:
    """A generator that is made on first use, because seeding costs more than a small batch."""

    __slots__ = ("_generator", "_key")

    def __init__(self, key: tuple[int, ...] | None = None) -> None:
        self._key = key
        self._generator: np.random.Generator | None = None

    @property
    def generator(self) -> np.random.Generator:
        if self._generator is None:
            words = self._key and np.array(self._key, np.uint64).view(np.uint32)
            self._generator = np.random.Generator(np.random.PCG64(words))
        return self._generator


class Batch(Mapping[str, Column]):
    """An immutable mapping from names to columns that all have `num_rows` rows.

    Args:
        columns: a column, array, series or list for each name. In a list, None is a null, and
            nested lists are ragged. `name__values` with `name__offsets` becomes one list column.
        extras: named results that are not columns. They reach the features as they are.
        seed: seeds `rng`, for a batch that does not come from a loader.

    Examples:
        >>> from merlin.loader import Batch
        >>> batch = Batch({"user": [1, 2], "genres": [["drama"], ["noir", "war"]]})
        >>> batch.num_rows, batch["genres"].shape
        (2, (2, None))
        >>> list(batch.to_dict())
        ['user', 'genres__values', 'genres__offsets']
    """

    __slots__ = ("_columns", "_is_real", "_randomness", "extras", "num_rows")

    def __init__(
        self,
        columns: Mapping[str, Any],
        *,
        extras: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        if not hasattr(columns, "items") or not all(isinstance(name, str) for name in columns):
            raise TypeError(f"A batch maps names, which are strings, to columns; got {columns!r}.")
        self._columns = {name: _wrap(name, value) for name, value in unflatten(columns).items()}
        lengths = {len(column): name for name, column in self._columns.items()}
        if len(lengths) > 1:
            found = ", ".join(f"{name!r} has {rows}" for rows, name in lengths.items())
            raise ValueError(f"The columns of a batch must have the same number of rows: {found}.")
        self.num_rows = next(iter(lengths), 0)
        """The length of every column."""
        self.extras: dict[str, Any] = dict(extras or {})
        """Named results that are not columns."""
        self._randomness: Randomness = Randomness(None if seed is None else (seed % 2**64,))
        self._is_real: HostArray | None = None
        if isinstance(columns, Batch):
            self.extras, self._is_real = columns.extras | self.extras, columns._is_real
            if seed is None:
                self._randomness = columns._randomness

    @classmethod
    def unchecked(
        cls,
        columns: dict[str, Column],
        num_rows: int,
        randomness: Randomness | None = None,
        extras: dict[str, Any] | None = None,
        is_real: HostArray | None = None,
    ) -> Self:
        """A batch of columns that are known to have `num_rows` rows. It keeps both dicts."""
        batch = object.__new__(cls)
        batch._columns, batch.num_rows, batch._is_real = columns, num_rows, is_real
        batch._randomness, batch.extras = randomness or Randomness(), extras or {}
        return batch

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """A pickled operator can hold a batch of release 0.1, which counted its filler rows."""
        of_subclass, slots = state
        if (filler := slots.pop("_filler_rows", None)) is not None:
            rows = slots["num_rows"]
            slots["_is_real"] = np.arange(rows) < rows - filler if filler else None
        for name, value in (slots | (of_subclass or {})).items():
            setattr(self, name, value)

    def with_columns(self, columns: dict[str, Column]) -> Self:
        """Other columns for the same rows."""
        extras = dict(self.extras)
        return self.unchecked(columns, self.num_rows, self._randomness, extras, self._is_real)

    @property
    def filler_rows(self) -> int:
        """How many of the last rows `pad_last` added."""
        return 0 if self._is_real is None else self.num_rows - int(self._is_real.sum())

    @property
    def is_real(self) -> HostArray | None:
        """Whether each row is data, or None if `pad_last` has added none. Read only."""
        return self._is_real

    @property
    def randomness(self) -> Randomness:
        """What `rng` comes from, to pass on to `unchecked`."""
        return self._randomness

    @property
    def by_name(self) -> dict[str, Column]:
        """The columns themselves, which are faster to go through than the mapping. Read only."""
        return self._columns

    @property
    def rng(self) -> np.random.Generator:
        """Random numbers. A loader seeds them by seed, epoch, rank and step, so runs resume."""
        return self._randomness.generator

    def to_dict(self) -> dict[str, Any]:
        """Plain arrays, then the extras. A list column is `name__values` and `name__offsets`.

        Sharded tables still know which of the arrays' ids are padding or null.
        """
        flat: dict[str, Any] = {}
        for name, column in self._columns.items():
            (key, values), *offsets = flatten(name, column).items()
            values = values.objects if isinstance(values, Strings) else values
            if needs_mark(column) and isinstance(values, np.ndarray):
                values = values.copy()  # The caller's own array may be in use without this mark.
                mark_memory(values, leaf(column).valid)
            flat.update([(key, values), *offsets])
        return flat | self.extras

    def __getitem__(self, name: str) -> Any:
        """The column, or else the extra, of this name."""
        if name in self._columns:
            return self._columns[name]
        if name in self.extras:
            return self.extras[name]
        raise UnknownColumnError(name, self._columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        lines = [f"\n    {name!r}: {column!r}," for name, column in self._columns.items()]
        extras = f", extras={list(self.extras)}" if self.extras else ""
        return "Batch({" + "".join(lines) + "\n}" + extras + ")"


def _wrap(name: str, value: Any) -> Column:
    try:
        return as_column(value)
    except (TypeError, ValueError) as error:
        error.add_note(f"In column {name!r}.")
        raise
