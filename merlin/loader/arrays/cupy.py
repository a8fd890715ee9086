"""CuPy, where it departs from the array API standard."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from merlin.loader.arrays.device import Device
from merlin.loader.kernels.memory import HostArray


def owns(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


class CupyDevice(Device):
    """`place` is a GPU's number.

    All work goes on the legacy default stream, which orders it across threads and with cuDF's.
    """

    @property
    def name(self) -> str:
        return f"cuda:{self.place}"

    @contextlib.contextmanager
    def active(self) -> Iterator[Any]:
        cupy = self.xp
        with cupy.cuda.Device(self.place), cupy.cuda.Stream.null:
            yield cupy

    def finish(self) -> None:
        with self.active() as cupy:
            cupy.cuda.Stream.null.synchronize()

    def get(self, array: Any) -> HostArray:
        with self.active():
            result: HostArray = array.get()
        return result

    def concat(self, parts: Sequence[Any]) -> Any:
        return self.xp.concatenate(parts)

    @property
    def _placing(self) -> dict[str, Any]:
        return {}  # CuPy has no device=, and makes arrays on the active one.
