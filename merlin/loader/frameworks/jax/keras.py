"""Lets Keras take a JAX loader as its input, on its JAX backend."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from merlin.loader.columns import ListColumn
from merlin.loader.columns.flat import flat_names
from merlin.loader.errors import PerformanceWarning
from merlin.loader.frameworks.jax.tensors import is_too_wide, narrowed
from merlin.loader.frameworks.keras.calls import current_call
from merlin.loader.frameworks.keras.elements import Elements, KerasInput
from merlin.loader.ops import Preprocess
from merlin.loader.pipeline.passes import Maps
from merlin.loader.pipeline.runtime import LoaderRuntime
from merlin.loader.program import Program
from merlin.loader.schema.schema import target_names

_ADAPTERS = "keras.src.trainers.data_adapters"


class KerasAdapter(KerasInput):
    """The methods that Keras calls."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To Keras' own `isinstance`, one of its data adapters.

        Inheriting from that class would make every user of JAX install and import Keras.
        """
        frame = inspect.currentframe()
        if frame and frame.f_back and frame.f_back.f_code.co_name == "get_data_adapter":
            return getattr(_adapter_module(), "DataAdapter", type(self))
        return type(self)

    def __str__(self) -> str:
        """Keras refuses an input that it does not know with a message that holds this."""
        if "keras" not in sys.modules or hasattr(_adapter_module(), "DataAdapter"):
            return repr(self)
        return (
            f"{self!r}, which this version of Keras cannot take as it is, because its data "
            "adapters have moved. Pass a generator of its steps instead, or upgrade merlin-loader."
        )

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        call = current_call()
        if call is None:
            raise RuntimeError(
                "The loader cannot tell whether this version of Keras is training, evaluating or "
                "predicting. Pass a generator of its steps instead, or upgrade merlin-loader."
            )
        call.check_class_weight(self.pad_last)
        return stacked(self.keras_elements(call.class_weight).for_call(call)(), super_batch)

    @property
    def needs_whole_batches(self) -> bool:
        return isinstance(self.device, jax.sharding.Sharding) or super().needs_whole_batches

    def get_tf_dataset(self) -> Any:
        raise ValueError(
            "Keras takes merlin.loader.jax.Loader only on its JAX backend. Set KERAS_BACKEND=jax, "
            "or use merlin.loader.tensorflow.Loader."
        )

    get_numpy_iterator = get_torch_dataloader = get_tf_dataset


def _adapter_module() -> object:
    return sys.modules.get(f"{_ADAPTERS}.data_adapter")


def stacked(elements: Iterator[Any], super_batch: int | None) -> Iterator[Any]:
    """As `steps_per_execution` wants them."""
    if not super_batch:
        return elements
    stack = sys.modules[f"{_ADAPTERS}.data_adapter_utils"].super_batch_iterator
    together: Iterator[Any] = stack(elements, super_batch, stack_fn=jnp.stack)
    return together


def checked(elements: Iterator[Any], program: Program) -> Iterator[Any]:
    """Elements of NumPy arrays, narrowed here because Keras would cut integers that do not fit."""
    left_out, target = _left_out(program), ", ".join(target_names(program.output_schema))

    def narrow(path: Any, array: Any) -> Any:
        keys = [each.key for each in path if isinstance(each, jax.tree_util.DictKey)]
        name = keys[0] if keys else target if path[0].idx else "features"
        return narrowed(name, array) if isinstance(array, np.ndarray) else array

    for features, *rest in elements:
        if isinstance(features, dict):
            features = {key: each for key, each in features.items() if key not in left_out}
        yield jax.tree_util.tree_map_with_path(narrow, (features, *rest))


class JaxElements(Elements):
    """Keras passes every feature to its compiled step, whether or not the model uses it.

    So those that JAX cannot hold are left out, and so are the lists that `Preprocess` has routed,
    whose every new length would be compiled.
    """

    def __init__(
        self, loader: KerasInput, runtime: LoaderRuntime, maps: Maps, epochs: int, class_weight: Any
    ) -> None:
        super().__init__(loader, runtime, maps, epochs)
        self._class_weight, program = class_weight, runtime.config.program
        self._routed = [each.name for each in _preprocessors(program)]
        self._left_out = _left_out(program)

    def masked(self, weights: Any, mask: Any, factor: float) -> Any:
        if weights is None:
            return mask.astype(np.float32) * factor
        return jax.tree.map(
            lambda each: jnp.where(mask, jnp.asarray(each).T * factor, 0).T, weights
        )

    def convert(self, features: Any, *rest: Any) -> Any:
        if isinstance(features, dict):
            features = {
                key: each
                for key, each in features.items()
                if key not in self._left_out and not _holds_strings(each)
            }
            _check_lists(features)
            for name in self._routed:  # A distribution cuts every input by rows: no scalars.
                if isinstance(routed := features.get(name), dict):
                    features[name] = {key: routed[key] for key in routed if key != "dropped"}
        if self._class_weight:
            rest = *rest, _weights_of_classes(self._class_weight, rest)
        return features, *rest


def _left_out(program: Program) -> set[str]:
    """The keys of the lists that `Preprocess` has routed, and of its ids that JAX cannot hold."""
    routed = {name for each in _preprocessors(program) for name in each.dependencies}
    raw = raw_id_columns(program)
    return {
        key
        for column in program.output_schema
        if column.name in routed
        and (column.is_ragged or (column.name in raw and is_too_wide(np.dtype(column.dtype))))
        for key in (column.name, *flat_names(column.name, column.shape[1:].count(None)))
    }


def raw_id_columns(program: Program) -> frozenset[str]:
    """The columns that `Preprocess` routes to tables that have ids."""
    return frozenset(
        name
        for operator in _preprocessors(program)
        for table in operator.config()["sharded"].tables
        for name, _ in table.features
        if table.ids_digest and name in operator.dependencies
    )


def _preprocessors(program: Program) -> list[Preprocess]:
    operators = (step.label.operator for step in program.steps if step.label)
    return [each for each in operators if isinstance(each, Preprocess)]


def _holds_strings(feature: Any) -> bool:
    return isinstance(feature, np.ndarray) and feature.dtype.kind == "O"


def _check_lists(features: dict[str, Any]) -> None:
    for key, feature in features.items():
        if isinstance(feature, ListColumn):
            raise TypeError(f"Keras cannot take the ListColumn {key!r}. Pass lists='flat'.")
        if key.endswith("__offsets"):
            warnings.warn(
                f"Keras compiles its step again for each new length of the list column "
                f"{key.removesuffix('__offsets')!r}. Add Padding or Preprocess to transforms=, or "
                "leave the column out.",
                PerformanceWarning,
                stacklevel=1,
            )


def _weights_of_classes(class_weight: Any, rest: tuple[Any, ...]) -> Any:
    if len(rest) != 1 or not hasattr(rest[0], "shape"):
        raise ValueError("class_weight needs exactly one target, and no sample weights.")
    targets = np.asarray(rest[0]).reshape(len(rest[0]), -1)
    classes = targets[:, 0].round() if targets.shape[1] == 1 else targets.argmax(axis=1)
    weights = np.ones(len(classes), np.float32)
    for label, weight in class_weight.items():
        weights[classes == int(label)] = weight
    return weights
