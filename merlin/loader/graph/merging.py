"""Where branches meet at a `+`: which version of each column goes on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from merlin.loader.columns import Batch, Column
from merlin.loader.graph.node import Choice, selected_names
from merlin.loader.graph.view import Version, View
from merlin.loader.program import Emit, Instruction, Nulls, Step, Traits, Value
from merlin.loader.schema.schema import is_rider

_STRENGTH = {choice: place for place, choice in enumerate(get_args(Choice))}


def merged(views: Sequence[View], emit: Emit, is_literal: bool) -> View:
    """The columns of all `views`. Each has the most explicit of its choices.

    In a graph that `is_literal`, a branch may change a column of which another makes a target.
    """
    chosen: dict[str, Choice] = {}
    for name, choice in (entry for view in views for entry in view.chosen.items()):
        chosen[name] = min(choice, chosen.get(name, choice), key=_STRENGTH.__getitem__)
    selected = (name for view in views for name in selected_names(view.chosen, view.schema))
    renamed = frozenset(name for view in views for name in view.renamed) - set(selected)
    found: dict[str, list[Version]] = {}
    for name, version in (entry for view in views for entry in view.versions.items()):
        if name not in renamed:
            found.setdefault(name, []).append(version)
    for name in {name for view in views for name in view.riders} - renamed:
        found[name] = [view.versions[name] for view in _deciding_views(name, views)]
    versions = {
        name: _settled(list(dict.fromkeys(each)), emit, is_literal) for name, each in found.items()
    }
    whole = View({}, versions | _linked_histories(versions), renamed)
    return whole.only({name: how for name, how in chosen.items() if name in versions})


def _settled(versions: list[Version], emit: Emit, is_literal: bool) -> Version:
    """Only a rider may be changed in one branch alone. It is one if any branch has made it so."""
    if len(versions) == 1:
        return versions[0]
    common = set.intersection(*(set(each.history()) for each in versions))
    fork = max(common, key=lambda each: each.number, default=versions[0])
    best = max(versions, key=lambda each: _change(fork, each))
    schema = best.value.schema
    for version in (*versions, best):  # It has the tags that any branch gave it.
        if added := version.value.schema.tags - fork.value.schema.tags:
            schema = schema.with_tags(added)
    values = list(dict.fromkeys(version.value for version in (best, *versions)))
    may_change = is_rider(schema) if is_literal else _changed_as_rider(fork, versions)
    before = [fork.value] if common and may_change else []
    if len(values := [value for value in values if value not in before] or values) > 1:
        made = Value(schema, best.value.per_batch)
        merge = Step(Merge(bool(before)), (*values, *before), (made,))
        emit.steps.append(merge)
        values = [made]
    return Version(values[0].described_as(schema), best.origin, tuple(versions))


def _changed_as_rider(fork: Version, versions: list[Version]) -> bool:
    """What a branch has changed as a feature was not meant to be the label."""
    changed = [each for each in versions if each.origin != fork.origin]
    touched = [each for each in versions if each.value != fork.value]
    return all(is_rider(each.value.schema) for each in changed or touched)


def _change(fork: Version, version: Version) -> tuple[bool, bool, bool, int]:
    """The branch that has changed a column most describes it, or else the last."""
    old, new = fork.value.schema, version.value.schema
    has_new_values = version.origin != fork.origin
    has_new_type = (str(new.dtype), new.shape) != (str(old.dtype), old.shape)
    return has_new_values, has_new_type, new.properties != old.properties, version.number


@dataclass(frozen=True, eq=False)
class Merge(Instruction):
    """Only a batch shows whether a user's operator has passed a column through."""

    is_rider: bool  # Its last operand is then the column as it was before the branches parted.

    traits = Traits(nulls=Nulls.UNKNOWN)

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        name, versions = step.makes[0].name, {id(column): column for column in columns}
        if self.is_rider and len(versions) > 1:
            del versions[id(columns[-1])]
        if len(versions) == 1:
            return list(versions.values())
        if self.is_rider:
            raise ValueError(
                f"Two branches of the graph give different columns named {name!r}, a target or "
                "weight that goes along every branch. Change it in one only: if it is cut with "
                "a sequence's lists, select it beside them, and pad it there."
            )
        raise ValueError(
            f"Two branches of the graph give different columns named {name!r}. Rename one, or "
            f"drop one with node - [{name!r}]."
        )


def _linked_histories(versions: Mapping[str, Version]) -> dict[str, Version]:
    """Each history whose column another branch has renamed, with that column's new name."""
    histories = {name: each.value.schema.facts.history for name, each in versions.items()}
    lost = {n: one for n, one in histories.items() if one and one.column not in (None, *versions)}
    if not lost:
        return {}
    names = {old.value.name: name for name, each in versions.items() for old in each.history()}
    linked = {}
    for name, history in lost.items():
        if history.column in names:
            value, history = versions[name].value, replace(history, column=names[history.column])
            described = value.described_as(value.schema.with_facts(history=history))
            linked[name] = versions[name].then(described)
    return linked


def _deciding_views(target: str, views: Sequence[View]) -> Sequence[View]:
    """The branches that say what a target is, when each may have cut it along with its own lists.

    It stays in step with the lists beside it in the branch that names it, or else with those of
    whichever branch still has any.
    """
    views = [view for view in views if target in view.schema]
    cuts = [view.schema[target].facts.events for view in views]
    if not all(cuts) or len({view.versions[target] for view in views}) == 1:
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
