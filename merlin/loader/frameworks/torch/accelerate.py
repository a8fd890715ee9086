"""Refuses the ways in which a `DataLoader` that Accelerate has prepared would spoil an epoch.

Accelerate takes every tensor's first axis for rows, divides the rows among the ranks itself, and
repeats some to make the shares equal. It offers a data set no way to opt out. But it calls the
data set's `set_epoch` before each pass, on every rank, so the check is made there.
It also holds one batch back, so within a pass the position is not that of the training loop.
"""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from merlin.loader.arrays.device import is_instance
from merlin.loader.frameworks.call_stack import frames_in
from merlin.loader.loader_base import LoaderBase, has_one_size

_MODULE = "accelerate.data_loader"
_REMEDY = (
    "Use the loader as it is, with global_size='auto' and device=accelerator.device: no DataLoader "
    "and no prepare(). For transformers.Trainer, return it from get_train_dataloader() or "
    "get_eval_dataloader()."
)


def check_accelerate(loader: LoaderBase) -> None:
    """Raise if Accelerate is the caller, and would lose, repeat or cut rows."""
    if _MODULE in sys.modules and (harm := _harm(loader, _calling_wrapper())):
        raise ValueError(f"A DataLoader that Accelerate has prepared would {harm}. {_REMEDY}")


def is_accelerate_iterating() -> bool:
    """Whether the caller is a prepared `DataLoader` that is beginning a pass."""
    frames = frames_in(_MODULE) if _MODULE in sys.modules else ()
    return any(frame.f_code.co_name == "__iter__" for frame in frames)


def refuse_state() -> NoReturn:
    raise ValueError(
        "A DataLoader that Accelerate has prepared reads ahead, so a state within its pass would "
        f"skip rows. {_REMEDY}"
    )


def _calling_wrapper() -> Any:
    frame = next(frames_in(_MODULE), None)
    return frame and frame.f_locals.get("self")


def _harm(loader: LoaderBase, wrapper: Any) -> str | None:
    dispatches = is_instance(wrapper, _MODULE, "DataLoaderDispatcher")
    if not dispatches and not is_instance(wrapper, _MODULE, "IterableDatasetShard"):
        return None
    ranks = wrapper.state.num_processes if dispatches else wrapper.num_processes
    if ranks > 1 and loader.global_size > 1:
        return "divide this loader's share among the ranks again, and lose the other rows"
    if (wrapper.batch_size or 1) > 1:
        return f"take each of this loader's batches for one row, and join {wrapper.batch_size}"
    if dispatches and ranks > 1 and loader.max_tokens and not loader.pad_last:
        return "repeat rows, to cut the batches of max_tokens into equal parts"
    rows = len(loader) * loader.batch_size if has_one_size(loader) else loader.dataset.num_rows
    if (len(loader) if wrapper.batch_size or not dispatches else rows) % ranks:
        return f"repeat rows, to give {ranks} ranks equal shares"
    ragged = [column.name for column in loader.output_schema if column.is_ragged]
    if dispatches and ragged and len(loader) and not wrapper.batch_size:
        lengths = _first_axes(loader.peek())  # A map may have padded the lists, or dropped them.
        if None in lengths or len(lengths) > 1:
            return f"cut the lists of {ragged[0]!r} as if each value were a row"
    return None


def _first_axes(step: Any) -> set[int | None]:
    """The lengths of a step's tensors, and None for its ragged lists."""
    if isinstance(step, Mapping):
        # Flat values can happen to be as many as their offsets.
        step = [*step.values()] + [key for key in step if str(key).endswith("__offsets")]
    if isinstance(step, tuple | list):
        return set().union(*map(_first_axes, step))
    if isinstance(step, torch.Tensor) and step.ndim and not step.is_nested:
        return {len(step)}
    return set() if step is None else {None}
