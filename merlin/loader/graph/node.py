"""The graph as users write it: `["a", "b"] >> Op() >> Op()`, `left + right`, `node - ["a"]`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, Literal

from merlin.loader.columns import Batch
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import Names, each_name, rider_names
from merlin.loader.schema.tags import Tags, TagsLike, each_tag

Choice = Literal["name", "tag", "made", "all"]
"""How a column came to be selected, the most explicit first. "made" is by an earlier operator."""


class Node:
    """A set of columns and how to compute them. Nodes are immutable and can be shared.

    A graph is the node of its output. It starts from a `ColumnSelector`, or from column names
    followed by `>>` and an operator.

    Examples:
        >>> from merlin.loader import ops
        >>> graph = (["price"] >> ops.Clip(0, 10)) + ["item"]
        >>> print(graph)
        +
        ├─ Clip(min_value=0, max_value=10)
        │  └─ ['price']
        └─ ['item']
    """

    _run: ClassVar[Callable[["Node", Any, Schema | None, bool | None], Batch]]
    """Set in `__init__.py`: the code that runs a graph is built on this module."""

    def __rshift__(self, operator: Any) -> "Node":
        """`node >> operator`: what the operator makes of this node's columns.

        Args:
            operator: an operator, an operator's class, or a function from batch to batch.
        """
        return Apply.of(self, operator)

    def __add__(self, other: Any) -> "Node":
        """`node + other`: the columns of both.

        Args:
            other: a node, or the names or tags of input columns.
        """
        return Union((*_branches(self), *_branches(as_node(other))))

    def __radd__(self, other: Any) -> "Node":
        return self if other == 0 else as_node(other) + self  # 0 is where sum() starts.

    def __sub__(self, other: Any) -> "Node":
        """`node - other`: this node without some of its columns.

        Args:
            other: their names or tags, or a node whose columns have the same names.
        """
        return Drop(self, as_node(other))

    def __getitem__(self, columns: "Columns") -> "Node":
        """`node[columns]`: only some of this node's columns.

        Args:
            columns: their names or tags.
        """
        return Select(self, as_selector(columns))

    def transform(
        self, batch: Any, schema: Schema | None = None, *, training: bool | None = None
    ) -> Batch:
        """Run the graph on one batch without a loader.

        Args:
            batch: a `Batch`, or a mapping from names to arrays or lists. With a schema, any
                request that a workflow takes.
            schema: the loader's `input_schema`. The result is then what a workflow serves.
                Selecting by tag needs it.
            training: whether to run the operators that only make training examples. By default
                they run only if there is no schema.

        Examples:
            >>> from merlin.loader import ops
            >>> graph = ["price"] >> ops.Clip(0, 10)
            >>> graph.transform({"price": [3, 20]})["price"].to_list()
            [3, 10]
        """
        return Node._run(self, batch, schema, training)

    def __repr__(self) -> str:
        return "\n".join(_tree(self))

    def parents(self) -> tuple["Node", ...]:
        """The nodes whose columns this one is computed from."""
        return ()

    def _label(self) -> str:
        raise NotImplementedError


class ColumnSelector(Node):
    """The node that a graph starts from: some of the input columns.

    An operator is given one too, whose `names` are the columns to work on.

    Args:
        names: a column's name or a list of them. `"*"` is every column but the targets and a
            sample's weight.
        tags: a tag or a list of them. The columns that have any of them are selected too. Only
            `Tags.TARGET` selects targets.
        literal: whether `"*"` and tags select targets and weights like any other column. As an
            operator's `columns`, it also keeps a sequence's targets from being cut along with its
            lists; there, one without names or tags stands for the operator's default columns.

    Examples:
        >>> from merlin.loader import ColumnSelector
        >>> graph = ColumnSelector("seen") >> (lambda batch: {"count": batch["seen"].lengths})
        >>> graph.transform({"seen": [[4, 7], []]})["count"].to_list()
        [2, 0]
    """

    literal = True  # For version 1's pickles, which lack it.

    def __init__(
        self, names: Names | None = None, tags: TagsLike | None = None, *, literal: bool = False
    ) -> None:
        listed: Any = [names] if isinstance(names, Enum) else names
        self.names = each_name(() if listed is None else listed)
        self.tags, self.literal = each_tag(tags), literal
        if not all(isinstance(name, str) for name in self.names):
            raise TypeError(f"Column names are strings, got {self.names}. Tags go in tags=.")

    def resolve(self, schema: Schema) -> list[str]:
        """The names of the selected columns.

        Args:
            schema: the columns to select from.
        """
        if not self.tags and "*" not in self.names:
            return schema.select_by_name(self.names).column_names
        return selected_names(self.choices(schema), schema)

    def choices(self, schema: Schema) -> dict[str, Choice]:
        """Each column that it matches, and how. `selected_names` says which are selected."""
        chosen: dict[str, Choice] = {}
        names = self.names
        if "*" in names and "*" not in schema:
            chosen, names = (
                dict.fromkeys(schema.column_names, "all"),
                [n for n in names if n != "*"],
            )
        chosen |= dict.fromkeys(schema.select_by_name(names).column_names, "name")
        for name in schema.select_by_tag(self.tags).column_names if self.tags else ():
            is_asked_for = Tags.TARGET in self.tags and Tags.TARGET in schema[name].tags
            chosen[name] = "name" if is_asked_for or name in names else "tag"
        if self.literal:
            chosen |= {name: "name" for name in rider_names(schema) if name in chosen}
        return chosen

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ColumnSelector):
            return NotImplemented
        return (self.names, self.tags, self.literal) == (other.names, other.tags, other.literal)

    def __hash__(self) -> int:
        return hash((*self.names, *self.tags))

    def _label(self) -> str:
        listed = str([*self.names, *self.tags])
        return f"ColumnSelector({listed}, literal=True)" if self.literal else listed


Columns = str | Enum | Sequence[str | Enum] | Node
"""Names, tags, a selector, or a sum of selectors."""


class BoundSelector(ColumnSelector):
    """What an operator is given: the names to work on, and the schema of its batches.

    `chosen` says how each came to be selected, and also has the targets that were passed over.
    """

    def __init__(
        self, names: list[str], schema: Schema, chosen: Mapping[str, Choice] | None = None
    ) -> None:
        super().__init__(names)
        self.schema = schema
        self.chosen: Mapping[str, Choice] = chosen or dict.fromkeys(names, "name")

    @property
    def unnamed(self) -> set[str]:
        """The columns that it has by `"*"`, in a list, or from an earlier operator."""
        return {name for name, choice in self.chosen.items() if choice in ("all", "made")}


def selected_names(chosen: Mapping[str, Choice], schema: Schema) -> list[str]:
    """`chosen`, less the targets and weights that only `"*"` or a tag matched."""
    passed_over = {name for name in rider_names(schema) if chosen.get(name) in ("all", "tag")}
    return [name for name in chosen if name not in passed_over]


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

    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        return str(getattr(self.operator, "__name__", None) or repr(self.operator))


@dataclass(frozen=True, eq=False, repr=False)
class Union(Node):
    branches: tuple[Node, ...]

    def parents(self) -> tuple[Node, ...]:
        return self.branches

    def _label(self) -> str:
        return "+"


@dataclass(frozen=True, eq=False, repr=False)
class Select(Node):
    parent: Node
    selector: ColumnSelector

    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        return f"only {self.selector._label()}"


@dataclass(frozen=True, eq=False, repr=False)
class Drop(Node):
    parent: Node
    dropped: Node

    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def _label(self) -> str:
        whose = "the columns of " if self.dropped.parents() else ""
        return f"without {whose}{self.dropped._label()}"


def as_selector(columns: Any) -> ColumnSelector:
    """A selector from a name, a tag, or a list of them."""
    if isinstance(columns, ColumnSelector):
        return columns
    if isinstance(columns, Union):
        parts = [as_selector(branch) for branch in columns.branches]
        columns = [entry for part in parts for entry in part.names]
        all_tags = [tag for part in parts for tag in part.tags]
        return ColumnSelector(columns, all_tags, literal=all(part.literal for part in parts))
    listed = [columns] if isinstance(columns, str | Enum) else columns
    if not isinstance(listed, list | tuple):
        raise TypeError(f"Expected a column name, a tag or a list of them, got {columns!r}.")
    if any(isinstance(entry, list | tuple) for entry in listed):
        raise TypeError(
            f"Columns cannot be nested, as in {columns!r}. For one vocabulary over several "
            "columns, use Categorify(shared='name'); for their combination, use HashedCross."
        )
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
        parents = node.parents()
        if parents and id(node) in shown:
            yield f"{branch}{node._label()} (as above)"
            continue
        shown.add(id(node))
        yield branch + node._label()
        for index, parent in enumerate(reversed(parents)):
            first, rest = ("├─ ", "│  ") if index else ("└─ ", "   ")
            waiting.append((parent, indent + first, indent + rest))


def is_literal(graph: Node) -> bool:
    """Whether it has a `literal` selector, as every graph that version 1 stored has."""
    return any(isinstance(node, ColumnSelector) and node.literal for node in all_nodes(graph))


def all_nodes(root: Node) -> list[Node]:
    """Each node once, after those that it refers to. A loop, since a chain may be long."""
    done: dict[int, Node] = {}
    waiting = [(root, False)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            done.setdefault(id(node), node)
        elif id(node) not in done:
            earlier = (node.parent, node.dropped) if isinstance(node, Drop) else node.parents()
            waiting += [(node, True), *((each, False) for each in reversed(earlier))]
    return list(done.values())
