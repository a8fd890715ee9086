"""Refuses Keras optimizers whose steps are not those of the tables.

The tables are updated in the backward pass, before Keras would unscale a gradient or add several
up. Keras tells a layer nothing of its optimizer, so that is looked for among the callers.
"""

from traceback import walk_stack
from typing import Any

import keras


class Anchor(keras.Variable):  # type: ignore[misc]
    """A scalar that stays 0. An optimizer asks it the question below before each of its steps."""

    def __init__(self, trainable: bool) -> None:
        super().__init__("zeros", (), "float32", trainable, autocast=False, name="anchor")

    @property
    def overwrite_with_gradient(self) -> bool:
        check_calling_optimizers()
        return False


def check_calling_optimizers() -> None:
    """Those that are applying gradients to the layer's variables. One may wrap another."""
    for frame, _ in walk_stack(None):
        if "apply" in frame.f_code.co_name:
            _check(frame.f_locals.get("self"))


def check_nearby_optimizers(anchor: Anchor) -> None:
    """In an eager backward pass, those that the callers use, and that may be about to step."""
    for frame, _ in walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("tensorflow."):
            continue
        named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        values = (*frame.f_locals.values(), *named)
        if found := [each for value in values if (each := _optimizer_for(anchor, value))]:
            for optimizer in found:
                _check(optimizer)
            return


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), keras.optimizers.Optimizer)


def _optimizer_for(anchor: Anchor, value: Any) -> Any:
    """The optimizer that `value` is or has, unless it is known to be for other variables."""
    if issubclass(type(value), keras.Model):
        optimizer, variables = getattr(value, "optimizer", None), value.trainable_weights
    elif _is_optimizer(value):
        optimizer, variables = value, value._trainable_variables if value.built else [anchor]
    else:
        return None
    return optimizer if any(each is anchor for each in variables) else None


def _check(optimizer: Any) -> None:
    if not _is_optimizer(optimizer):
        return
    name = type(optimizer).__name__
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor:
        raise ValueError(
            f"DistributedEmbedding cannot train on the scaled loss of this {name}. Use one "
            "without LossScaleOptimizer or loss_scale_factor, under mixed_bfloat16 or float32."
        )
    if optimizer.gradient_accumulation_steps:
        raise ValueError(
            f"DistributedEmbedding cannot train with this {name}'s gradient_accumulation_steps. "
            "Use a larger batch."
        )
