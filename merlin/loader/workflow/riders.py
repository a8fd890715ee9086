"""Targets and weights that a data set has, and the one that a workflow was fitted on had not."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from merlin.loader.graph.builtin import BuiltinOperator
from merlin.loader.graph.call import is_opaque
from merlin.loader.graph.node import Apply, ColumnSelector, Node, all_nodes, as_selector, is_literal
from merlin.loader.program import Program, Value
from merlin.loader.program.passes import sources
from merlin.loader.schema import Schema, Tags
from merlin.loader.schema.schema import rider_names


def with_riders(graph: Node, program: Program, riders: Schema) -> Program:
    """They pass through any graph, unless it has taken them for features."""
    if not riders:
        return program
    outputs = Schema(program.output_schema)
    for column in riders:
        own = outputs.get(column.name) or column
        is_target = Tags.TARGET in column.tags
        outputs[own.name] = (
            own.with_tags(Tags.TARGET) if is_target else own.with_facts(is_weight=True)
        )
    read = [name for name in riders.column_names if name in program.input_schema]
    if read and not is_literal(graph):
        _check_apart(graph, program, read, rider_names(outputs))
    unread = Program.passing(riders.excluding_by_name(read)).inputs
    inputs = {**program.inputs, **unread}
    values = inputs | dict(program.outputs)
    described = {each.name: values[each.name].described_as(each) for each in outputs}
    return replace(program, inputs=inputs, outputs=described)


def _check_apart(graph: Node, program: Program, names: list[str], riders: list[str]) -> None:
    needs, named, untraced = sources(program), set(_named_in(graph)), set[Value]()
    for step in program.steps:  # Of a user's operator, nothing says which columns it reads.
        if is_opaque(step) or not untraced.isdisjoint(step.reads):
            untraced.update(step.makes)
    for output, value in program.outputs.items():
        for name in () if value in untraced else needs[value].intersection(names):
            if output not in riders or (value in program.makers and name not in named):
                raise ValueError(
                    f"Column {name!r} is a target or weight of this data set, but the workflow was "
                    f"fitted with it as a feature, and computes {output!r} from it. Fit the "
                    "workflow on a data set that has the same targets=."
                )


def _named_in(graph: Node) -> Iterator[str]:
    for node in all_nodes(graph):
        if isinstance(node, ColumnSelector):
            yield from node.names
        elif isinstance(node, Apply) and isinstance(node.operator, BuiltinOperator):
            arguments = node.operator.config()
            yield from as_selector(arguments.get("columns") or []).names
            yield from (
                key for one in arguments.values() if isinstance(one, Mapping) for key in one
            )
