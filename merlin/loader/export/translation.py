"""A program on its way to tensors: its columns so far, their rows, and what makes a run fail."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import singledispatch

import numpy as np

from merlin.loader.export.checks import after, check
from merlin.loader.export.columns import Column, repeated
from merlin.loader.export.lookup import look_up
from merlin.loader.export.rows import Rows
from merlin.loader.export.side_by_side import SideBySide
from merlin.loader.export.tensor import INT64, Tensor, UnexportableError
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Instruction, Program, Step, Value
from merlin.loader.program.codes import Index


class Translation:
    """`most_hashed` is that of `look_up`, and `apart` that of `SideBySide`."""

    def __init__(self, program: Program, most_hashed: int, apart: Set[bytes]) -> None:
        self.program, self._most_hashed = program, most_hashed
        self.columns: dict[Value, Column] = {}
        self.rows = Rows()
        self.side_by_side = SideBySide(self.rows, apart)
        self._faults: dict[tuple[str, bool], list[tuple[str, Tensor]]] = {}

    def maker(self, value: Value) -> Step | None:
        place = self.program.makers.get(value)
        return None if place is None else self.program.steps[place]

    def in_full(self, column: Column) -> Column:
        """With the rows of the answer."""
        return _with_rows(column, self.rows.count, self.rows.sources)

    def together(self, columns: Sequence[Column]) -> list[Column]:
        """With one number of rows. Lists keep a single row while all the others have one too."""
        if len({each.sources for each in columns}) == 1:
            return list(columns)
        if all(not each.levels and each.values.ndim == 1 for each in columns):
            return list(map(self.in_full, columns))
        sources = frozenset[str]().union(*(each.sources for each in columns))
        rows = self.rows.of(sources)
        return [_with_rows(each, rows, sources) for each in columns]

    def aligned(self, values: Sequence[Value], columns: Sequence[Column]) -> list[Column]:
        """`together`, for columns that must have the same lists, as far as they have lists."""
        columns = self.together(columns)
        at = max(range(len(columns)), key=lambda at: len(columns[at].levels))
        return [
            _in_lists_of(columns[at], column, f"{values[at].name!r} and {value.name!r}")
            for value, column in zip(values, columns, strict=True)
        ]

    def find(
        self, index: Index, ids: Tensor, coded: Callable[[HostArray], HostArray] = np.asarray
    ) -> Tensor:
        """Each id's row in `index`, or `UNKNOWN`. The table may hold them `coded` instead."""
        default = int(coded(np.array([UNKNOWN])).astype(INT64)[0])
        known = index.ids
        return look_up(ids, known, coded(np.arange(len(known))), default, self._most_hashed)

    def refuse(self, wrong: Tensor, column: Column, name: str, message: str) -> None:
        """Make a run fail where `column` is valid and `wrong`. `message` has {} for its `name`."""
        if wrong.value is None or wrong.value.any():
            wrong = wrong if column.valid is None else wrong & column.valid
            by_row = not column.levels and wrong.ndim == 1
            self._faults.setdefault((message, by_row), []).append((name, wrong))

    def checks(self) -> Iterable[Tensor]:
        yield from self.rows.checks()
        for (message, by_row), faults in self._faults.items():
            alone = [((name,), wrong) for name, wrong in faults]
            for names, wrong in self._merged(faults) if by_row else alone:
                listed = " or ".join(map(repr, dict.fromkeys(names)))
                yield check(wrong, message.replace("{}", listed, 1))

    def _merged(self, faults: list[tuple[str, Tensor]]) -> Iterable[tuple[tuple[str, ...], Tensor]]:
        """Like faults as one matrix, and one matrix for all that are in the same columns."""
        merged: dict[tuple[str, ...], Tensor] = {}
        for group in self.side_by_side.like([wrong for _, wrong in faults]):
            names, masks = zip(*(faults[at] for at in group), strict=True)
            wrong = self.side_by_side.matrix(masks)
            merged[names] = merged.get(names, wrong) | wrong
        return merged.items()


@singledispatch
def translate(
    instruction: Instruction, step: Step, graph: Translation, *columns: Column
) -> list[Column]:
    """What `instruction.evaluate` does, on tensors. Each kind of instruction registers its own."""
    raise UnexportableError(
        f"ONNX has no form for {type(instruction).__name__}. Do that step outside the workflow."
    )


def _with_rows(column: Column, rows: Tensor, sources: frozenset[str]) -> Column:
    return column if column.sources == sources else replace(repeated(column, rows), sources=sources)


def _in_lists_of(other: Column, column: Column, names: str) -> Column:
    message, levels = f"The lists in columns {names} differ in length.", other.levels
    pairs = zip(levels, column.levels, strict=False)
    checks = [check(ours != theirs, message) for ours, theirs in pairs if ours.key != theirs.key]
    if not checks:
        return column
    return column.moved(lambda each: after(each, checks), levels[: len(column.levels)])
