"""What a graph computes, as steps that each assign their values once, and how that is run."""

from merlin.loader.program.emit import Emit
from merlin.loader.program.values import Instruction, Label, Nulls, Program, Step, Traits, Value

__all__ = ["Emit", "Instruction", "Label", "Nulls", "Program", "Step", "Traits", "Value"]
