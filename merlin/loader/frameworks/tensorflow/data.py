"""A loader as a `tf.data.Dataset`, whose elements are the tuples that Keras takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

import tensorflow as tf

from merlin.loader.columns import ListColumn
from merlin.loader.columns.flat import flat_names
from merlin.loader.frameworks.keras.calls import call_on
from merlin.loader.frameworks.keras.elements import Elements, KerasInput
from merlin.loader.frameworks.tensorflow import specs
from merlin.loader.frameworks.tensorflow.tensors import to_ragged
from merlin.loader.pipeline.passes import Maps, apply_maps
from merlin.loader.pipeline.runtime import LoaderRuntime


class TensorElements(Elements):
    """With `ragged`, lists that are still flat after the maps become `RaggedTensor`s."""

    def __init__(
        self, loader: KerasInput, runtime: LoaderRuntime, maps: Maps, epochs: int, *, ragged: bool
    ) -> None:
        super().__init__(loader, runtime, maps, epochs)
        depths = {column.name: column.shape[1:].count(None) for column in loader.output_schema}
        self._has_lists = any(depths.values())
        self._depths = {name: depth for name, depth in depths.items() if depth and ragged}

    def dataset(self, generator: Callable[[], Iterator[Any]]) -> Any:
        """A data set that calls `generator` for each iteration, and never reads ahead."""
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.experimental_warm_start = False  # Keras makes iterators that it never uses.
        if self.loader.global_size > 1:  # This rank has its share already.
            options.experimental_distribute.auto_shard_policy = (
                tf.data.experimental.AutoShardPolicy.OFF
            )
        dataset = tf.data.Dataset.from_generator(generator, output_signature=self._signature())
        return dataset.with_options(options)

    def counted_dataset(self) -> Any:
        """A data set of passes, whose cardinality is the steps of a whole one."""
        steps, thread = len(self.loader), threading.get_ident()
        if not self.runtime.is_resuming:
            dataset = self.dataset(partial(self._whole_pass, thread))
            return dataset.apply(tf.data.experimental.assert_cardinality(steps))
        # The first pass is short, which tf.data would take for an error. Keras must still be
        # told the count, or it would cut every later epoch to the length of the first.
        dataset = self.dataset(lambda: self.one_pass(call_on(thread)))
        dataset.cardinality = lambda: tf.constant(steps, tf.int64)
        return dataset

    @property
    def may_read_ahead(self) -> bool:
        """Not with a table that is being trained, whose vectors would be stale."""
        return not self.runtime.config.program.defers

    def _whole_pass(self, thread: int) -> Iterator[Any]:
        if self.runtime.is_resuming:
            raise ValueError(
                "This data set was made for whole epochs, but its loader now stands within one. "
                "Call to_tf_dataset() after load_state_dict()."
            )
        return self.one_pass(call_on(thread))

    def masked(self, weights: Any, mask: Any, factor: float) -> Any:
        return tf.nest.map_structure(lambda each: _masked(each, mask, factor), weights)

    def convert(self, features: Any, *rest: Any) -> Any:
        if self._depths and isinstance(features, dict):
            features = self._joined(dict(features))
        return _as_tensors((features, *rest))

    def _joined(self, features: dict[str, Any]) -> dict[str, Any]:
        for name, depth in self._depths.items():
            keys = flat_names(name, depth)
            if all(key in features for key in keys):
                values, *levels = map(features.pop, keys)
                features[name] = tf.RaggedTensor.from_nested_row_splits(
                    values, levels, validate=False
                )
        return features

    def _signature(self) -> Any:
        """From the schema, unless maps or extras make steps that it does not describe."""
        with closing(self.samples()) as elements:  # type: ignore[type-var]
            samples = list(islice(elements, 2 if self.maps else 1))
        if not (self.maps and samples):
            declared = self._traced(None, [])
            if all(specs.fits(declared, sample) for sample in samples):
                return declared
        signature = specs.of_samples(samples)
        if self._has_lists:  # A width that follows the lists' lengths may agree in two samples.
            with suppress(Exception):  # Not every function can be traced.
                traced = self._traced(self.loader.batch_size, self.maps)
                signature = specs.loosened(signature, traced)
        return signature

    def _traced(self, rows: int | None, maps: Maps) -> Any:
        """The specs of an element, worked out from the schema with no data."""
        step = specs.of_step(self.loader.output_schema, self.runtime.config.format.lists, rows)
        around = self.maps_around(maps)
        mapped = tf.function(lambda item: apply_maps(around, item), autograph=False)
        traced = mapped.get_concrete_function(step)
        return tf.nest.map_structure(specs.of_value, traced.structured_outputs)


def _masked(weights: Any, mask: Any, factor: float) -> Any:
    weights = tf.cast(mask if weights is None else weights, tf.float32)
    mask = tf.reshape(mask, [-1] + [1] * (len(weights.shape) - 1))
    return tf.where(mask, weights * factor, 0.0)


def _as_tensors(value: Any) -> Any:
    """`value` in the types that tf.data can hold. It would stack a list into one tensor."""
    if tf.is_tensor(value):
        return value
    if isinstance(value, dict):
        return {key: _as_tensors(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_as_tensors, value))
    return to_ragged(value) if isinstance(value, ListColumn) else tf.convert_to_tensor(value)
