"""The two kinds of column."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings, Values
from merlin.loader.arrays.deferred import Deferred
from merlin.loader.arrays.device import dtype_of, is_device_array
from merlin.loader.columns.checks import as_array, as_offsets, as_rows, as_valid
from merlin.loader.kernels.gather import expand_spans
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema.column_schema import Shape


class Column(ABC):
    """An immutable series of rows.

    Constructors check their arguments. Code that has just built the arrays itself uses `unchecked`,
    which does not, and reads `stored`.
    """

    __slots__ = ("_data", "_valid")
    _data: "Values | ListColumn"
    _valid: Array | None

    @property
    def values(self) -> Any:
        """The values of all rows. Strings become Python objects on first use."""
        if isinstance(self._data, Deferred):
            self._data.refuse()
        return self._data.objects if isinstance(self._data, Strings) else self._data

    @property
    def stored(self) -> "Values | ListColumn":
        """The values as they are held, where strings are still bytes and offsets."""
        return self._data

    @property
    def valid(self) -> Any:
        """Which values exist, over the leading axes of `values`. None means all."""
        return self._valid

    @property
    def dtype(self) -> Any:
        """The type of the innermost values: `object` for strings."""
        data = self._data
        return dtype_of(data) if is_device_array(data) else data.dtype

    @property
    @abstractmethod
    def offsets(self) -> Any:
        """Where each row's list starts, and where the last ends. None if rows are not lists."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The number of rows, then the size of each further axis: None for one that is ragged."""

    @abstractmethod
    def __len__(self) -> int: ...

    def with_values(self, values: Any) -> Self:
        """The same rows and validity around new values.

        Args:
            values: one for each of the present values. They may have another type or more axes.
        """
        column = copy.copy(self)
        nested = isinstance(self, ListColumn) and isinstance(values, ListColumn)
        column._data = data = values if nested else as_array(values)
        if data.shape[0] != self._data.shape[0]:
            raise ValueError(f"Expected {self._data.shape[0]} new values, got {data.shape[0]}.")
        column._valid = as_valid(self._valid, data)
        return column

    @abstractmethod
    def to_list(self) -> list[Any]:
        """The rows as Python lists and scalars, including the values that are not valid."""

    @abstractmethod
    def cpu(self) -> Self:
        """The same column on NumPy arrays."""

    @abstractmethod
    def _slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def _take(self, rows: HostArray) -> Self: ...

    def take(self, rows: Any) -> Self:
        """A copy of some of the rows.

        Args:
            rows: their positions, negative ones counting from the end, or a boolean mask.
        """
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


