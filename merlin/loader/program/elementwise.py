"""Instructions that map each value by itself, and the one runner of them all.

An instruction knows only arrays. The runner deals with lists, nulls, devices and errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from typing import Any, ClassVar

import numpy as np

from merlin.loader import arrays
from merlin.loader.arrays import Array, Strings
from merlin.loader.arrays.device import device_of, dtype_of
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.backends import HOST, Backend, backend_of
from merlin.loader.columns.convert import DType
from merlin.loader.columns.leaves import all_offsets, leaf, nest, spread, valid_values
from merlin.loader.columns.rows import nan_under_nulls, without_filler
from merlin.loader.kernels.opcodes import Operation
from merlin.loader.program.values import Instruction, Nulls, Step, Traits

_TRAITS = {nulls: Traits(nulls=nulls) for nulls in Nulls}


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Instruction):
    """A subclass gives `apply`, and whichever other methods it needs.

    The result is null where any operand is. There it holds `blank`, or else what the first operand
    holds, converted if it must be. One that `sees_nulls` decides that itself, in `validity`.
    """

    sees_nulls: ClassVar[bool] = False
    """After its operands, `apply` gets where each is valid, which may be a single True."""

    blank: Any = None
    remedy: str = ""
    """What the user can do about a fault, in the operator's words."""

    def result_type(self, dtype: DType) -> DType:
        """Raises if the operands cannot have this type."""
        return dtype

    def apply(self, xp: Any, x: Array, /, *others: Any) -> Array:
        """The result as a new array, by the array API. It must not branch on a value."""
        raise NotImplementedError

    def on_host(self, x: Any, /, *others: Any) -> Array:
        """`apply` for NumPy and strings, where a loop of our own is quicker or more exact."""
        return self.apply(np, x, *others)

    def faults(self, xp: Any, result: Array, x: Array, /, *others: Any) -> Array | None:
        """Where the operands are an error, if they are valid."""
        return None

    def problem(self, dtype: DType) -> str:
        """Completes "Column 'x' has the value 5, ...", for a result of this type."""
        raise NotImplementedError

    def missing(self, xp: Any, x: Array, /) -> Array | None:
        """Where the first operand counts as a null, though it is valid."""
        return None

    def validity(self, xp: Any, result: Array, /, *operands: Any) -> Array:
        """If it `sees_nulls`: where the result is valid, or one boolean for all. As `apply`."""
        raise NotImplementedError

    def operations(self, dtype: DType, /, *constants: Any) -> list[Operation] | None:
        """The same work for the fused kernel, with the same bits, if that can do it."""
        return None

    @cached_property
    def nulls(self) -> Nulls:
        return Nulls.KEPT if self.blank is None or _is_nan(self.blank) else Nulls.CHOSEN

    @property
    def traits(self) -> Traits:
        return _TRAITS[self.nulls]

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        backend, leaves, levels = aligned(step, columns)
        with backend.active() as xp:
            if self.sees_nulls:
                result, valid = self._computed_with_nulls(xp, backend, leaves)
                if not (levels or step.reads[0].per_batch):
                    valid = in_real_rows(rows, backend, valid, result.shape)
            else:
                result, valid = self._computed(step, xp, backend, leaves)
        if self.nulls is Nulls.FILLED:
            return [filled(step, rows, result, levels)]
        column = nest(ScalarColumn.unchecked(result, valid), levels)
        is_nan = valid is not None and self._gives_nan
        return [nan_under_nulls(column, step.real_rows(rows)) if is_nan else column]

    def _computed(
        self, step: Step, xp: Any, backend: Backend, leaves: Sequence[ScalarColumn]
    ) -> tuple[Array, Array | None]:
        operands = [*map(_array, leaves), *map(backend.device.put, step.constants)]
        with np.errstate(all="ignore"):
            result = self.on_host(*operands) if backend.on_host else self.apply(xp, *operands)
            wrong = self.faults(xp, result, *operands)
        valid = self._valid(xp, leaves)
        if wrong is not None and bool(xp.any(wrong)):
            errors = wrong if valid is None else wrong & spread(valid, wrong.shape)
            if bool(xp.any(errors)):
                raise self._error(step, operands, errors)
            result = xp.where(wrong, like(result, 0), result)
        if valid is not None and (held := self._held(result, operands[0])) is not None:
            result = xp.where(spread(valid, result.shape), result, held)
        return result, valid

    def _computed_with_nulls(
        self, xp: Any, backend: Backend, leaves: Sequence[ScalarColumn]
    ) -> tuple[Array, Array | None]:
        everywhere = backend.device.scalar(True, np.bool_)
        masks = [everywhere if each.valid is None else valid_values(each) for each in leaves]
        operands = [*map(_array, leaves), *masks]
        with np.errstate(all="ignore"):
            result = self.on_host(*operands) if backend.on_host else self.apply(xp, *operands)
        valid = self.validity(xp, result, *operands)
        if bool(xp.all(valid)):
            return result, None
        return result, cast(xp.broadcast_to(valid, result.shape), np.bool_)

    @property
    def _gives_nan(self) -> bool:
        return _is_nan(self.blank) and self.nulls is not Nulls.FILLED

    def _valid(self, xp: Any, leaves: Sequence[ScalarColumn]) -> Array | None:
        missing = self.missing(xp, leaves[0].stored)
        masks = [~missing] if missing is not None and bool(xp.any(missing)) else []
        if len(leaves) == 1 and not masks:
            return leaves[0].valid
        masks += [valid_values(each) for each in leaves if each.valid is not None]
        # Even one mask is combined with itself, so that it is no read-only view.
        return reduce(and_, masks, masks[0]) if masks else None

    def _held(self, result: Array, first: Array) -> Array | None:
        """What goes in the nulls, unless they are left as `apply` has made them."""
        if self.blank is not None:
            return None if self._gives_nan else like(result, self.blank)
        return first if first.dtype == result.dtype else None

    def _error(self, step: Step, operands: Sequence[Array], errors: Array) -> ValueError:
        found = f"Column {step.reads[0].name!r} has the value {example(operands[0], errors)}"
        return ValueError(f"{found}, {self.problem(step.makes[0].dtype)}. {self.remedy}".strip())


