"""A fitted workflow as a loader's `transforms`, with any operators that follow it."""

from dataclasses import dataclass, replace
from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.dataset.dataset import Dataset
from merlin.loader.graph.binder import Sampler
from merlin.loader.graph.program import Program
from merlin.loader.graph.samples import samplers
from merlin.loader.graph.steps import OperatorStep, Sources
from merlin.loader.schema import Schema
from merlin.loader.workflow.fit import Fit


@dataclass(frozen=True)
class FittedTransforms:
    fit: Fit
    after: list[Any]

    def bind(self, dataset: Dataset, schema: Schema) -> tuple[Program, Dataset]:
        """The program for `schema`'s columns of `dataset`, and the data set to read them from."""
        program, dataset = self.fit.program_for(dataset, schema)
        if not self.after:
            return program, dataset

        def through_program(sampler: Sampler) -> Sampler:
            batches: list[Batch] = []

            def sample(names: list[str]) -> list[Batch]:
                if not batches:
                    batches.extend(map(program.run, sampler(program.input_schema.column_names)))
                return [each.with_columns({name: each[name] for name in names}) for each in batches]

            return sample

        samples, blanks = map(through_program, samplers(dataset, program.input_schema))
        after = Program.bind(self.after, program.output_schema, samples, blanks)
        return _joined(program, after), dataset


def _joined(first: Program, second: Program) -> Program:
    """`second`, whose input is the output of `first`, with its steps numbered on from those."""

    def moved(sources: Sources) -> Sources:
        return {n: at + len(first.steps) if at else first.outputs[n] for n, at in sources.items()}

    steps = []
    for step in second.steps:
        assert isinstance(step, OperatorStep)  # A list is a chain, so it has no merges.
        steps.append(replace(step, inputs=moved(step.inputs)))
    return Program(
        first.input_schema, second.output_schema, (*first.steps, *steps), moved(second.outputs)
    )