class ScalarColumn(Column):
    """A column with one value of a fixed shape in each row.

    Merlin's `LoaderBase` gives arrays, so this has their `ravel`, `flatten`, `reshape`, `astype`
    and `tolist`, and `==` with a number or a string. Those work on `values`, and ignore `valid`.

    Args:
        values: an array of shape `(rows, ...)` from NumPy, CuPy, PyTorch, TensorFlow or JAX, or
            a list. An array of numbers is kept, not copied.
        valid: booleans over the leading axes of `values`, false for nulls and padding. None
            means that every value exists.

    Examples:
        >>> from merlin.loader import ScalarColumn
        >>> price = ScalarColumn([2.5, 0.0, 4.0], valid=[True, False, True])
        >>> price[1:].to_list(), price[1:].valid.tolist()
        ([0.0, 4.0], [False, True])
    """

    __slots__ = ()
    _data: Values
    stored: Values

    def __init__(self, values: Any, valid: Any = None) -> None:
        self._data = as_array(values)
        self._valid = as_valid(valid, self._data)

    @classmethod
    def unchecked(cls, data: Values, valid: Array | None = None) -> Self:
        column = object.__new__(cls)
        column._data, column._valid = data, valid
        return column

    @property
    def numbers(self) -> Array:
        """`stored`, for code that has ruled out strings."""
        if isinstance(self._data, Deferred):
            self._data.refuse()
        assert not isinstance(self._data, Strings)
        return self._data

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

    def to_list(self) -> list[Any]:
        return cast(list[Any], arrays.to_numpy(self._data).tolist())

    tolist = to_list

    def ravel(self) -> Any:
        return np.asarray(self).ravel()

    def flatten(self) -> Any:
        return np.asarray(self).flatten()

    def reshape(self, *shape: Any) -> Any:
        return np.asarray(self).reshape(*shape)

    def astype(self, dtype: Any) -> Any:
        return np.asarray(self).astype(dtype)

    # By default these would compare identities, and quietly give one False or True.
    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other if np.isscalar(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other if np.isscalar(other) else NotImplemented

    __hash__ = Column.__hash__

    def cpu(self) -> Self:
        data = self._data if isinstance(self._data, Strings) else arrays.to_numpy(self._data)
        valid = None if self._valid is None else arrays.to_numpy(self._valid)
        return self.unchecked(as_array(data), valid)

    def _slice(self, start: int, stop: int) -> Self:
        valid = None if self._valid is None else arrays.rows(self._valid, start, stop)
        return self.unchecked(arrays.rows(self._data, start, stop), valid)

    def _take(self, rows: HostArray) -> Self:
        valid = None if self._valid is None else arrays.take(self._valid, rows)
        return self.unchecked(arrays.take(self._data, rows), valid)


class ListColumn(Column):
    """A column with a list in each row. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        values: all the lists end to end, as an array of shape `(n, ...)`. For lists of lists,
            another `ListColumn`.
        offsets: `rows + 1` integers that start at 0, never decrease and end at `len(values)`.
        valid: booleans over the leading axes of `values`, false for nulls. None means that
            every value exists. In lists of lists, only the innermost column has it.

    Examples:
        >>> from merlin.loader import ListColumn
        >>> history = ListColumn([5, 6, 7], offsets=[0, 2, 2, 3])
        >>> history.to_list()
        [[5, 6], [], [7]]
        >>> history.with_values(history.values * 10).take([2, 0]).to_list()
        [[70], [50, 60]]
    """

    __slots__ = ("_offsets",)

    def __init__(self, values: Any, offsets: Any, valid: Any = None) -> None:
        self._data = values if isinstance(values, ListColumn) else as_array(values)
        self._offsets = as_offsets(offsets, self._data.shape[0])
        self._valid = as_valid(valid, self._data)

    @classmethod
    def unchecked(cls, data: "Values | ListColumn", valid: Array | None, offsets: Array) -> Self:
        column = object.__new__(cls)
        column._data, column._valid, column._offsets = data, valid, offsets
        return column

    @property
    def offsets(self) -> Any:
        return self._offsets

    @property
    def lengths(self) -> Any:
        """The length of each row's list."""
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def shape(self) -> Shape:
        return (len(self), None, *self._data.shape[1:])

    def __len__(self) -> int:
        return int(self._offsets.shape[0]) - 1

    def to_list(self) -> list[Any]:
        items, bounds = self._items().to_list(), arrays.to_numpy(self._offsets).tolist()
        return [items[start:stop] for start, stop in pairwise(bounds)]

    def cpu(self) -> Self:
        items = self._items().cpu()
        return self._around(items, as_offsets(arrays.to_numpy(self._offsets), len(items)))

    def _slice(self, start: int, stop: int) -> Self:
        first, last = int(self._offsets[start]), int(self._offsets[stop])
        offsets = arrays.subtract(self._offsets[start : stop + 1], first)
        return self._around(self._items()._slice(first, last), offsets)

    def _take(self, rows: HostArray) -> Self:
        bounds = arrays.to_numpy(self._offsets).astype(np.int64, copy=False)
        offsets = np.concatenate([[0], np.cumsum(bounds[rows + 1] - bounds[rows])])
        items = self._items()._take(expand_spans(bounds[rows], offsets))
        return self._around(items, arrays.like(self._offsets, offsets))

    def _items(self) -> Column:
        """The lists' items, with a row for each."""
        data = self._data
        return data if isinstance(data, ListColumn) else ScalarColumn.unchecked(data, self._valid)

    @classmethod
    def _around(cls, items: Column, offsets: Array) -> Self:
        if isinstance(items, ListColumn):
            return cls.unchecked(items, None, offsets)
        return cls.unchecked(items._data, items._valid, offsets)
