"""A loader's steps as the tuples that Keras takes, and the pass that suits each of its calls."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from merlin.loader.columns.flat import ROW_MASK
from merlin.loader.frameworks.keras.calls import KerasCall, KerasEpoch, current_call, current_epoch
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.passes import END, Maps
from merlin.loader.pipeline.runtime import LoaderRuntime, Shared


class KerasInput(LoaderBase):
    """What Keras asks of a data adapter, apart from its batches."""

    batch_size = 0  # Hides the adapter's read-only property.
    is_probed = False

    @property
    def num_batches(self) -> int | None:
        if not len(self):
            raise ValueError(f"Keras needs at least one batch, but {self!r} has none.")
        call = current_call()
        return None if call and call.endless else len(self)

    def on_epoch_begin(self) -> None:
        call = current_call()
        self.is_probed = bool(call and call.probing)
        if call and call.training and not call.probing:
            self.keras_elements().follow(current_epoch())

    def on_epoch_end(self) -> None:
        pass

    @property
    def needs_whole_batches(self) -> bool:
        """Whether each batch is divided evenly among ranks or devices."""
        return self.global_size > 1 or sys.modules["keras"].distribution.distribution() is not None

    def keras_elements(self, class_weight: Any = None) -> "Elements":
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Trained:
    """Tells the position that Keras has used the batches which it fetched first."""

    shared: Shared
    steps: int

    def __call__(self, *_: Any, **__: Any) -> None:
        with suppress(IndexError):  # An epoch's last execution can be short.
            for _step in range(self.steps):
                self.shared.unused.popleft()


class Elements:
    """The steps of a loader as `(x,)`, `(x, y)` or `(x, y, weights)`.

    `runtime`, `maps` and `epochs` are the loader's own. A framework adds `masked` and `convert`.
    """

    def __init__(self, loader: KerasInput, runtime: LoaderRuntime, maps: Maps, epochs: int) -> None:
        self.loader, self.runtime, self.maps, self.epochs = loader, runtime, maps, epochs
        # tf.data calls from its own threads, and an abandoned iterator may still be prefetching.
        self._lock = threading.RLock()
        self._real_weight = 1.0

    def for_call(self, call: KerasCall) -> Callable[[], Iterator[Any]]:
        """What gives each pass of `call`."""
        return partial(self._pass_for, call, self._settle_filler(call))

    def follow(self, epoch: KerasEpoch) -> None:
        """Begin where `initial_epoch` implies, and hear of each step that has been trained."""
        runtime, length = self.runtime, len(self.loader)
        if epoch.number and runtime.is_untouched:
            steps = epoch.number * (epoch.steps or length)
            runtime.set_epoch(*divmod(steps, length // self.epochs))
        trained = _Trained(runtime.shared, epoch.steps_per_execution)
        ours = sys.modules["keras"].callbacks.LambdaCallback(on_train_batch_end=trained)
        others = [one for one in epoch.callbacks if type(one.on_train_batch_end) is not _Trained]
        epoch.callbacks[:] = ours, *others  # Before any that saves the position.

    def one_pass(self, call: KerasCall | None) -> Iterator[Any]:
        """For a data set that the user holds, and may have given to `call`."""
        self._real_weight = 1.0
        padded = call is None or self._settle_filler(call)
        runtime = self._to_predict() if call and call.predicting else self.runtime
        return self._run_pass(runtime.view(padded=padded))

    def samples(self) -> Iterator[Any]:
        """Elements to look at. The loader's position stays."""
        return self._run_pass(self.runtime.in_data_order())

    def _to_predict(self) -> LoaderRuntime:
        if self.loader.shuffle and self.loader.max_tokens:  # Keras would stop after `len` steps.
            raise ValueError(
                "predict() gives rows in the data's order, for which max_tokens needs another "
                "number of steps than it does with a shuffle. Give it a loader with shuffle=False."
            )
        return self.runtime.in_data_order()

    @property
    def _slots(self) -> int:
        """An epoch's rows on all ranks, with the filler."""
        loader = self.loader
        return len(loader) // self.epochs * loader.batch_size * loader.global_size

    def _settle_filler(self, call: KerasCall) -> bool:
        """Whether filler stays. Real rows then weigh more, as a mean loss is over whole batches."""
        padded = self._keeps_filler(call)
        if padded and not call.sums_loss:
            if call.has_counts:
                raise ValueError(
                    "With pad_last on several devices, real rows weigh more so that the loss is "
                    "right, and metrics that count, such as TruePositives, would be too high. Use "
                    "ratios such as Precision and Recall, or a loader without pad_last."
                )
            self._real_weight = self._slots / self.loader.dataset.num_rows
        return padded

    def _keeps_filler(self, call: KerasCall) -> bool:
        """Keras' metrics count filler, so it gets short batches unless it cannot take them."""
        loader = self.loader
        if call.predicting or not loader.pad_last or self._slots == loader.dataset.num_rows:
            return False
        if not loader.needs_whole_batches:
            return call.training and not call.has_metrics
        if call.has_unweighted_metrics:
            raise ValueError(
                "Keras would count the filler of pad_last in the model's metrics=, which take no "
                "weights. Pass them to compile() as weighted_metrics= instead."
            )
        return True

    def _pass_for(self, call: KerasCall, padded: bool) -> Iterator[Any]:
        """Only training moves the position, so one loader can both train and validate."""
        if call.probing or self.loader.is_probed:
            return self.samples()
        if call.training:
            return self._train(self.runtime.view(padded=padded), call.endless)
        apart = self._to_predict() if call.predicting else self.runtime.at_epoch_start()
        return self._run_pass(apart.view(padded=padded))

    def _train(self, runtime: LoaderRuntime, endless: bool) -> Iterator[Any]:
        """One pass; or if `endless`, from wherever the loader stands through every later epoch."""
        epochs, shared = sys.maxsize if endless else self.epochs, runtime.shared
        with self._lock:
            current = runtime.begin(self.maps_around(self.maps), epochs, go_on=endless)
        placements, unused = shared.placements, shared.unused
        try:
            while True:
                with self._lock:
                    if endless and placements != shared.placements:  # A callback has placed it.
                        current = runtime.begin(self.maps_around(self.maps), epochs, go_on=True)
                        placements, unused = shared.placements, shared.unused
                    unused.append(replace(runtime.cursor))
                    if (element := current.take()) is END:
                        unused.pop()
                        return
                yield element
        finally:
            with self._lock:
                current.pause()

    def _run_pass(self, runtime: LoaderRuntime) -> Iterator[Any]:
        with self._lock:
            current = runtime.begin(self.maps_around(self.maps), self.epochs)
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

    def maps_around(self, maps: Maps) -> Maps:
        """The mask is noted just before the user's maps, which may leave it out."""
        masks: list[Any] = []

        def note_mask(features: Any, targets: Any) -> tuple[Any, Any]:
            masks[:] = [features.get(ROW_MASK) if self.loader.pad_last else None]
            return features, targets

        return [note_mask, *maps, lambda *step: self._pack(masks[0], *step)]

    def _pack(self, mask: Any, features: Any, targets: Any = None, weights: Any = None) -> Any:
        if targets is not None and mask is not None:
            weights = self.masked(weights, mask, self._real_weight)
            if isinstance(features, dict):  # Keras warns of inputs that a model does not take.
                features = {key: each for key, each in features.items() if key != ROW_MASK}
        size = 1 if targets is None else 2 if weights is None else 3
        return self.convert(*(features, targets, weights)[:size])

    def masked(self, weights: Any, mask: Any, factor: float) -> Any:
        """The sample weights, which may be None or nested, times `factor`, and 0 for filler."""
        raise NotImplementedError

    def convert(self, features: Any, *rest: Any) -> Any:
        """The element, in the types that the framework can carry."""
        raise NotImplementedError
