"""A batch: named columns of one length."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from merlin.loader.arrays import Strings
from merlin.loader.columns.arrow import as_column
from merlin.loader.columns.column import Column
from merlin.loader.columns.flat import flatten, unflatten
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

    Arrays and lists are wrapped as columns, and `name__values` with `name__offsets` becomes one
    list column. `extras` are named results that are not columns; they reach the features as
    they are. `seed` seeds `rng` for a batch that does not come from a loader.
    """

    __slots__ = ("_columns", "_filler_rows", "_randomness", "extras", "num_rows")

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
        self.extras: dict[str, Any] = dict(extras or {})
        self._randomness: Randomness = Randomness(None if seed is None else (seed % 2**64,))
        self._filler_rows: int = 0  # How many of the last rows `pad_last` added.
        if isinstance(columns, Batch):
            self.extras, self._filler_rows = columns.extras | self.extras, columns._filler_rows
            if seed is None:
                self._randomness = columns._randomness

    @classmethod
    def _of(
        cls,
        columns: dict[str, Column],
        num_rows: int,
        randomness: Randomness | None = None,
        extras: dict[str, Any] | None = None,
    ) -> Self:
        batch = object.__new__(cls)
        batch._columns, batch.num_rows, batch._filler_rows = columns, num_rows, 0
        batch._randomness, batch.extras = randomness or Randomness(), extras or {}
        return batch

    def _with(self, columns: dict[str, Column]) -> Self:
        """Other columns for the same rows."""
        batch = self._of(columns, self.num_rows, self._randomness, dict(self.extras))
        batch._filler_rows = self._filler_rows
        return batch

    @property
    def rng(self) -> np.random.Generator:
        """In a loader, seeded by (seed, epoch, rank, step), so random operators resume exactly."""
        return self._randomness.generator

    def to_dict(self) -> dict[str, Any]:
        """The columns as plain arrays in the flat layout, followed by the extras."""
        flat = {}
        for name, column in self._columns.items():
            for key, array in flatten(name, column).items():
                flat[key] = array.objects if isinstance(array, Strings) else array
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
