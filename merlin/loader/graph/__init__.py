"""Operators, the graphs that users build from them, and how a graph runs."""

from merlin.loader.graph import transform
from merlin.loader.graph.builtin import BuiltinOperator, OperatorTraits
from merlin.loader.graph.learning import LearningOperator
from merlin.loader.graph.node import BoundSelector, Columns, ColumnSelector, Node
from merlin.loader.graph.operator import Operator

Node._run = transform.transform

__all__ = [
    "BoundSelector",
    "BuiltinOperator",
    "ColumnSelector",
    "Columns",
    "LearningOperator",
    "Node",
    "Operator",
    "OperatorTraits",
]
