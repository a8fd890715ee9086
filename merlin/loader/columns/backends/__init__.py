"""Work on whole columns, wherever their arrays are. `backend_of` chooses the loops that do it."""

from merlin.loader.arrays.device import CPU, Device, device_of
from merlin.loader.columns.backends.base import Backend
from merlin.loader.columns.backends.device import DeviceBackend
from merlin.loader.columns.backends.host import HOST
from merlin.loader.columns.column import Column
from merlin.loader.columns.leaves import innermost

__all__ = ["HOST", "Backend", "backend_of", "backend_on", "to_host"]


def backend_of(*columns: Column) -> Backend:
    """The backend of the first column that holds device arrays, and `HOST` if none does."""
    for column in columns:
        if (device := device_of(innermost(column))) is not CPU:
            return DeviceBackend(device)
    return HOST


def backend_on(device: Device) -> Backend:
    return HOST if device == CPU else DeviceBackend(device)


def to_host(column: Column) -> Column:
    return HOST.move(column)
