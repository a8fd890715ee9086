"""How kernels are compiled, and the few machine instructions that numba does not expose."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic
from numba.np.arrayobj import get_itemsize, populate_array

from merlin.loader.kernels.background import is_pending
from merlin.loader.kernels.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    stand_in: Callable[..., Any] | None = None

    def _compile_for_args(self, *arguments: Any) -> Any:
        """numba asks this what to call, only as long as it has no code for such arguments."""
        if self.stand_in is None or not _is_compiling(self, arguments):
            return super()._compile_for_args(*arguments)
        return self.stand_in


def kernel(function: Function) -> Function:
    """Compile `function` on first use, to run without the GIL, and cache it on disk.

    Its first caller waits for that, unless it has a `stand_in`.
    """
    options = {"nopython": True, "nogil": True, "error_model": "numpy"}
    compiled = _Kernel(function, targetoptions=options)
    with suppress(OSError):  # It was installed without its source.
        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def stand_in(compiled: Any) -> Callable[[Function], Function]:
    """Declare what runs in a kernel's place while a child process compiles it.

    It names those of the kernel's parameters that it needs. It gives the same values, or declines
    in a way that the kernel may. If it returns `NotImplemented`, the caller waits after all.
    """

    def declare(function: Function) -> Function:
        names = list(inspect.signature(compiled.py_func).parameters)
        places = [names.index(name) for name in inspect.signature(function).parameters]

        def call(*arguments: Any) -> Any:
            with np.errstate(all="ignore"):
                result = function(*(arguments[place] for place in places))
            if result is NotImplemented:
                return CPUDispatcher._compile_for_args(compiled, *arguments)(*arguments)
            return result

        compiled.stand_in = call
        return function

    return declare


def is_ready(compiled: Any, *arguments: Any) -> bool:
    """Whether to call a kernel that always takes such arguments. If not, it is being compiled."""
    return bool(compiled.overloads) or not _is_compiling(compiled, arguments)


def _is_compiling(compiled: Any, arguments: tuple[Any, ...]) -> bool:
    signature = tuple(map(compiled.typeof_pyval, arguments))
    return isinstance(compiled._cache, KernelCache) and is_pending((compiled, signature))


def inline(function: Function) -> Function:
    """Compile `function` into each kernel that calls it, so that constant arguments fold."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def subroutine(function: Function) -> Function:
    """Compile `function` for kernels to call. It may not allocate, and counts no references."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        call = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], kind)
        pointer = builder.inttoptr(arguments[0], _BYTE_POINTER)
        builder.call(call, [pointer, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.int64), generate


def _copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes between addresses. A constant size becomes one load and one store."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _move(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """As `copy`, for places that may overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2]]
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes to an address that is a multiple of 64, without first reading what is there."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), 8).as_pointer()
        to, of = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(of, align=1), to, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), generate


def _finish_streaming(typing: Any) -> Any:
    """Make the lines that were streamed visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _variable(typing: Any, value: Any) -> Any:
    """A constant as a plain int64. numba compiles a function anew for each constant it is given."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: arguments[0]


def _array_at(typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The memory at an aligned address, as an array. A `subroutine` cannot call `numba.carray`."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        sizes = cgutils.unpack_tuple(builder, arguments[1])
        strides = [context.get_constant(types.intp, get_itemsize(context, kind))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        populate_array(array, data, sizes, strides, strides[-1], meminfo=None)
        return array._getvalue()

    return kind(types.int64, numba.types.UniTuple(types.intp, len(shape)), dtype), generate


prefetch: Callable[[Any], None] = intrinsic(_prefetch)
copy: Callable[[Any, Any, Any], None] = intrinsic(_copy)
move: Callable[[Any, Any, Any], None] = intrinsic(_move)
stream_line: Callable[[Any, Any], None] = intrinsic(_stream_line)
finish_streaming: Callable[[], None] = intrinsic(_finish_streaming)
variable: Callable[[int], int] = intrinsic(_variable)
array_at: Callable[[Any, Any, Any], Any] = intrinsic(_array_at)


@inline
def prefetch_span(address: int, size: int) -> None:
    """Prefetch the start of a span, with no branch; the processor follows a longer one itself."""
    for line in range(5):
        prefetch(address + min(64 * line, size - 1))
