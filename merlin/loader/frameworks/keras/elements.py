"""A loader's steps as the tuples that Keras takes, and the pass that suits each of its calls."""

import threading
from collections.abc import Iterator
from typing import Any

from merlin.loader.columns.flat import ROW_MASK
from merlin.loader.frameworks.keras.calls import KerasCall, current_call
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.passes import END, LoaderRuntime, Maps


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

    def on_epoch_end(self) -> None:
        pass


class Elements:
    """The steps of a loader as `(x,)`, `(x, y)` or `(x, y, weights)`.

    `runtime`, `maps` and `epochs` are the loader's own. A framework adds `masked` and `convert`.
    """

    def __init__(self, loader: KerasInput, runtime: LoaderRuntime, maps: Maps, epochs: int) -> None:
        self.loader, self.runtime, self.maps, self.epochs = loader, runtime, maps, epochs
        # tf.data calls from its own threads, and an abandoned iterator may still be prefetching.
        self._lock = threading.RLock()

    def for_call(self, call: KerasCall) -> Iterator[Any]:
        if call.probing or self.loader.is_probed:
            return self.samples()
        if call.predicting:
            return self.in_order()
        if not call.training:
            return self.whole_epoch()
        return self.endless() if call.endless else self.one_pass()

    def one_pass(self) -> Iterator[Any]:
        return self.run_pass(self.runtime)

    def endless(self) -> Iterator[Any]:
        """Goes on from wherever the loader stands, through one epoch after another."""
        self.runtime.keep_position()
        while len(self.loader):
            yield from self.one_pass()

    def whole_epoch(self) -> Iterator[Any]:
        """The current epoch from its start. The position stays, since training may be using it."""
        return self.run_pass(self.runtime.at_epoch_start())

    def in_order(self) -> Iterator[Any]:
        """The rows in the data's order, without padding. The loader's position stays."""
        return self.run_pass(self.runtime.in_data_order(padded=False))

    def samples(self) -> Iterator[Any]:
        """Elements to look at. The loader's position stays."""
        return self.run_pass(self.runtime.in_data_order(padded=True))

    def run_pass(self, runtime: LoaderRuntime) -> Iterator[Any]:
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
            weights = self.masked(weights, mask)
            if isinstance(features, dict):  # Keras warns of inputs that a model does not take.
                features = {key: each for key, each in features.items() if key != ROW_MASK}
        size = 1 if targets is None else 2 if weights is None else 3
        return self.convert(*(features, targets, weights)[:size])

    def masked(self, weights: Any, mask: Any) -> Any:
        """The sample weights, which may be None or nested, with 0 for the rows that fill."""
        raise NotImplementedError

    def convert(self, features: Any, *rest: Any) -> Any:
        """The element, in the types that the framework can carry."""
        raise NotImplementedError
