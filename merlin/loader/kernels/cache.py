"""Keeps compiled kernels on disk, each in one file whose name says all that its code depends on.

numba's own cache looks only at a kernel's file, not at what it calls in others. It also writes an
index and then a numbered file, so a race or a kill can pair a key with other code. And it does not
read a folder that it cannot write, such as that of a container's image.
"""

import hashlib
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from merlin.loader.storage.atomic import atomic_path
from merlin.loader.storage.room import Cache

_DIGITS = 16
_HERE = Path(__file__).parent
_LEVEL_3 = "avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse4.2 xsave"


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGITS]


# Taken at import, since an upgrade may replace the files while this process runs the old code.
_KERNELS = _digest(*map(Path.read_bytes, sorted(_HERE.rglob("*.py"))))


def folders() -> list[Path]:
    """Kernels are read from any of these, and written to the first that allows it."""
    install = _digest(os.fsencode(_HERE))
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, f"merlin-loader-{install}").absolute()]
    found = [_HERE / "__pycache__"]
    with suppress(RuntimeError):  # The user has no home.
        found.append(Cache.of(None).folder / "kernels" / install)
    with suppress(OSError, AttributeError):
        # Anyone can make a folder of that name, and what is in it is run.
        status = _temporary_folder().lstat()
        if (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
            found.append(_temporary_folder() / install)
    return found


def writable_folder() -> Path | None:
    if found := next(filter(_is_writable, folders()), None):
        return found
    with suppress(OSError, AttributeError):  # As in a container whose root is read-only.
        _temporary_folder().mkdir(mode=0o700)
    return next(filter(_is_writable, folders()), None)


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return True
    return False


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir(), f"merlin-loader-kernels-{os.getuid()}")


@cache
def portable_processors() -> list[str]:
    """LLVM's names for families of processors whose code this one runs, the fastest first."""
    with suppress(RuntimeError):
        features = llvmlite.binding.get_host_cpu_features()
        if all(map(features.get, _LEVEL_3.split())):
            return ["x86-64-v3", "generic"]
    return ["generic"]


class KernelCache(NullCache):  # type: ignore[misc]
    """A damaged file or a full disk costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source = Path(function.__code__.co_filename)
        self._kernel = f"{source.stem}.{function.__name__}-"
        self._current = f"{self._kernel}{_digest(source.read_bytes(), _KERNELS.encode())}-"

    def name(self, signature: Any) -> str:
        return self._names(signature)[0]

    def has(self, signature: Any) -> bool:
        return any(map(os.path.exists, self._paths(signature)))

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # All that stored code needs. `context.refresh` is slow.
        for path in self._paths(signature):
            with suppress(OSError):
                stored = path.read_bytes()
                if stored[:_DIGITS] == _digest(content := stored[_DIGITS:]).encode():
                    return CompileResultCacheImpl.rebuild(self, context, pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals or (folder := writable_folder()) is None:
            return
        content = dumps(compiled._reduce())
        with suppress(OSError):
            with atomic_path(folder / self.name(signature)) as draft:
                draft.write_bytes(_digest(content).encode() + content)
            # Those for other processors and versions of numba may be in use beside this one.
            for other in folder.glob(f"{self._kernel}*"):
                if not other.name.startswith(self._current):
                    other.unlink()

    def _paths(self, signature: Any) -> list[Path]:
        return [folder / name for name in self._names(signature) for folder in folders()]

    def _names(self, signature: Any) -> list[str]:
        """For this very processor, and then for its families, as `merlin-loader warm` compiles."""
        own = cpu_target.target_context.codegen().magic_tuple()
        processors = [own, *((own[0], name, "") for name in portable_processors())]
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        keys = (repr([signature, processor, versions]).encode() for processor in processors)
        return [f"{self._current}{_digest(key)}.kernel" for key in keys]
