"""Operators, the graphs that users build from them, and how a graph runs."""

from merlin.loader.graph.node import ColumnSelector, Node
from merlin.loader.graph.operator import Operator

__all__ = ["ColumnSelector", "Node", "Operator"]
