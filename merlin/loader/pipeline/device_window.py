"""The twin of `Window`, for groups that are on a device."""

import threading

import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.arrays.device import Device
from merlin.loader.columns import Batch, Column, on_device
from merlin.loader.kernels.memory import HostArray
from merlin.loader.pipeline.window import Window


class DeviceWindow:
    """Holds its pieces end to end, and gathers each batch by the inverse of their places.

    Strings are never on the device, so they go through a window of the usual kind.
    """

    def __init__(self, device: Device, like: Batch, start: int, rows: int) -> None:
        self._device, self._names = device, list(like)
        strings = {name: column for name, column in like.items() if column.dtype == object}
        self._strings = Window(Batch._of(strings, 0), start, rows) if strings else None
        self._pieces: dict[str, dict[int, Column]] = {
            name: {} for name in like if name not in strings
        }
        self._places: dict[int, HostArray] = {}
        self._columns: dict[str, Column] = {}
        self._order: Array = None
        self._lock = threading.Lock()

    def fill(self, piece: int, group: Batch, rows: HostArray, places: HostArray) -> None:
        """Put the `rows` of `group` at `places`."""
        if self._strings:
            self._strings.fill(piece, group, rows, places)
        device, self._places[piece] = self._device, places
        with device.active():
            picks = device.put(rows.astype(np.int64))
            for name, pieces in self._pieces.items():
                pieces[piece] = on_device.take(device, group[name], picks)

    def seal(self) -> None:
        """Call once every piece is in."""
        with self._lock:
            if self._order is not None:
                return
            if self._strings:
                self._strings.seal()
            numbers = range(len(self._places))
            for name in list(self._pieces):  # One at a time, so that only one is held twice.
                parts = [self._pieces[name][piece] for piece in numbers]
                self._columns[name] = on_device.concatenate(self._device, parts)
                del self._pieces[name]
            places = np.concatenate([self._places[piece] for piece in numbers])
            order = np.empty(len(places), np.int64)
            order[places] = np.arange(len(places))
            self._order = self._device.put(order)

    def cut(self, start: int, stop: int) -> Batch:
        columns = dict(self._strings.cut(start, stop)) if self._strings else {}
        with self._device.active():
            for name, column in self._columns.items():
                columns[name] = on_device.take(self._device, column, self._order[start:stop])
        return Batch._of({name: columns[name] for name in self._names}, stop - start)
