"""A loader as a `tf.data.Dataset`, whose elements are the tuples that Keras takes."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from merlin.loader.columns import ListColumn, ScalarColumn
from merlin.loader.columns.flat import flat_names
from merlin.loader.frameworks import tf_specs
from merlin.loader.frameworks.tf_tensors import to_ragged
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.cursor import Cursor
from merlin.loader.pipeline.layout import MASK, Layout, Run
from merlin.loader.pipeline.live import Live
from merlin.loader.pipeline.passes import END
from merlin.loader.pipeline.stats import Stats


class Elements:
    """The steps of a loader as `(x,)`, `(x, y)` or `(x, y, weights)`.

    With `ragged`, lists that are still flat after the loader's maps become `RaggedTensor`s.
    """

    def __init__(self, loader: LoaderBase, ragged: bool) -> None:
        self._loader = loader
        depths = {column.name: column.shape[1:].count(None) for column in loader.output_schema}
        self._has_lists = any(depths.values())
        self._depths = {name: depth for name, depth in depths.items() if depth and ragged}
        # tf.data calls from its own threads, and an abandoned iterator may still be prefetching.
        self._lock = threading.RLock()

    def dataset(self, generator: Callable[[], Iterator[Any]]) -> Any:
        """A data set that calls `generator` for each iteration, and never reads ahead."""
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.experimental_warm_start = False  # Keras makes iterators that it never uses.
        if self._loader.global_size > 1:  # This rank has its share already.
            options.experimental_distribute.auto_shard_policy = (
                tf.data.experimental.AutoShardPolicy.OFF
            )
        dataset = tf.data.Dataset.from_generator(generator, output_signature=self._signature())
        return dataset.with_options(options)

    def counted_dataset(self) -> Any:
        """A data set of passes, whose cardinality is the steps of a whole one."""
        steps = len(self._loader)
        if not self._is_resuming():
            dataset = self.dataset(self._whole_pass)
            return dataset.apply(tf.data.experimental.assert_cardinality(steps))
        # The first pass is short, which tf.data would take for an error. Keras must still be
        # told the count, or it would cut every later epoch to the length of the first.
        dataset = self.dataset(self.one_pass)
        dataset.cardinality = lambda: tf.constant(steps, tf.int64)
        return dataset

    def one_pass(self) -> Iterator[Any]:
        return self._pass(self._loader)

    def endless(self) -> Iterator[Any]:
        """Goes on from wherever the loader stands, through one epoch after another."""
        self._loader._live.cursor.placed = True
        while len(self._loader):
            yield from self._pass(self._loader)

    def aside(self) -> Iterator[Any]:
        """The current epoch from its start. The position stays, since training may be using it."""
        twin, live = copy.copy(self._loader), self._loader._live
        live.cursor.key()  # Or the copy would call `seed_fn` a second time.
        cursor = replace(live.cursor, earlier=(), step=0, placed=True)
        twin._live = Live(live.job, cursor, live.stats)
        return self._pass(twin)

    def in_order(self) -> Iterator[Any]:
        """The rows in the data's order, without padding. The loader's position stays."""
        twin = self._unshuffled_twin()
        if twin.pad_last:
            job = twin._live.job
            twin._live.job = replace(job, pad_last=False, layout=_AllRowsReal(**vars(job.layout)))
        return self._pass(twin)

    def samples(self) -> Iterator[Any]:
        """Elements to look at. The loader's position stays."""
        return self._pass(self._unshuffled_twin())

    def _is_resuming(self) -> bool:
        cursor = self._loader._live.cursor
        return cursor.placed and bool(cursor.step or cursor.earlier)

    def _whole_pass(self) -> Iterator[Any]:
        if self._is_resuming():
            raise ValueError(
                "This data set was made for whole epochs, but its loader now stands within one. "
                "Call to_tf_dataset() after load_state_dict()."
            )
        return self.one_pass()

    def _unshuffled_twin(self) -> LoaderBase:
        twin, job = copy.copy(self._loader), self._loader._live.job
        job = replace(job, plan=replace(job.plan, shuffle=False), progress=False)
        twin._live = Live(job, Cursor(0, None), Stats())
        return twin

    def _pass(self, loader: LoaderBase) -> Iterator[Any]:
        view = copy.copy(loader)
        view._maps = self._maps_around(loader._maps)
        with self._lock:
            current = view._begin()
        try:
            while True:
                with self._lock:
                    element = current.take()
                if element is END:
                    return
                yield element
        finally:
            with self._lock:
                current.pause()

    def _maps_around(self, maps: list[Callable[..., Any]]) -> list[Callable[..., Any]]:
        """The mask is noted just before the user's maps, which may leave it out."""
        masks: list[Any] = []

        def note_mask(features: Any, targets: Any) -> tuple[Any, Any]:
            masks[:] = [features.get(MASK) if self._loader.pad_last else None]
            return features, targets

        return [note_mask, *maps, lambda *step: self._pack(masks[0], *step)]

    def _pack(self, mask: Any, features: Any, targets: Any = None, weights: Any = None) -> Any:
        if targets is not None and mask is not None:
            weights = tf.nest.map_structure(lambda each: _masked(each, mask), weights)
            if isinstance(features, dict):  # Keras warns of inputs that a model does not take.
                features = {key: each for key, each in features.items() if key != MASK}
        if self._depths and isinstance(features, dict):
            features = self._joined(dict(features))
        size = 1 if targets is None else 2 if weights is None else 3
        return _as_tensors((features, targets, weights)[:size])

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
        loader = self._loader
        with closing(self.samples()) as elements:  # type: ignore[type-var]
            samples = list(islice(elements, 2 if loader._maps else 1))
        if not (loader._maps and samples):
            declared = self._traced(None, [])
            if all(tf_specs.fits(declared, sample) for sample in samples):
                return declared
        signature = tf_specs.of_samples(samples)
        if self._has_lists:  # A width that follows the lists' lengths may agree in two samples.
            with suppress(Exception):  # Not every function can be traced.
                traced = self._traced(loader.batch_size, loader._maps)
                signature = tf_specs.loosened(signature, traced)
        return signature

    def _traced(self, rows: int | None, maps: list[Callable[..., Any]]) -> Any:
        """The specs of an element, worked out from the schema with no data."""

        def apply(item: Any) -> Any:
            for function in self._maps_around(maps):
                item = function(*item) if isinstance(item, tuple) else function(item)
            return item

        step = tf_specs.of_step(self._loader.output_schema, self._loader._lists, rows)
        traced = tf.function(apply, autograph=False).get_concrete_function(step)
        return tf.nest.map_structure(tf_specs.of_value, traced.structured_outputs)


class _AllRowsReal(Layout):
    """Gives the mask that a model may expect, to batches that were not padded."""

    def steps(self, run: Run) -> Iterator[tuple[Any, Any]]:
        run.batch._columns[MASK] = ScalarColumn._of(np.ones(run.batch.num_rows, bool))
        return super().steps(run)


def _masked(weights: Any, mask: Any) -> Any:
    if weights is None:
        return tf.cast(mask, tf.float32)
    weights = tf.convert_to_tensor(weights)
    mask = tf.reshape(mask, [-1] + [1] * (len(weights.shape) - 1))
    return tf.where(mask, weights, tf.zeros((), weights.dtype))


def _as_tensors(value: Any) -> Any:
    """`value` in the types that tf.data can hold. It would stack a list into one tensor."""
    if tf.is_tensor(value):
        return value
    if isinstance(value, dict):
        return {key: _as_tensors(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_as_tensors, value))
    return to_ragged(value) if isinstance(value, ListColumn) else tf.convert_to_tensor(value)
