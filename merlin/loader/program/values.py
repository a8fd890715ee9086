"""A program, and the values, steps and instructions that it is made of."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

from merlin.loader.columns import Batch, Column
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.pad import Pad
from merlin.loader.schema import ColumnSchema, Schema


@dataclass(frozen=True, slots=True)
class Value:
    """A column that is assigned once. Under another name or other tags it is the same value."""

    schema: ColumnSchema = field(compare=False)
    per_batch: bool = field(default=False, compare=False)  # It has one row for a whole batch.
    key: object = field(default_factory=object, repr=False)

    @property
    def name(self) -> str:
        return self.schema.name

    @property
    def dtype(self) -> Any:
        """None in a request that has neither a schema nor anything valid in the column."""
        return self.schema.dtype

    def described_as(self, schema: ColumnSchema) -> "Value":
        return self if schema is self.schema else Value(schema, self.per_batch, self.key)


class Nulls(Enum):
    """What becomes of the nulls that an instruction reads."""

    KEPT = auto()
    CHOSEN = auto()  # They get a meaning, such as a code of their own.
    FILLED = auto()
    ADDED = auto()  # They are kept, and the results may have others.
    OWN = auto()  # It ends an expression, so only its result can tell which nulls are left.
    DRAWN = auto()  # Its new columns are training examples, drawn or copied from items.
    UNKNOWN = auto()  # A user's code decides.


@dataclass(frozen=True)
class Traits:
    """What must be known of an instruction before it is run."""

    rowwise: bool = True
    """Each row's result depends on that row alone, so several batches can be run as one."""
    defers: bool = False
    """It makes a column whose values exist only at the hand-over."""
    uses_device: bool = False
    """It makes a column on a device, wherever its operands are."""
    nulls: Nulls = Nulls.KEPT


class Instruction:
    """A computation, apart from the values that it is applied to. It is never stored."""

    @property
    def traits(self) -> Traits:
        return Traits()

    def evaluate(self, step: "Step", rows: Batch, *columns: Column) -> list[Column]:
        """A column for each of `step.makes`, from those of its operands, which must not change.

        `rows` has no columns, but their number, the generator and the extras.
        """
        raise NotImplementedError

    def window_pad(self, step: "Step") -> Pad | None:
        """How a window can do this step's work while it gathers the lists, if it can."""
        return None

    def kept_items(self, step: "Step", lengths: HostArray) -> HostArray:
        """How many items it keeps of lists that have these int64 lengths."""
        return lengths

    def without(self, step: "Step", lost: Set[Value], spared: Set[Value]) -> "Remains":
        """What is left of `step` if some operands are `lost`. Only training has the `spared`."""
        if lost.isdisjoint(step.reads):
            return Remains(step.without_optional(lost), {})
        return Remains(None, dict.fromkeys(step.makes, step.reads))


@dataclass(frozen=True, eq=False)
class Label:
    """The operator that some steps belong to, and the columns that were selected for it."""

    name: str
    columns: list[str]
    operator: object

    @property
    def note(self) -> str:
        return f"In operator {self.name}, on columns {self.columns}."

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(self.note)
            raise


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    instruction: Instruction
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]
    label: Label | None = None
    optional: tuple[Value, ...] = ()  # Its operands after `reads`, as far as they exist.
    after: tuple[Value, ...] = ()  # These are made first if they exist, but are no operands.
    constants: tuple[HostArray, ...] = ()  # The last operands of an elementwise instruction.

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.reads + self.optional

    @property
    def awaited(self) -> tuple[Value, ...]:
        return self.reads + self.optional + self.after

    def real_rows(self, rows: Batch) -> HostArray | None:
        """Which rows of its operands are data, if some are the filler of `pad_last`."""
        return None if self.reads[0].per_batch else rows.is_real

    def without_optional(self, lost: Set[Value]) -> Self:
        optional, after = (
            tuple(v for v in each if v not in lost) for each in (self.optional, self.after)
        )
        return replace(self, optional=optional, after=after)


class Remains(NamedTuple):
    step: Step | None
    lost: Mapping[Value, Sequence[Value]]  # What it no longer makes, and what each would need.


@dataclass(frozen=True, eq=False)
class Program:
    """Each step comes after those that make its operands. Columns have names only at the ends."""

    inputs: Mapping[str, Value]
    steps: tuple[Step, ...]
    outputs: Mapping[str, Value]
    extras: Mapping[str, Value] = field(default_factory=dict)
    """Each holds no column, but stands for the step that adds the extra of that name."""
    null_checks: tuple[Step, ...] = ()
    """They make nothing, and come last."""

    @classmethod
    def passing(cls, schema: Schema) -> Self:
        """The program that gives its inputs."""
        values = {column.name: Value(column) for column in schema}
        return cls(values, (), values)

    @cached_property
    def input_schema(self) -> Schema:
        return schema_of(self.inputs)

    @cached_property
    def output_schema(self) -> Schema:
        return schema_of(self.outputs)

    @cached_property
    def rowwise(self) -> bool:
        """Whether running several batches as one gives the same result."""
        return all(step.instruction.traits.rowwise for step in self.steps)

    @cached_property
    def defers(self) -> bool:
        """Whether a table that is being trained is read at the hand-over."""
        return any(step.instruction.traits.defers for step in self.steps)

    @cached_property
    def uses_device(self) -> bool:
        return any(step.instruction.traits.uses_device for step in self.steps)

    @cached_property
    def makers(self) -> dict[Value, int]:
        """The place of the step that makes each value."""
        return {value: place for place, step in enumerate(self.steps) for value in step.makes}


def schema_of(values: Mapping[str, Value]) -> Schema:
    schema = Schema()
    for name, value in values.items():
        schema[name] = value.schema
    return schema


def by_name(*values: Value) -> dict[str, Value]:
    return {value.name: value for value in values}
