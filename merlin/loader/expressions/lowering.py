"""Checks the types of a row-wise term, and writes the steps that compute it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from merlin.loader.expressions import functions, lists
from merlin.loader.expressions.operands import Operand, Writer
from merlin.loader.expressions.terms import ARITHMETIC, COMPARISONS, Term
from merlin.loader.expressions.types import BOOL, Type
from merlin.loader.program import Emit, Value, logic
from merlin.loader.schema import ColumnSchema
from merlin.loader.schema.schema import UnknownColumnError

_BY_NAME: dict[str, Callable[..., Operand]] = {
    **dict.fromkeys(ARITHMETIC, functions.calculate),
    **dict.fromkeys(COMPARISONS, functions.compare),
    **dict.fromkeys(["&", "|"], functions.combine),
    **dict.fromkeys(["negate", "abs", "log1p", "exp", "sqrt", "floor"], functions.transform),
}
"""They are given the function's name first."""
_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "not": functions.negation,
    "is_null": functions.is_null,
    "is_nan": functions.is_nan,
    "is_in": functions.is_in,
    "fill_null": functions.fill_null,
    "clip": functions.clip,
    "cast": functions.cast,
    "list.len": lists.length,
    "list.sum": lists.total,
    "list.mean": lists.mean,
    "list.diff": lists.difference,
    "list.contains": lists.contains,
}
_LONGEST_TEXT = 200


class Lowering:
    """Writes terms over some `columns` to `emit`. What they have in common is computed once."""

    def __init__(
        self, emit: Emit, columns: Mapping[str, Value], types: Mapping[str, Type] | None = None
    ) -> None:
        self._emit, self._columns, self._types = emit, columns, types or {}
        self._done: dict[tuple[Term, Operand | None], Operand] = {}
        self._stored: dict[str, Operand] = {}

    def operand(self, term: Term, taken: Operand | None = None) -> Operand:
        if term.function == "lit":
            return Operand.written(term.value)
        is_shared = term.function == "col" or (term, None) in self._done  # No case guards it.
        key = term, None if is_shared else taken
        if (done := self._done.get(key)) is None:
            done = self._done[key] = self._lowered(term, Writer(self._emit, _brief(term), taken))
        return done

    def settled(self, x: Operand, schema: ColumnSchema, rows: Value | None) -> Value:
        """The column `schema`, with the values of `x`. A constant has one for each of `rows`."""
        write = Writer(self._emit, schema.name)
        if x.value is None:
            assert rows is not None
            like = Operand(BOOL, rows)
            like = lists.length(write, like) if rows.schema.is_list else like
            x = replace(x, value=write.value(x, like))
        reads = [write.value(each, x) for each in (x, x.items) if each is not None]
        blank = np.nan if x.type.dtype.kind == "f" and x.items is None else None
        return self._emit.step(logic.Settle(x.items is not None, blank=blank), reads, [schema])[0]

    def _lowered(self, term: Term, write: Writer) -> Operand:
        function, taken = term.function, write.taken
        if function == "col":
            return self._filled(term.value, write)
        if function == "when":
            return self._chosen(term, write)
        if function.startswith("list.") and taken is not None and len(taken.shape) > 1:
            write = replace(write, taken=None)  # A row's whole list counts for each of its items.
        operands: list[Operand] = []
        for each in term.operands:
            sees_nulls = function in ("is_null", "fill_null") and not operands
            is_stored = sees_nulls and each.function == "col"
            operands.append(
                self._read(each.value) if is_stored else self.operand(each, write.taken)
            )
        if function in _BY_NAME:
            return _BY_NAME[function](write, function, *operands)
        return _FUNCTIONS[function](write, *operands, *[term.value] * (term.value is not None))

    def _chosen(self, term: Term, write: Writer) -> Operand:
        (holds,) = functions.conditions(write, self.operand(term.operands[0], write.taken))
        fails = functions.negation(write, functions.fill_null(write, holds, Operand.written(False)))
        branches = []
        for branch, taken in zip(term.operands[1:], (holds, fails), strict=True):
            if write.taken is not None:
                taken = functions.combine(write, "&", write.taken, taken)
            branches.append(self.operand(branch, taken))
        return functions.choose(write, holds, *branches)

    def _read(self, name: str) -> Operand:
        if name not in self._columns:
            raise UnknownColumnError(name, self._columns)
        if name not in self._stored:
            column = (value := self._columns[name]).schema
            kind, facts = self._types.get(name) or Type.of_column(column), column.facts
            x = Operand(kind, value, lists=column if column.is_list else None)
            if column.is_list and facts.is_padded:
                is_nan = kind.kind == "f" and facts.fill is None and facts.padding == facts.padding
                flags = Writer(self._emit, name).step(logic.IsItem(is_nan), BOOL, x.shape, value)
                x = replace(x, items=Operand(BOOL, flags))
            self._stored[name] = x
        return self._stored[name]

    def _filled(self, name: str, write: Writer) -> Operand:
        """Where the user has chosen a value for a column's nulls, that is what they are."""
        x = self._read(name)
        fill = self._columns[name].schema.facts.fill
        if fill is None or x.items is not None or x.type.is_null:
            return x
        return replace(write, text=name)(logic.AsHeld(), x.type, x)


def _brief(term: Term) -> str:
    text = repr(term)
    return text if len(text) <= _LONGEST_TEXT else f"...{text[-_LONGEST_TEXT:]}"
