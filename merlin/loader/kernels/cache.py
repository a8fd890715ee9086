"""Keeps compiled kernels on disk, each in one file whose name says all that its code depends on.

numba's own cache looks only at a kernel's file, not at what it calls in others. It also writes an
index and then a numbered file, so a race or a kill can pair a key with other code.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from merlin.loader.storage.atomic import atomic_path

_DIGITS = 16


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGITS]


# Taken at import, since an upgrade may replace the files while this process runs the old code.
_KERNELS = _digest(*map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))


class KernelCache(FunctionCache):  # type: ignore[misc]
    """A damaged file or a full disk costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source = Path(function.__code__.co_filename)
        self._kernel = f"{source.stem}.{function.__name__}-"
        self._current = f"{self._kernel}{_digest(source.read_bytes(), _KERNELS.encode())}-"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        if stored[:_DIGITS] != _digest(content := stored[_DIGITS:]).encode():
            return None
        return self._impl.rebuild(context, pickle.loads(content))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._impl.check_cachable(compiled):
            return
        path, content = self._path(signature, compiled.codegen), dumps(self._impl.reduce(compiled))
        with suppress(OSError):
            with atomic_path(path) as draft:
                draft.write_bytes(_digest(content).encode() + content)
            # Those for other processors and versions of numba may be in use beside this one.
            for other in path.parent.glob(f"{self._kernel}*"):
                if not other.name.startswith(self._current):
                    other.unlink()

    def _path(self, signature: Any, codegen: Any) -> Path:
        """numba's key has the signature, the processor with its features, and any closure."""
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        target = _digest(repr([self._index_key(signature, codegen), versions]).encode())
        return Path(self.cache_path, f"{self._current}{target}.kernel")
