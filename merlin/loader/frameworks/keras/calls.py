"""Finds out what Keras wants a loader's batches for.

Keras tells a data adapter nothing of the call, and drops `class_weight=` without a word. So we read
the call from the stack. A guess could shuffle predictions, so where that fails the loaders refuse.
"""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from merlin.loader.frameworks.call_stack import frames_in

_METHODS = ("fit", "evaluate", "predict")
_COUNTS = {"truepositives", "truenegatives", "falsepositives", "falsenegatives", "sum"}


@dataclass(frozen=True)
class KerasEpoch:
    """An epoch of `fit` that is beginning."""

    number: int
    steps: int | None  # With `steps_per_epoch`, the batches that it takes.
    steps_per_execution: int
    callbacks: list[Any]


@dataclass(frozen=True)
class KerasCall:
    training: bool
    predicting: bool
    probing: bool  # Taking a batch only to build the model.
    endless: bool  # Training with `steps_per_epoch`.
    class_weight: Any
    replicas: int
    has_metrics: bool
    has_unweighted_metrics: bool
    has_counts: bool  # Weighted metrics that add up, and are not divided by the weights.
    sums_loss: bool

    def check_class_weight(self, pad_last: bool) -> None:
        if self.class_weight and pad_last:
            raise ValueError(
                "Keras cannot combine class_weight with the weights that pad_last gives. Return "
                "the classes' weights from loader.map() as a third item."
            )


def current_call() -> KerasCall | None:
    """None outside `fit`, `evaluate` and `predict`, or if Keras is not laid out as we expect."""
    found = _find_call()
    return found and _describe(*found)


def call_on(thread: int) -> KerasCall | None:
    """What Keras is running on another thread, for which tf.data is fetching on this one."""
    for frame in frames_in("keras.", thread=thread):
        if (name := frame.f_code.co_name) in _METHODS and "self" in (variables := frame.f_locals):
            return _describe(name, variables, variables.get("epoch_iterator"), probing=False)
    return None


def current_epoch() -> KerasEpoch:
    """For a call that is training, and is not probing."""
    found = _find_call()
    assert found
    _, variables, iterator, _ = found
    together, steps = iterator.steps_per_execution, iterator.steps_per_epoch
    steps = steps and -(-steps // together) * together
    return KerasEpoch(variables["epoch"], steps, together, variables["callbacks"].callbacks)


def _find_call() -> tuple[str, Any, Any, bool] | None:
    probing, iterator = False, None
    for frame in frames_in("keras."):
        name = frame.f_code.co_name
        probing |= name.endswith("symbolic_build")
        if iterator is None and "EpochIterator." in frame.f_code.co_qualname:
            iterator = frame.f_locals.get("self")
        if name in _METHODS:
            known = _is_known(frame, iterator, probing)
            return (name, frame.f_locals, iterator, probing) if known else None
    return None


def _is_known(frame: FrameType, iterator: Any, probing: bool) -> bool:
    """Whether Keras still has the private names that we go by."""
    code = frame.f_code
    names = {*code.co_varnames, *code.co_cellvars}
    return (
        (probing or hasattr(iterator, "steps_per_epoch"))  # JAX probes without an iterator.
        and hasattr(frame.f_locals.get("self"), "_symbolic_build")
        and (code.co_name != "fit" or names >= {"epoch_iterator", "epoch", "callbacks"})
    )


def _describe(method: str, variables: Any, iterator: Any, probing: bool) -> KerasCall:
    # `fit` makes a second iterator, for validation.
    training = method == "fit" and variables.get("epoch_iterator", iterator) is iterator
    if training or method == "evaluate":
        for name in ("y", "sample_weight"):
            if variables.get(name) is not None:
                raise ValueError(
                    f"{method}() cannot take {name}= beside a loader. Name the targets in "
                    "Dataset(targets=), and add sample weights with loader.map()."
                )
    strategy = getattr(variables["self"], "distribute_strategy", None)
    metrics = getattr(variables["self"], "_compile_metrics", None)
    unweighted = bool(getattr(metrics, "_user_metrics", None))
    keras, loss = sys.modules["keras"], getattr(variables["self"], "loss", None)
    weighted = keras.tree.flatten(getattr(metrics, "_user_weighted_metrics", None) or [])
    return KerasCall(
        training=training,
        predicting=method == "predict",
        probing=probing,
        endless=training and bool(getattr(iterator, "steps_per_epoch", None)),
        class_weight=variables.get("class_weight") if training else None,
        replicas=getattr(strategy, "num_replicas_in_sync", 1),
        has_metrics=unweighted or any(each is not None for each in weighted),
        has_unweighted_metrics=unweighted,
        has_counts=any(map(_is_count, weighted)),
        sums_loss=all(getattr(each, "reduction", "") == "sum" for each in keras.tree.flatten(loss)),
    )


def _is_count(metric: Any) -> bool:
    names = [metric] if isinstance(metric, str) else [one.__name__ for one in type(metric).__mro__]
    return any(name.replace("_", "").lower() in _COUNTS for name in names)
