"""Keeps the loader's threads from breaking a CUDA graph that the training thread is capturing."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

_RELAXED, _SUCCESS = 2, 0


@contextmanager
def apart_from_capture(uses_gpu: bool) -> Iterator[None]:
    """By default, a capture fails when any thread allocates or waits. Exempt this one.

    PyTorch has no Python call for that, so the driver is asked.
    """
    exchange = _find_exchange() if uses_gpu and torch.version.cuda else None
    mode = ctypes.byref(ctypes.c_int(_RELAXED))  # Each exchange leaves the earlier mode in it.
    if exchange is None or exchange(mode) != _SUCCESS:  # Only a capture can suffer from that.
        yield
        return
    try:
        yield
    finally:
        exchange(mode)


@cache
def _find_exchange() -> Callable[..., int] | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None
