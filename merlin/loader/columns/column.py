"""The two kinds of column."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings, standard
from merlin.loader.arrays.deferred import Deferred
from merlin.loader.columns.checks import as_array, as_offsets, as_rows, as_valid
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.schema.column_schema import Shape


class Column(ABC):
    """An immutable series of rows.

    Constructors check their arguments. Code that has just built the arrays itself uses `_of`,
    which does not, and reads `_data`, where strings are still bytes and offsets.
    """

    __slots__ = ("_data", "_valid")
    _data: Array
    _valid: Array | None

    @property
    def values(self) -> Any:
        """The values of all rows. Strings become Python objects on first use."""
        if isinstance(self._data, Deferred):
            self._data.refuse()
        return self._data.objects if isinstance(self._data, Strings) else self._data

    @property
    def valid(self) -> Any:
        """Which values exist, over the leading axes of `values`. None means all."""
        return self._valid

    @property
    def dtype(self) -> Any:
        data = self._data
        return standard.dtype_of(data) if standard.owns(data) else data.dtype

    @property
    @abstractmethod
    def offsets(self) -> Any: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def with_values(self, values: Any) -> Self:
        """The same rows and validity around new values."""

    @abstractmethod
    def to_list(self) -> list[Any]:
        """The rows as Python lists and scalars, including the values that are not valid."""

    @abstractmethod
    def cpu(self) -> Self:
        """The same column on NumPy arrays."""

    @abstractmethod
    def _slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def _take(self, rows: Array) -> Self: ...

    def take(self, rows: Any) -> Self:
        """A copy of the rows at these positions, or where this boolean mask is true."""
        return self._take(as_rows(rows, len(self)))

    def __getitem__(self, rows: Any) -> Any:
        """A slice or an array gives a column; an integer gives that row's value."""
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1:
                return self._slice(start, max(start, stop))
            return self._take(np.arange(start, stop, step))
        if isinstance(rows, tuple):
            raise IndexError("A column is indexed by row only; index its .values for other axes.")
        if np.ndim(rows):
            return self.take(rows)
        row = int(as_rows([operator.index(rows)], len(self))[0])
        one = self._slice(row, row + 1)
        return one.values[0] if one.offsets is None else one.values

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        head = f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}"
        try:
            rows = str(self[:5].to_list())[:-1]
        except (TypeError, NotImplementedError):  # Traced or deferred values cannot be shown.
            return head + ")"
        return f"{head}, {rows[:120]}{' ...' if len(self) > 5 or len(rows) > 120 else ''}])"

    def _with_data(self, values: Any) -> tuple[Array, Array | None]:
        data = values if isinstance(values, ListColumn) else as_array(values)
        if data.shape[0] != self._data.shape[0]:
            raise ValueError(f"Expected {self._data.shape[0]} new values, got {data.shape[0]}.")
        return data, as_valid(self._valid, data)

    def _host_data(self) -> tuple[Array, Array | None]:
        data = self._data
        if not isinstance(data, Strings):
            data = data.cpu() if isinstance(data, Column) else as_array(arrays.to_numpy(data))
        return data, None if self._valid is None else arrays.to_numpy(self._valid)

    def _sliced_data(self, start: int, stop: int) -> tuple[Array, Array | None]:
        valid = None if self._valid is None else arrays.rows(self._valid, start, stop)
        return arrays.rows(self._data, start, stop), valid

    def _taken_data(self, rows: Array) -> tuple[Array, Array | None]:
        valid = None if self._valid is None else arrays.take(self._valid, rows)
        return arrays.take(self._data, rows), valid


class ScalarColumn(Column):
    """One value of a fixed shape per row: `values` is `(rows, ...)`."""

    __slots__ = ()

    def __init__(self, values: Any, valid: Any = None) -> None:
        self._data = as_array(values)
        self._valid = as_valid(valid, self._data)

    @classmethod
    def _of(cls, data: Array, valid: Array | None = None) -> Self:
        column = object.__new__(cls)
        column._data, column._valid = data, valid
        return column

    @property
    def offsets(self) -> None:
        return None

    @property
    def shape(self) -> Shape:
        return tuple(self._data.shape)

    def __len__(self) -> int:
        return int(self._data.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        values = arrays.to_numpy(self._data)
        return values.astype(dtype or values.dtype, copy=bool(copy))

    def with_values(self, values: Any) -> Self:
        return self._of(*self._with_data(as_array(values)))

    def to_list(self) -> list[Any]:
        rows: list[Any] = arrays.to_numpy(self._data).tolist()
        return rows

    def cpu(self) -> Self:
        return self._of(*self._host_data())

    def _slice(self, start: int, stop: int) -> Self:
        return self._of(*self._sliced_data(start, stop))

    def _take(self, rows: Array) -> Self:
        return self._of(*self._taken_data(rows))


class ListColumn(Column):
    """A list per row: row `i` is `values[offsets[i]:offsets[i + 1]]`.

        [[5, 6], [], [7]]    values  5 6 7
                             offsets 0 2 2 3

    `offsets` is int64, has `rows + 1` entries, starts at 0, never decreases and ends at
    `len(values)`. `values` is `(n, ...)`, or another `ListColumn` for lists of lists, in which
    case only the innermost column has `valid`.
    """

    __slots__ = ("_offsets",)

    def __init__(self, values: Any, offsets: Any, valid: Any = None) -> None:
        self._data = values if isinstance(values, ListColumn) else as_array(values)
        self._offsets = as_offsets(offsets, self._data.shape[0])
        self._valid = as_valid(valid, self._data)

    @classmethod
    def _of(cls, data: Array, valid: Array | None, offsets: Array) -> Self:
        column = object.__new__(cls)
        column._data, column._valid, column._offsets = data, valid, offsets
        return column

    @property
    def offsets(self) -> Any:
        return self._offsets

    @property
    def lengths(self) -> Any:
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def shape(self) -> Shape:
        return (len(self), None, *self._data.shape[1:])

    def __len__(self) -> int:
        return int(self._offsets.shape[0]) - 1

    def with_values(self, values: Any) -> Self:
        return self._of(*self._with_data(values), self._offsets)

    def to_list(self) -> list[Any]:
        data = self._data
        items = data.to_list() if isinstance(data, Column) else arrays.to_numpy(data).tolist()
        bounds = arrays.to_numpy(self._offsets).tolist()
        return [items[start:stop] for start, stop in pairwise(bounds)]

    def cpu(self) -> Self:
        offsets = as_offsets(arrays.to_numpy(self._offsets), self._data.shape[0])
        return self._of(*self._host_data(), offsets)

    def _slice(self, start: int, stop: int) -> Self:
        first, last = int(self._offsets[start]), int(self._offsets[stop])
        offsets = arrays.subtract(self._offsets[start : stop + 1], first)
        return self._of(*self._sliced_data(first, last), offsets)

    def _take(self, rows: Array) -> Self:
        bounds = arrays.to_numpy(self._offsets).astype(np.int64, copy=False)
        offsets = np.concatenate([[0], np.cumsum(bounds[rows + 1] - bounds[rows])])
        taken = self._taken_data(expand_spans(bounds[rows], offsets))
        return self._of(*taken, arrays.like(self._offsets, offsets))
