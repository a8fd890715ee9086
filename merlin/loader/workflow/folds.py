"""Guards against the ways in which a row's own label could reach its target encoding."""

from collections.abc import Mapping

from merlin.loader.graph.binder import Bound
from merlin.loader.graph.node import Apply
from merlin.loader.graph.operator import name_of
from merlin.loader.ops import Categorify, TargetEncoding
from merlin.loader.program import Label, Program
from merlin.loader.program.passes import prune
from merlin.loader.workflow.learn import Lesson


def check_folds(bound: Bound, lessons: Mapping[Apply, Lesson]) -> None:
    """A row that an update moves to another fold would be encoded with its own label."""
    moving: dict[Label | None, str] = {
        bound.nodes[node].label: name_of(node.operator)
        for node in lessons
        if node in bound.nodes and node.operator.updates
        if not isinstance(node.operator, Categorify) or node.operator.admits_ids_later
    }
    encodings = (each for each in bound.nodes.values() if isinstance(each.operator, TargetEncoding))
    for name, value in ((n, e.given[n]) for e in encodings for n in e.operator.dependencies):
        for step in prune(bound.program, {name: value}).steps:
            if step.label in moving:
                raise ValueError(
                    f"TargetEncoding takes fold_by={name!r} from {moving[step.label]}, so "
                    "partial_fit would move earlier rows to other folds, where their own labels "
                    "reach them. Use fit, or put TargetEncoding in a branch that leaves that "
                    "column as the data set has it."
                )


def require_folds(program: Program, what: str) -> None:
    """Using all folds is right for a request, but not for rows that may have been learned from."""
    given: dict[Label, set[str]] = {}
    for step in program.steps:
        if step.label and isinstance(step.label.operator, TargetEncoding):
            given.setdefault(step.label, set()).update(value.name for value in step.operands)
    for label, names in given.items():
        assert isinstance(label.operator, TargetEncoding)
        if absent := [name for name in label.operator.dependencies if name not in names]:
            raise ValueError(
                f"The {what} lacks the fold_by columns {absent}, without which TargetEncoding "
                "would give a row that it was fitted on its own label. Add those columns. To "
                "serve new rows, pass transform a frame or a dict, without training=True."
            )
