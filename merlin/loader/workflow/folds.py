"""Guards against the ways in which a row's own label could reach its target encoding."""

from collections.abc import Mapping

from merlin.loader.graph.narrowing import Lineage, dependencies_of
from merlin.loader.graph.node import Apply
from merlin.loader.graph.operator import name_of
from merlin.loader.graph.program import Program
from merlin.loader.graph.steps import OperatorStep
from merlin.loader.ops import Categorify, TargetEncoding
from merlin.loader.workflow.learn import Lesson


def check_folds(program: Program, lessons: Mapping[Apply, Lesson]) -> None:
    """A row that an update moves to another fold would be encoded with its own label."""
    moving = {
        id(lesson.operator): name_of(node.operator)
        for node, lesson in lessons.items()
        if node.operator.updates
        if not isinstance(node.operator, Categorify) or node.operator.admits_ids_later
    }
    lineage = Lineage(program)
    for step in _encodings(program):
        for name in dependencies_of(step):
            for each in lineage.narrowed({name: step.inputs[name]}, step.selector.schema).steps:
                if isinstance(each, OperatorStep) and id(each.operator) in moving:
                    raise ValueError(
                        f"TargetEncoding takes fold_by={name!r} from {moving[id(each.operator)]}, "
                        "so partial_fit would move earlier rows to other folds, where their own "
                        "labels reach them. Use fit, or put TargetEncoding in a branch that "
                        "leaves that column as the data set has it."
                    )


def require_folds(program: Program, what: str) -> None:
    """Using all folds is right for a request, but not for rows that may have been learned from."""
    for step in _encodings(program):
        if absent := [name for name in step.operator.dependencies if name not in step.inputs]:
            raise ValueError(
                f"The {what} lacks the fold_by columns {absent}, without which TargetEncoding "
                "would give a row that it was fitted on its own label. Add those columns. To "
                "serve new rows, pass transform a frame or a dict, without training=True."
            )


def _encodings(program: Program) -> list[OperatorStep]:
    steps = (step for step in program.steps if isinstance(step, OperatorStep))
    return [step for step in steps if isinstance(step.operator, TargetEncoding)]