class InExpression(Elementwise):
    """What its nulls hold means nothing, since `Settle` comes last."""

    def _held(self, result: Array, first: Array) -> Array | None:
        return None


def aligned(
    step: Step, columns: Sequence[Column]
) -> tuple[Backend, list[ScalarColumn], list[Array]]:
    """The innermost values of columns that have the same lists, on one backend, and those lists."""
    first = leaf(columns[0])
    if len(columns) == 1 and arrays.on_host(first.stored):  # For one row, asking more would show.
        return HOST, [first], all_offsets(columns[0])
    has_text = any(value.dtype == object for value in (*step.reads, *step.makes))
    backend = HOST if has_text else backend_of(*columns)
    if backend.on_host:  # A lookup may have left a framework's tensor.
        columns = [one if arrays.on_host(leaf(one).stored) else one.cpu() for one in columns]
    elif len(columns) > 1:
        columns = [backend.move(column) for column in columns]
    for value, other in zip(step.reads[1:], columns[1:], strict=True):
        if not backend.same_lists(columns[0], other):
            raise ValueError(
                f"The lists in columns {step.reads[0].name!r} and {value.name!r} differ in length."
            )
    return backend, [leaf(column) for column in columns], all_offsets(columns[0])


def filled(step: Step, rows: Batch, data: Array | Strings, levels: list[Array]) -> Column:
    """The new `data`, valid everywhere but in the rows that `pad_last` has added."""
    if levels or step.reads[0].per_batch:  # Those rows' lists are empty.
        return nest(ScalarColumn.unchecked(data), levels)
    return without_filler(rows, data)


def in_real_rows(
    rows: Batch, backend: Backend, valid: Array | None, shape: tuple[int, ...]
) -> Array | None:
    """`valid`, less the rows that `pad_last` has added, in which nothing may be an error or NaN."""
    if rows.is_real is None:
        return valid
    real = spread(backend.device.put(rows.is_real), shape)
    return real & (real if valid is None else valid)


def example(operand: Array, errors: Array) -> Any:
    """What it holds at the first of the errors."""
    places = arrays.to_numpy(errors)
    return np.broadcast_to(arrays.to_numpy(operand), places.shape)[places][0]


def cast(array: Array, dtype: Any) -> Array:
    """Always a new array. NumPy 1 lacks the standard's function for this."""
    return device_of(array).cast(array, dtype)


def like(array: Array, number: object) -> Array:
    """`number` in the type of `array`, and on its device."""
    return device_of(array).scalar(number, dtype_of(array))


def _array(values: ScalarColumn) -> Array | Strings:
    return values.stored if isinstance(values.stored, Strings) else values.numbers


def _is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)
