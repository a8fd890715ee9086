"""The graph as users write it: `["a", "b"] >> Op() >> Op()`, `left + right`, `node - ["a"]`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import Names, each_name
from merlin.loader.schema.tags import TagsLike, each_tag


class Node:
    """A set of columns and how to compute them. Nodes are immutable and can be shared."""

    def __rshift__(self, operator: Any) -> "Node":
        return Apply.of(self, operator)

    def __add__(self, other: Any) -> "Node":
        return Union((*_branches(self), *_branches(as_node(other))))

    def __radd__(self, other: Any) -> "Node":
        return self if other == 0 else as_node(other) + self  # 0 is where sum() starts.

    def __sub__(self, other: Any) -> "Node":
        return Drop(self, as_node(other))

    def __getitem__(self, columns: Any) -> "Node":
        return Select(self, as_selector(columns))

    def transform(self, batch: Mapping[str, Any], schema: Schema | None = None) -> Batch:
        """Run the graph on one batch without a loader.

        With the loader's `input_schema`, the batch first gets the types, shapes and tags that
        the loader's columns have. Selecting by tag needs it.
        """
        from merlin.loader.graph.serving import transform  # It is built on this module.

        return transform(self, Batch(batch), schema)

    def __repr__(self) -> str:
        return "\n".join(_tree(self))

    def _parents(self) -> tuple["Node", ...]:
        return ()

    def _label(self) -> str:
        raise NotImplementedError


class ColumnSelector(Node):
    """The input columns with these names (`"*"` for all), and those with any of these tags."""

    _schema: Schema | None = None
    """In the selector that an operator is given: the schema of its batch."""

    def __init__(self, names: Names | None = None, tags: TagsLike | None = None) -> None:
        listed: Any = [names] if isinstance(names, Enum) else names
        self.names = each_name(() if listed is None else listed)
        self.tags = each_tag(tags)
        if not all(isinstance(name, str) for name in self.names):
            raise TypeError(f"Column names are strings, got {self.names}. Tags go in tags=.")

    def _resolve(self, schema: Schema) -> list[str]:
        if "*" in self.names and "*" not in schema:
            return schema.column_names
        named = schema.select_by_name(self.names)
        return (named + schema.select_by_tag(self.tags) if self.tags else named).column_names

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ColumnSelector):
            return NotImplemented
        return self.names == other.names and self.tags == other.tags

    def __hash__(self) -> int:
        return hash((*self.names, *self.tags))

    def _label(self) -> str:
        return str([*self.names, *self.tags])


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    parent: Node
    operator: Any

    @classmethod
    def of(cls, parent: Node, operator: Any) -> "Apply":
        """A class stands for its instance with default arguments."""
        return cls(parent, operator() if isinstance(operator, type) else operator)

    def __post_init__(self) -> None:
        usable = callable(self.operator) or hasattr(self.operator, "transform")
        if not usable or isinstance(self.operator, Node):
            raise TypeError(
                f"Expected an operator or a function from batch to batch, got {self.operator!r}. "
                "Graphs are joined with +, and passed as transforms= without a list."
            )

    def _parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        return str(getattr(self.operator, "__name__", None) or repr(self.operator))


@dataclass(frozen=True, eq=False, repr=False)
class Union(Node):
    branches: tuple[Node, ...]

    def _parents(self) -> tuple[Node, ...]:
        return self.branches

    def _label(self) -> str:
        return "+"


@dataclass(frozen=True, eq=False, repr=False)
class Select(Node):
    parent: Node
    selector: ColumnSelector

    def _parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        return f"only {self.selector._label()}"


@dataclass(frozen=True, eq=False, repr=False)
class Drop(Node):
    parent: Node
    dropped: Node

    def _parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        whose = "the columns of " if self.dropped._parents() else ""
        return f"without {whose}{self.dropped._label()}"


def as_selector(columns: Any) -> ColumnSelector:
    """A selector from a name, a tag, or a list of them."""
    if isinstance(columns, ColumnSelector):
        return columns
    if isinstance(columns, Union):
        parts = [as_selector(branch) for branch in columns.branches]
        columns = [entry for part in parts for entry in part.names]
        return ColumnSelector(columns, [tag for part in parts for tag in part.tags])
    listed = [columns] if isinstance(columns, str | Enum) else columns
    if not isinstance(listed, list | tuple):
        raise TypeError(f"Expected a column name, a tag or a list of them, got {columns!r}.")
    names = [entry for entry in listed if not isinstance(entry, Enum)]
    tags: list[Any] = [entry for entry in listed if isinstance(entry, Enum)]
    return ColumnSelector(names, tags)


def as_node(value: Any) -> Node:
    return value if isinstance(value, Node) else as_selector(value)


def _branches(node: Node) -> tuple[Node, ...]:
    """Keeps a long sum flat, so that its depth does not grow with the number of features."""
    return node.branches if isinstance(node, Union) else (node,)


def _tree(root: Node) -> Iterator[str]:
    """A loop, since a chain may be longer than Python lets calls nest."""
    waiting, shown = [(root, "", "")], set()
    while waiting:
        node, branch, indent = waiting.pop()
        parents = node._parents()
        if parents and id(node) in shown:
            yield f"{branch}{node._label()} (as above)"
            continue
        shown.add(id(node))
        yield branch + node._label()
        for index, parent in enumerate(reversed(parents)):
            first, rest = ("├─ ", "│  ") if index else ("└─ ", "   ")
            waiting.append((parent, indent + first, indent + rest))
