"""Variables that Keras' JAX trainer updates without a dense gradient.

Its step is pure, and keeps only what the optimizer returns. So these variables are trainable, with
`overwrite_with_gradient`, and the backward pass gives their new values in place of a gradient.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from merlin.loader.arrays import Tensor
from merlin.loader.sharded.keras.optimizers import check_calling_optimizers


class Overwritten(keras.Variable):  # type: ignore[misc]
    """`make()` gives the first value, which is already laid out as `sharding` says."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        sharding: Any,
        make: Callable[[], Tensor],
        trainable: bool,
    ) -> None:
        def initializer(*_: Any, **__: Any) -> Tensor:
            with jax.ensure_compile_time_eval():  # The layer may be made while a model is traced.
                return make()

        super().__init__(
            initializer, shape, "float32", trainable, autocast=False, name=name, layout=sharding
        )
        self.overwrite_with_gradient = True
        self._expected: Callable[[], Tensor] = lambda: None
        self.check: Callable[[Tensor], Tensor] = lambda value: value

    def current(self) -> Tensor:
        try:
            return self.value
        except TypeError:  # Keras calls an initializer that it no longer has.
            raise RuntimeError(
                "On JAX, Keras takes a model's variables away while it runs an epoch. In a "
                "callback, reach the layer through self.model, which puts them back."
            ) from None

    def expect(self, value: Tensor) -> None:
        """Note that the backward pass has given `value`."""
        self._expected = weakref.ref(value)

    def assign(self, value: Any) -> Tensor:
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        if caller and isinstance(caller.f_locals.get("self"), keras.optimizers.Optimizer):
            check_calling_optimizers()
            if value is not self._expected():
                # If the loss does not reach the layer, JAX gives zeros, which are no new value.
                value = jnp.where(jnp.any(value != 0), self.check(value), self.value)
        return super().assign(value)

    def _initialize_with_initializer(self, initializer: Callable[[], Tensor]) -> None:
        self._initialize(initializer())  # Keras would compile the whole table in as a constant.
