"""array-api-strict stands in for CuPy, so that the device code runs without a GPU."""

import numpy as np

from merlin.loader.arrays.device import Device


class StrictDevice(Device):
    library = "array_api_strict"

    @classmethod
    def of(cls, array):
        return cls(array.device) if type(array).__module__.startswith(cls.library) else None

    def put(self, array):
        return self.xp.asarray(np.asarray(array, order="C"), copy=True, device=self.place)

    def get(self, array):
        return np.from_dlpack(array).copy()

    def arange(self, size):
        return self.put(np.arange(size))

    def zeros(self, shape, dtype):
        return self.put(np.zeros(shape, dtype))

    def cast(self, array, dtype):
        return self.xp.astype(array, getattr(self.xp, np.dtype(dtype).name), copy=True)

    def least(self, integers):
        return int(self.xp.min(integers))

    def greatest(self, integers):
        return int(self.xp.max(integers))

    def concat(self, parts):
        return self.xp.concat(parts)
