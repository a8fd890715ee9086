"""The columns of a node while a graph is bound, and the rules for those that ride along.

Targets and a sample's weight ride along through every node, whether or not it selects them. Only
their names, or `Tags.TARGET`, put them among the columns that an operator works on.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Self

from merlin.loader.graph.builtin import traits_of
from merlin.loader.graph.node import Apply, Choice, ColumnSelector, Node, all_nodes
from merlin.loader.program import Value
from merlin.loader.program.values import schema_of
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import rider_names, target_names

_EXPLICIT = "name", "made"


@dataclass(frozen=True, eq=False, slots=True)
class Version:
    """A column as some operator has left it. Where branches meet, they compare their versions."""

    value: Value
    origin: Value  # What it may still be, if only users' operators have had it since.
    earlier: tuple["Version", ...] = ()
    number: int = field(default_factory=count().__next__)  # Later ones have larger numbers.

    def then(self, value: Value, may_be_same: bool = False) -> "Version":
        if value is self.value:
            return self
        return Version(value, self.origin if may_be_same or value == self.value else value, (self,))

    def history(self) -> Iterator["Version"]:
        """Itself, and all that it comes from."""
        waiting, seen = [self], {self}
        while waiting:
            yield (version := waiting.pop())
            waiting += (earlier := [each for each in version.earlier if each not in seen])
            seen.update(earlier)


@dataclass(frozen=True)
class View:
    """The columns that a node has `chosen`, and the riders."""

    chosen: Mapping[str, Choice]
    versions: Mapping[str, Version]
    renamed: frozenset[str] = frozenset()  # The former names of riders.

    @classmethod
    def of(cls, inputs: Mapping[str, Value]) -> Self:
        return cls({}, {name: Version(value, value) for name, value in inputs.items()})

    @cached_property
    def columns(self) -> dict[str, Value]:
        return {name: version.value for name, version in self.versions.items()}

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.columns)

    @cached_property
    def riders(self) -> list[str]:
        return rider_names(self.schema)

    @property
    def per_batch(self) -> set[str]:
        return {name for name, value in self.columns.items() if value.per_batch}

    def only(self, chosen: Mapping[str, Choice]) -> Self:
        versions = {name: self.versions[name] for name in (*chosen, *self.riders)}
        return type(self)(chosen, versions, self.renamed)

    def beside(self, other: "View", names: Set[str]) -> Self:
        """With the columns `names` of `other` too."""
        chosen = {name: how for name, how in other.chosen.items() if name in names}
        versions = {name: other.versions[name] for name in chosen}
        return type(self)({**self.chosen, **chosen}, {**self.versions, **versions}, self.renamed)

    def with_riders(self, schema: Schema, is_complete: bool) -> Schema:
        """An operator's `schema`, with the riders, unless it has renamed one.

        One that `is_complete` lists even the riders that were not selected.
        """
        has_new_rider = any(name not in self.riders for name in rider_names(schema))
        schema = Schema(schema)
        for name in self.riders:
            before = self.schema[name]
            if name not in schema:
                if not has_new_rider or not (is_complete or self.chosen.get(name) in _EXPLICIT):
                    schema[name] = before
            elif Tags.TARGET in before.tags:
                schema[name] = schema[name].with_tags(Tags.TARGET)
            else:
                schema[name] = schema[name].with_facts(is_weight=True)
        return schema

    def after(
        self, stated: Schema, schema: Schema, made: Mapping[str, Value], is_call: bool
    ) -> Self:
        """What an operator makes of this view. `schema` is what it `stated`, `with_riders`."""
        by_value = {version.value: version for version in self.versions.values()}
        versions = {}
        for column in schema:
            name, own = column.name, self.versions.get(column.name)
            value = (made.get(name) or self.columns[name]).described_as(column)
            earlier = own if own and own.value == value else by_value.get(value, own)
            versions[name] = earlier.then(value, is_call) if earlier else Version(value, value)
        renamed = self.renamed.union(name for name in self.riders if name not in schema)
        return type(self)(self._choices_after(stated), versions, renamed)

    def _choices_after(self, schema: Schema) -> dict[str, Choice]:
        known = dict(self.chosen)
        for old, new in zip(self.schema, schema, strict=False):
            if old.name not in schema and new.name not in self.schema and _is_alike(old, new):
                known[new.name] = known.get(old.name, "made")  # It has only been renamed.
        names = [name for name in schema.column_names if name in known or name not in self.riders]
        if set(names) - set(self.riders) <= (tagged := set(target_names(schema))):
            # Whoever makes targets of all that they selected means to go on with those.
            known |= dict.fromkeys(tagged.intersection(self.chosen) - set(self.riders), "name")
        return {name: known.get(name, "made") for name in names}


def label_sources(graph: Node, schema: Schema) -> dict[int, set[str]]:
    """For each selector, by its `id`, the inputs that other branches make targets of."""
    nodes, hidden = all_nodes(graph), dict[int, set[str]]()
    for node in nodes:
        if not isinstance(node, Apply) or not (tagged := traits_of(node.operator).makes_targets):
            continue
        own = [each for each in all_nodes(node) if isinstance(each, ColumnSelector)]
        names = {name for each in own if "*" not in each.names for name in each.resolve(schema)}
        if tagged.names and all(name in schema for name in tagged.names):
            names = set(tagged.names)
        for other in nodes:
            if isinstance(other, ColumnSelector) and not any(other is each for each in own):
                hidden.setdefault(id(other), set()).update(names)
    return hidden


def _is_alike(one: ColumnSchema, other: ColumnSchema) -> bool:
    return (one.tags, str(one.dtype), one.shape) == (other.tags, str(other.dtype), other.shape)
