"""A fitted workflow as a loader's `transforms`, with any operators that follow it."""

from dataclasses import dataclass
from typing import Any

from merlin.loader.columns import Batch
from merlin.loader.dataset.dataset import Dataset
from merlin.loader.graph.binder import bind
from merlin.loader.graph.purposes import Purpose
from merlin.loader.graph.samples import samplers
from merlin.loader.graph.server import loader_program
from merlin.loader.graph.trial import Sampler
from merlin.loader.program import Program
from merlin.loader.program.passes import then
from merlin.loader.program.runner import Runner
from merlin.loader.schema import Schema
from merlin.loader.workflow.fit import Fit


@dataclass(frozen=True)
class FittedTransforms:
    fit: Fit
    after: list[Any]

    def bind(self, dataset: Dataset, schema: Schema, purpose: Purpose) -> tuple[Program, Dataset]:
        """The program for `schema`'s columns of `dataset`, and the data set to read them from."""
        program, dataset = self.fit.program_for(dataset, schema, purpose=purpose)
        if not self.after:
            return program, dataset

        def through_program(sampler: Sampler) -> Sampler:
            batches: list[Batch] = []

            def sample(names: list[str]) -> list[Batch]:
                if not batches:
                    batches.extend(map(Runner(program).run, sampler(list(program.inputs))))
                return [each.with_columns({name: each[name] for name in names}) for each in batches]

            return sample

        samples, blanks = map(through_program, samplers(dataset, program.input_schema))
        after = bind(self.after, program.output_schema, samples, blanks)
        return then(program, loader_program(after, purpose)), dataset
