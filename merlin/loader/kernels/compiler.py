"""How kernels are compiled, and the few machine instructions that numba does not expose."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def kernel(function: Function) -> Function:
    """Compile `function` on first use, to run without the GIL, and cache it on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # Raised when neither the install nor the user's cache folder is writable.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile `function` into each kernel that calls it, so that constant arguments fold."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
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


def _loader(kind: Any) -> Any:
    def read(typing: Any, address: Any) -> Any:
        """Read the integer at `address`, aligned or not."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], ir.IntType(kind.bitwidth).as_pointer())
            return builder.load(pointer, align=1)

        return kind(types.int64), generate

    return intrinsic(read)


prefetch: Callable[[Any], None] = intrinsic(_prefetch)
copy: Callable[[Any, Any, Any], None] = intrinsic(_copy)
stream_line: Callable[[Any, Any], None] = intrinsic(_stream_line)
finish_streaming: Callable[[], None] = intrinsic(_finish_streaming)
load: Callable[[Any], int] = _loader(types.int64)
load_byte: Callable[[Any], int] = _loader(types.uint8)


@inline
def prefetch_span(address: int, size: int) -> None:
    """Prefetch the start of a span, with no branch; the processor follows a longer one itself."""
    for line in range(5):
        prefetch(address + min(64 * line, size - 1))
