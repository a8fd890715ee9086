"""Keeps the loader's threads from breaking a CUDA graph that the training thread is capturing."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_RELAXED = 2


@contextmanager
def apart_from_capture(uses_gpu: bool) -> Iterator[None]:
    """By default, a capture fails when any thread allocates or waits. Exempt this one.

    PyTorch has no Python call for that, so the driver is asked.
    """
    if not (uses_gpu and torch.version.cuda):
        yield
        return
    mode = ctypes.byref(ctypes.c_int(_RELAXED))  # Each exchange leaves the earlier mode in it.
    _driver().cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(mode)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
