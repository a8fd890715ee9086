"""The columns of a node while a graph is bound, and the rules for those that ride along.

Targets and a sample's weight ride along through every node, whether or not it selects them. Only
their names, or `Tags.TARGET`, put them among the columns that an operator works on.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Self, get_args

from merlin.loader.graph.builtin import BuiltinOperator, traits_of
from merlin.loader.graph.node import Apply, Choice, ColumnSelector, Node, all_nodes
from merlin.loader.graph.steps import MergeStep, Sources, Step
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.schema import rider_names, target_names

_STRENGTH = {choice: place for place, choice in enumerate(get_args(Choice))}


@dataclass(frozen=True)
class View:
    """The columns that a node has `chosen`, and the riders."""

    chosen: Mapping[str, Choice]
    schema: Schema
    sources: Sources
    renamed: frozenset[str] = frozenset()  # The former names of riders.
    riders: list[str] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "riders", rider_names(self.schema))

    def only(self, chosen: Mapping[str, Choice]) -> Self:
        schema = self.schema.select_by_name([*chosen, *self.riders])
        sources = {name: self.sources[name] for name in schema.column_names}
        return type(self)(chosen, schema, sources, self.renamed)

    def beside(self, other: "View", names: Set[str]) -> Self:
        """With the columns `names` of `other` too."""
        chosen = {name: how for name, how in other.chosen.items() if name in names}
        schema = self.schema + other.schema.select_by_name(list(chosen))
        sources = self.sources | {name: other.sources[name] for name in chosen}
        return type(self)({**self.chosen, **chosen}, schema, sources, self.renamed)

    def after(self, schema: Schema, step: int, is_complete: bool) -> Self:
        """What `step` makes of this view. It keeps the riders, unless it has renamed one.

        A `schema` that `is_complete` lists even the riders that were not selected.
        """
        chosen, renamed = self._choices_after(schema), set(self.renamed)
        has_new_rider = any(name not in self.riders for name in rider_names(schema))
        for name in self.riders:
            before = self.schema[name]
            if name not in schema:
                if has_new_rider and (is_complete or self.chosen.get(name) in ("name", "made")):
                    renamed.add(name)
                else:
                    schema[name] = before
            elif Tags.TARGET in before.tags:
                schema[name] = schema[name].with_tags(Tags.TARGET)
            else:
                schema[name] = schema[name].with_facts(is_weight=True)
        sources = dict.fromkeys(schema.column_names, step)
        return type(self)(chosen, schema, sources, frozenset(renamed))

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


def choices_of(views: Sequence[View]) -> dict[str, Choice]:
    """For a sum of nodes. Each column has the most explicit of its choices."""
    chosen: dict[str, Choice] = {}
    for name, choice in (entry for view in views for entry in view.chosen.items()):
        chosen[name] = min(choice, chosen.get(name, choice), key=_STRENGTH.__getitem__)
    return chosen


def deciding_views(target: str, views: Sequence[View]) -> Sequence[View]:
    """The branches that say what a target is, when each may have cut it along with its own lists.

    It stays in step with the lists beside it in the branch that names it, or else with those of
    whichever branch still has any.
    """
    views = [view for view in views if target in view.schema]
    cuts = [view.schema[target].facts.events for view in views]
    if not all(cuts) or len({view.sources[target] for view in views}) == 1:
        return views
    uncut = min(cuts, key=len)
    named = [view for view in views if view.chosen.get(target) == "name"]
    in_step = {
        cut: view
        for cut, view in zip(cuts, views, strict=True)
        if any(view.schema[name].facts.events == cut for name in view.chosen if name != target)
    }
    if any(
        view.schema[target].facts.events in in_step.keys() | {*cuts} - {uncut} for view in named
    ):
        return named
    if len(in_step) > 1:
        raise ValueError(
            f"The branches of the graph cut the lists that go with the target {target!r} at "
            "different places. Select the target too in the branch that it should follow."
        )
    return [*named, *in_step.values()] or views[:1]


def link_histories(schema: Schema, sources: Sources, steps: Sequence[Step]) -> None:
    """Where branches meet, tell each history of the name that another has given its column."""
    histories = {each.name: one for each in schema if (one := each.facts.history) and one.column}
    if not (lost := {name: one for name, one in histories.items() if one.column not in schema}):
        return
    names = {old: name for name, at in sources.items() for old in _former_names(name, at, steps)}
    for name, history in lost.items():
        if history.column in names:
            linked = replace(history, column=names[history.column])
            schema[name] = schema[name].with_facts(history=linked)


def _former_names(name: str, number: int, steps: Sequence[Step]) -> Iterator[str]:
    while number:
        if isinstance(step := steps[number - 1], MergeStep):
            number = step.candidates[name][0]
            continue
        if isinstance(step.operator, BuiltinOperator) and step.operator.traits.renames:
            (name,) = (step.operator.lineage(step.selector) or {}).get(name, [name])
            yield name
        number = step.inputs.get(name, 0)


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
