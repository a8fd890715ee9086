"""Refuses a resume in which Hugging Face's `Trainer` and the loader disagree on the position.

`Trainer` divides its count of steps by an epoch's to find the epoch, and ends the run by that
count. After a resize it would repeat or skip rows, and nothing lets a loader correct it.
"""

import math

from merlin.loader.frameworks.call_stack import frames_in
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.runtime import LoaderRuntime


def check_resume(loader: LoaderBase, runtime: LoaderRuntime) -> None:
    """Raise if `Trainer` is the caller, and counts otherwise than the loader that was restored."""
    callers = (frame.f_locals for frame in frames_in("transformers.trainer"))
    variables = next((each for each in callers if each.get("train_dataloader") is loader), {})
    trainer, epoch = variables.get("self"), variables.get("epochs_trained")
    if trainer is None or epoch is None or variables.get("epoch", epoch) != epoch:
        return
    is_restored = runtime.shared.placements and runtime.cursor.placed
    if not (is_restored and variables.get("resume_from_checkpoint")):
        return
    together, taken = trainer.args.gradient_accumulation_steps, trainer.state.global_step
    per_epoch, left = math.ceil(len(loader) / together), math.ceil(runtime.steps_left / together)
    if (runtime.cursor.epoch, left) != (epoch, (epoch + 1) * per_epoch - taken):
        raise ValueError(
            f"Trainer takes its {taken} steps for steps of today's size, so it would repeat or "
            f"skip rows: the loader has {left} steps left in epoch {runtime.cursor.epoch}. Resume "
            "with the earlier ranks, batch_size and gradient_accumulation_steps, or begin a new "
            "run from the checkpoint's weights."
        )
