"""Keeps a loader's position and Lightning's count of epochs and steps in agreement.

Lightning passes on a state only within an epoch, and only to what `train_dataloader()` returned.
It ends an epoch by its own count of steps.
"""

from dataclasses import dataclass
from typing import Any

from merlin.loader.frameworks.call_stack import frames_in
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.runtime import LoaderRuntime

_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


@dataclass(frozen=True)
class EpochHint:
    """Stands for a sampler, which Lightning tells the number of each epoch."""

    loader: LoaderBase
    epochs_per_pass: int

    def set_epoch(self, epoch: int) -> None:
        """Only ever forwards, so that a new trainer does not undo a position that was restored."""
        if loop := _loop_training_on(self.loader):
            # `estimated_stepping_batches` sets the data up before the checkpoint is read, and
            # Lightning then never loads its states.
            loop._load_combined_loader_states()
        if (epoch := epoch * self.epochs_per_pass) > self.loader.epoch:
            self.loader.set_epoch(epoch)


def follow_trainer(loader: LoaderBase, epochs_per_pass: int) -> None:
    """Put a new loader in Lightning's epoch, if no state will do so, as inside a `DataLoader`."""
    is_setup = any(frame.f_code.co_name == "setup_data" for frame in frames_in(*_FIT_LOOPS))
    loop = is_setup and _loop_training_on(loader)
    if not loop or loop._combined_loader_states_to_load:
        return
    epochs, steps = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_open = epochs.started > epochs.processed
    if is_open and steps.current.ready and not steps.is_last_batch:
        raise ValueError(
            f"Lightning resumes within epoch {epochs.processed}, but its checkpoint lacks the "
            "loader's position, which a DataLoader hides. Resume from a checkpoint taken between "
            "epochs, and have train_dataloader() return the loader itself."
        )
    if epoch := epochs.processed + (is_open and steps.is_last_batch):
        loader.set_epoch(epoch * epochs_per_pass)


def recount_steps(loader: LoaderBase, runtime: LoaderRuntime, epochs_per_pass: int) -> None:
    """After a resize, count the epoch's earlier steps as steps of the new size."""
    loop = _loop_training_on(loader)
    if not loop or not runtime.cursor.earlier:
        return
    counted = loop.epoch_loop.batch_progress.current
    surplus = counted.processed + runtime.steps_left - len(loader) // epochs_per_pass
    if loop._combined_loader.limits == [len(loader)] and epochs_per_pass == 1:
        counted.increment_by(-surplus)
    elif surplus > 0 and len(loader) in loop._combined_loader.limits:
        raise ValueError(
            f"Lightning would end epoch {loader.epoch} before its last rows, because it counts the "
            "steps taken before the ranks or the batch size changed. Resume with the earlier "
            "ones, or grow the job from a checkpoint taken between epochs."
        )


def _loop_training_on(loader: LoaderBase) -> Any:
    """Lightning's loop, if that is the caller and has `loader` among its training data."""
    frame = next(frames_in(*_FIT_LOOPS), None)
    loop = frame and frame.f_locals.get("self")
    sources = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    is_ours = any(each is loader or getattr(each, "dataset", None) is loader for each in sources)
    return loop if is_ours else None
