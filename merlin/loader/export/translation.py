"""A program on its way to tensors: its columns so far, their rows, and what makes a run fail."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, singledispatch

import numpy as np

from merlin.loader.export.array_api import abs
from merlin.loader.export.columns import Column, repeated
from merlin.loader.export.lookup import look_up
from merlin.loader.export.shaping import concat, integers, length, reduced, with_axes
from merlin.loader.export.side_by_side import SideBySide
from merlin.loader.export.tensor import INT64, Tensor, UnexportableError, where
from merlin.loader.kernels.lookup import UNKNOWN
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Instruction, Program, Step, Value
from merlin.loader.program.codes import Index


class Translation:
    """`most_hashed` is that of `look_up`."""

    def __init__(self, program: Program, most_hashed: int) -> None:
        self.program, self._most_hashed = program, most_hashed
        self.columns: dict[Value, Column] = {}
        self.row_counts: dict[str, Tensor] = {}  # By input.
        self.masks: list[Tensor] = []  # The inputs `name__valid` of columns of single values.
        self._faults: dict[tuple[str, bool], list[tuple[str, Tensor]]] = {}

    @cached_property
    def sources(self) -> frozenset[str]:
        return frozenset(self.row_counts)

    @cached_property
    def rows(self) -> Tensor:
        """Those of the answer."""
        return self._rows_of(self.sources)

    @cached_property
    def side_by_side(self) -> SideBySide:
        return SideBySide(self.rows)

    def maker(self, value: Value) -> Step | None:
        place = self.program.makers.get(value)
        return None if place is None else self.program.steps[place]

    def in_full(self, column: Column) -> Column:
        """With the rows of the answer."""
        return _with_rows(column, self.rows, self.sources)

    def together(self, columns: Sequence[Column]) -> list[Column]:
        """With one number of rows. Lists keep a single row while all the others have one too."""
        if len({each.sources for each in columns}) == 1:
            return list(columns)
        if all(not each.levels and each.values.ndim == 1 for each in columns):
            return list(map(self.in_full, columns))
        sources = frozenset[str]().union(*(each.sources for each in columns))
        rows = self._rows_of(sources)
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
        if self.masks:  # With any other number of rows, a wrong one cannot be broadcast.
            is_wrong = (self.rows == 1) & (length(concat(self.masks)) != len(self.masks))
            yield check(is_wrong, "An input name__valid must be as long as its column.")
        for (message, by_row), faults in self._faults.items():
            masks = [wrong for _, wrong in faults]
            groups = self.side_by_side.like(masks) if by_row else [[n] for n in range(len(masks))]
            for group in groups:
                names = " or ".join(dict.fromkeys(repr(faults[at][0]) for at in group))
                wrong = self.side_by_side.matrix([masks[at] for at in group])
                yield check(wrong, message.replace("{}", names, 1))

    def _rows_of(self, sources: frozenset[str]) -> Tensor:
        counts = concat([self.row_counts[name] for name in sorted(sources)])
        if len(sources) == 1:
            return counts
        # A single row goes with any number, even with none.
        rows = abs(reduced("Max", many := where(counts == 1, -1, counts), 0))
        message = "The columns of a request must have the same number of rows, or one."
        return after(rows, [check((many >= 0) & (many != rows), message)])


@singledispatch
def translate(
    instruction: Instruction, step: Step, graph: Translation, *columns: Column
) -> list[Column]:
    """What `instruction.evaluate` does, on tensors. Each kind of instruction registers its own."""
    raise UnexportableError(
        f"ONNX has no form for {type(instruction).__name__}. Do that step outside the workflow."
    )


def check(wrong: Tensor, message: str) -> Tensor:
    """An empty vector. If anything is `wrong`, the run fails in a node that is named `message`."""
    # ONNX has no assertion, but it is an error to give some values the shape of none.
    places = Tensor("NonZero", [with_axes(wrong, max(1, wrong.ndim))], INT64, (None, None))
    return Tensor("Reshape", [places, integers(0)], INT64, (0,), allowzero=1, name=message)


def after(x: Tensor, checks: Sequence[Tensor]) -> Tensor:
    """`x`, once `checks` have passed. A tool may remove a node on which nothing depends."""
    return Tensor("Expand", [x, concat(checks)], x.dtype, x.shape) if checks else x


def _with_rows(column: Column, rows: Tensor, sources: frozenset[str]) -> Column:
    return column if column.sources == sources else replace(repeated(column, rows), sources=sources)


def _in_lists_of(other: Column, column: Column, names: str) -> Column:
    message, levels = f"The lists in columns {names} differ in length.", other.levels
    pairs = zip(levels, column.levels, strict=False)
    checks = [check(ours != theirs, message) for ours, theirs in pairs if ours.key != theirs.key]
    if not checks:
        return column
    return column.moved(lambda each: after(each, checks), levels[: len(column.levels)])
