"""A user's operator as a step: what it is given, and how its results are checked."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import Backend, backend_of, to_host
from merlin.loader.columns.convert import all_null, nulls_like
from merlin.loader.columns.leaves import all_offsets, fits, leaf, nest, owned, read_only
from merlin.loader.graph.builtin import BuiltinOperator, traits_of
from merlin.loader.graph.node import BoundSelector, as_selector
from merlin.loader.graph.operator import Operator, name_of
from merlin.loader.program import Emit, Instruction, Nulls, Step, Traits, Value
from merlin.loader.program.values import Remains, by_name
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import rider_names


@dataclass(frozen=True, eq=False)
class Call(Instruction):
    """It reads all that its `selector` describes, and any result may be made of any of that."""

    operator: Operator
    selector: BoundSelector

    @cached_property
    def traits(self) -> Traits:
        own = traits_of(self.operator)
        nulls = Nulls.KEPT if own.by_column else Nulls.UNKNOWN
        return Traits(False, own.defers, own.uses_device, nulls)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        given = {value.name: column for value, column in zip(step.operands, columns, strict=True)}
        return self.checked(step, given, self.results(rows, given))

    def results(self, rows: Batch, given: Mapping[str, Column]) -> dict[str, Column]:
        """Run the operator, so that it can harm neither other branches nor later batches."""
        views = {name: read_only(given[name]) for name in self._shown}
        passed = {id(view): given[name] for name, view in views.items()}
        backend = backend_of(*views.values())
        try:
            with backend.active():
                result = self.operator.transform(self.selector, rows.with_columns(views))
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("An operator cannot write into its input. Work on a copy.")
            raise
        output = self._as_batch(result, rows.num_rows)
        rows.extras.update(output.extras)
        # The operator may keep or reuse the arrays that it returns, but the caller owns a batch.
        return {
            name: passed[id(column)] if id(column) in passed else owned(_placed(column, backend))
            for name, column in output.by_name.items()
        }

    def checked(
        self, step: Step, given: Mapping[str, Column], results: Mapping[str, Column]
    ) -> list[Column]:
        """What `step` makes. A rider that is not among the `results` stays as it was."""
        expected = by_name(*step.makes)
        missing = expected.keys() - results.keys() - self.riders
        if missing or results.keys() - expected.keys() - given.keys():
            self._contradicts(f"columns {list(results)}", f"{list(expected)}")
        return [
            self._fitted(results[name], value.schema) if name in results else given[name]
            for name, value in expected.items()
        ]

    def without(self, step: Step, lost: Set[Value], spared: Set[Value]) -> Remains:
        """While it has anything to work on, it can do without targets and training examples."""
        gone, selector = by_name(*(v for v in step.operands if v in lost)), self.selector
        names = [name for name in selector.names if name not in gone]
        needed = [value for value in step.reads if not (names and value in spared)]
        targets = [value for value in gone.values() if Tags.TARGET in value.schema.tags]
        unmade = {}
        for value in step.makes:
            is_new_target = Tags.TARGET in value.schema.tags and value.name not in selector.schema
            if value.name in gone or (is_new_target and targets):
                unmade[value] = [gone.get(value.name) or targets[0]]
        if not lost.isdisjoint(needed):
            return Remains(None, dict.fromkeys(step.makes, needed) | unmade)
        chosen = {name: how for name, how in selector.chosen.items() if name not in gone}
        narrower = BoundSelector(names, selector.schema.excluding_by_name(gone), chosen)
        left = replace(
            step.without_optional(lost),
            instruction=Call(self.operator, narrower),
            reads=tuple(value for value in step.reads if value not in lost),
            makes=tuple(value for value in step.makes if value not in unmade),
        )
        return Remains(left, unmade)

    @cached_property
    def riders(self) -> set[str]:
        return set(rider_names(self.selector.schema))

    @cached_property
    def _shown(self) -> list[str]:
        """Not the weights that only ride along: code that joins all it is given would leak them."""
        asked = {*self.selector.chosen, *as_selector(self.operator.dependencies or []).names}
        return [
            each.name
            for each in self.selector.schema
            if not each.facts.is_weight or each.name in asked or Tags.TARGET in each.tags
        ]

    def _as_batch(self, result: Any, rows: int) -> Batch:
        name = name_of(self.operator)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{name} must return a Batch or a mapping from names to columns, "
                f"not {type(result).__name__}."
            )
        batch = result if isinstance(result, Batch) else Batch(result)
        if batch and batch.num_rows != rows:
            raise ValueError(
                f"{name} turned {rows} rows into {batch.num_rows}. Operators keep the number of "
                "rows; to drop rows, use Dataset(filters=...)."
            )
        return batch

    def _fitted(self, column: Column, schema: ColumnSchema) -> Column:
        """Python lists that hold nothing, or only None, have no type to contradict the schema's."""
        if schema.dtype is not None and column.dtype != schema.dtype:
            host = to_host(column)
            if all_null(values := leaf(host)):
                column = nest(nulls_like(values, schema.dtype), all_offsets(host))
        if not fits(column, schema):
            found = f"{schema.name!r} as {column.dtype} of shape {column.shape}"
            self._contradicts(found, f"{schema.dtype} of shape {schema.shape}")
        return column

    def _contradicts(self, found: str, expected: str) -> None:
        raise ValueError(
            f"{name_of(self.operator)} returned {found}, but its schema has {expected}. Return the "
            "same columns and types for every batch, and describe them in compute_output_schema()."
        )


def lower_call(
    call: Call, given: Mapping[str, Value], schema: Schema, emit: Emit, after: Iterable[Value] = ()
) -> dict[str, Value]:
    """What `BuiltinOperator.lower` does, for a user's operator whose results `schema` describes."""
    operator, selector = call.operator, call.selector
    if isinstance(operator, BuiltinOperator) and operator.traits.by_column:
        made = {name: given[name] for name in schema.column_names}
        for name in operator.changed(selector, given):
            one = BoundSelector([name], selector.schema.select_by_name(name))
            single = Call(operator.with_arguments(columns=name), one)
            (made[name],) = emit.step(single, [given[name]], [schema[name]])
        return made
    riders = {name: given[name] for name in call.riders.difference(selector.names)}
    reads = [value for name, value in given.items() if name not in riders]
    optional = [value for name, value in given.items() if name in riders]
    made = by_name(*emit.step(call, reads, schema, optional=optional, after=after))
    for name in [name for name in made if name in riders]:
        (made[name],) = emit.step(Latest(), [riders[name]], [schema[name]], optional=[made[name]])
    return made


def is_opaque(step: Step) -> bool:
    """Whether it calls a user's operator that may read any column, and add any extra."""
    return isinstance(step.instruction, Call) and not traits_of(step.instruction.operator).by_column


class Latest(Instruction):
    """A rider as a call has left it, or as it was before, if the call cannot be made."""

    traits = Traits(nulls=Nulls.UNKNOWN)

    def evaluate(self, step: Step, rows: Batch, *versions: Column) -> list[Column]:
        return [versions[-1]]


def _placed(column: Column, backend: Backend) -> Column:
    """A result stays on a device only if the operator's input was on one."""
    return column.cpu() if backend.on_host or backend_of(column).on_host else backend.adopt(column)
