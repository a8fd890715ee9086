"""Finds merlin-core's operators and graphs in a loader's `transforms`, and wraps them."""

from dataclasses import replace
from typing import Any

import merlin.dag
from merlin.loader.compat.operators import MerlinOperator, our_selector
from merlin.loader.graph.node import Apply, Drop, Node, Select, Union


def adopt_graph(transforms: Any) -> Any:
    if isinstance(transforms, merlin.dag.ColumnSelector):
        return our_selector(transforms)
    if isinstance(transforms, merlin.dag.Node | merlin.dag.Graph):
        graph = MerlinOperator(transforms, hide_targets=True)
        return graph.selection >> graph
    if isinstance(transforms, Node):
        return _rebuilt(transforms, {})
    if isinstance(transforms, list | tuple):
        listed = [_wrapped(entry, hide_targets=True) for entry in transforms]
        unchanged = all(new is old for new, old in zip(listed, transforms, strict=True))
        return transforms if unchanged else listed
    return _wrapped(transforms, hide_targets=True)


def _wrapped(value: Any, *, hide_targets: bool) -> Any:
    if isinstance(value, type) and issubclass(value, merlin.dag.BaseOperator):
        value = value()
    if isinstance(value, merlin.dag.BaseOperator | merlin.dag.Node | merlin.dag.Graph):
        return MerlinOperator(value, hide_targets=hide_targets)
    return value


def _rebuilt(node: Node, done: dict[int, Node]) -> Node:
    """One of our graphs with Merlin's operators wrapped. Shared nodes stay shared."""
    if id(node) in done:
        return done[id(node)]
    parents = tuple(_rebuilt(parent, done) for parent in node.parents())
    result = node
    match node:
        case Apply(parent, operator):
            wrapped = _wrapped(operator, hide_targets=False)
            if wrapped is not operator or parents[0] is not parent:
                result = Apply(parents[0], wrapped)
        case Union(branches) if parents != branches:
            result = Union(parents)
        case Select(parent) if parents[0] is not parent:
            result = replace(node, parent=parents[0])
        case Drop(parent, dropped):
            rebuilt = _rebuilt(dropped, done)
            if rebuilt is not dropped or parents[0] is not parent:
                result = Drop(parents[0], rebuilt)
    return done.setdefault(id(node), result)
