"""`node.transform`: binds a graph to one request, without a loader or a workflow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from merlin.loader.arrays import library_of
from merlin.loader.arrays.deferred import resolved
from merlin.loader.arrow.fields import innermost_type, with_times_of
from merlin.loader.columns import Batch, Column
from merlin.loader.columns.convert import describe_given
from merlin.loader.columns.flat import unflatten
from merlin.loader.columns.leaves import map_arrays, owned
from merlin.loader.dataset.to_column import empty_column
from merlin.loader.graph.binder import Applied, Binder, Bindings, bind
from merlin.loader.graph.builtin import is_builtin
from merlin.loader.graph.node import Apply, ColumnSelector, Node, all_nodes, as_selector
from merlin.loader.graph.operator import Operator, as_operator
from merlin.loader.graph.repeating import check_added, padded_bytes, padded_in, repeated
from merlin.loader.graph.server import Server, lack_of
from merlin.loader.graph.trial import Trial
from merlin.loader.program import Program, Step
from merlin.loader.program.fusion import fuse
from merlin.loader.request import Input, Request
from merlin.loader.request.forms import refuse_tracing
from merlin.loader.request.values import as_column
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.schema.schema import rider_names

_SERVERS: WeakKeyDictionary[Node, tuple[list[ColumnSchema], Server]] = WeakKeyDictionary()
"""The last binding of each graph of our own operators, which depends on the schema alone."""
_PROGRAMS: WeakKeyDictionary[Node, "_Known"] = WeakKeyDictionary()
"""Likewise, for requests that come without a schema."""


def transform(node: Node, request: Any, schema: Schema | None, training: bool | None) -> Batch:
    refuse_tracing()
    if schema is None:
        _refuse_tags(node)
        if training is not False:
            return _run_as_given(node, request)
        schema = Schema(map(ColumnSchema, unflatten(request)))
    server = _server_for(node, _completed(node, Schema(schema), request), request)
    return server.serve(request, None, "training" if training else "serving")


@dataclass
class _Limited(Bindings):
    """Binding may run the steps so far on the request, so it checks their padding as it goes."""

    rows: int = 0

    def operator_for(self, node: Apply, applied: Applied) -> Operator:
        sizes = {column.name: padded_bytes(column) for column in applied.selector.schema}
        check_added(sizes, self.rows, "Padding")
        return super().operator_for(node, applied)


@dataclass
class _Known:
    columns: list[ColumnSchema]
    program: Program

    @cached_property
    def fused(self) -> tuple[Step, ...]:
        """Even dropped results are computed, so that each call has the errors of the first."""
        program = self.program
        read = {value for step in program.steps for value in step.operands}
        ends = [*program.outputs.values(), *(program.makers.keys() - read)]
        return fuse(replace(program, outputs={str(at): one for at, one in enumerate(ends)})).steps


def _run_as_given(node: Node, request: Mapping[str, Any]) -> Batch:
    """The batch is its own trial, so each operator runs exactly once."""
    batch = Batch(request)
    batch = batch.with_columns({name: column.cpu() for name, column in batch.items()})

    def sample(names: list[str]) -> list[Batch]:
        return [batch.with_columns({name: batch[name] for name in names})]

    schema = Schema(_describe(name, column, request.get(name)) for name, column in batch.items())
    if (last := _PROGRAMS.get(node)) and last.columns == list(schema):
        program, steps, trial = last.program, last.fused, Trial(sample, last.program.inputs)
    else:
        binder = Binder(node, schema, sample, sample, _Limited(rows=batch.num_rows))
        outputs = binder.output(node)
        program = Program(binder.inputs, steps := tuple(binder.steps), outputs)
        trial = binder.trial  # It may have run some of them already.
        if all(map(is_builtin, _operators(node))):
            _PROGRAMS[node] = _Known(list(schema), program)
    check_added(padded_in(program.steps), batch.num_rows, "Padding")
    (evaluation,) = trial.run(steps, program.outputs.values())
    result = evaluation.batch(program.outputs)
    return result.with_columns(
        {name: map_arrays(owned(each), resolved) for name, each in result.items()}
    )


def _server_for(node: Node, schema: Schema, request: Any) -> Server:
    columns = list(schema)
    if (last := _SERVERS.get(node)) and last[0] == columns:
        return last[1]
    inputs = {each.name: Input.stated(each) for each in schema}
    known = Schema(each.column for each in inputs.values())
    are_ours = all(map(is_builtin, _operators(node)))
    # A user's operator may declare no schema, and is then tried on the request.
    given = Batch({}) if are_ours else _whole(request, inputs, rider_names(known))

    def samples(names: list[str]) -> list[Batch]:
        if are_ours:
            return [Batch.unchecked({name: empty_column(inputs[name].spec) for name in names}, 0)]
        if absent := [name for name in names if name not in given.by_name]:
            raise lack_of(absent, "request")
        return [given.with_columns({name: given[name] for name in names})]

    program, nodes = bind(node, known, samples, samples, _Limited(rows=given.num_rows))
    server = Server(program, list(nodes.values()), {name: inputs[name] for name in program.inputs})
    if are_ours:
        _SERVERS[node] = columns, server
    return server


def _whole(data: Any, inputs: Mapping[str, Input], riders: list[str]) -> Batch:
    """All that the request has, with nulls for the targets and weights that it lacks."""
    request = Request(data, inputs.values())
    columns, singles, rows = request.rows(inputs[name] for name in request.values)
    blanks = {name: as_column(inputs[name], pa.nulls(rows)) for name in riders}
    repeats = repeated({name: columns[name] for name in singles}, rows)
    return Batch.unchecked(blanks | columns | repeats, rows)


def _completed(node: Node, schema: Schema, request: Any) -> Schema:
    """The request describes what the schema leaves open, and other columns that the graph names."""
    entries = unflatten(request) if isinstance(request, Mapping) else {}
    others = [name for name in _names_in(node) if name not in schema]
    for name in [*(each.name for each in schema if each.dtype is None), *others]:
        if name in entries:
            found = _describe(name, Batch({name: entries[name]})[name], entries[name])
            stated = (schema.get(name) or found).with_shape(found.shape)
            schema[name] = stated.with_dtype(np.int64 if found.dtype is None else found.dtype)
        elif name in schema:
            schema[name] = schema[name].with_dtype(np.int64)
    return schema


def _names_in(root: Node) -> list[str]:
    selectors = [node for node in all_nodes(root) if isinstance(node, ColumnSelector)]
    selectors += [as_selector(each.dependencies or []) for each in _operators(root)]
    return [name for selector in selectors for name in selector.names]


def _operators(root: Node) -> list[Operator]:
    return [as_operator(node.operator) for node in all_nodes(root) if isinstance(node, Apply)]


def _describe(name: str, column: Column, given: Any) -> ColumnSchema:
    """A batch holds times as integers, so their unit and zone are found from what was `given`."""
    found = describe_given(name, column)
    if column.dtype.kind != "i" or isinstance(given, Column) or library_of(given):
        return found
    try:
        array = pa.array(given.ravel() if isinstance(given, np.ndarray) else given)
    except (pa.ArrowException, TypeError, OverflowError):
        return found
    return with_times_of(found, innermost_type(array.type))


def _refuse_tags(root: Node) -> None:
    """Without a schema no input has tags, so the selection would be silently empty."""
    for node in all_nodes(root):
        if isinstance(node, ColumnSelector) and node.tags:
            raise ValueError(f"Selecting {node.tags} needs transform(batch, loader.input_schema).")
