"""Runs short chains of arithmetic over many columns, in one call and one pass over memory.

A block of a column goes through its chain while it is in the cache, and is stored where it belongs.
A value that needs a closer look, such as one that is an error, only makes its chain fail:
`program/fusion.py` then runs that chain's own steps.

A register points at its values, and at its `valid` or at `everywhere`. Those lie in a column, in a
table or in its own room. That has two places for each, so a loop reads one and writes the other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from merlin.loader.kernels import blocks
from merlin.loader.kernels import opcodes as op
from merlin.loader.kernels.blocks import flags_at
from merlin.loader.kernels.compiler import array_at, inline, kernel, prefetch, stand_in, subroutine
from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import HostArray

CHAIN = record_type(
    *("target", "kind", "stride", "place"),  # Its `place` among the stacked.
    *("first", "stop"),  # Its operations.
)
_REGISTER = record_type("values", "valid", "room")
_VALUES_BYTES, _VALID_BYTES = 8 * op.BLOCK + 320, op.BLOCK + 64
_ROOM_BYTES = 2 * (_VALUES_BYTES + _VALID_BYTES)
_STACKED_BYTES = 1 << 14
_FOLLOWED = 8
"""The processor fetches so many columns ahead by itself, but not dozens."""
_FAILED = -1


class Plan(NamedTuple):
    chains: HostArray
    operations: HostArray
    registers: int
    block: int  # Such that the registers, and the rows of a stack, stay in the first cache.

    @classmethod
    def of(cls, chains: HostArray, operations: Sequence[op.Operation]) -> Self:
        is_narrow = {each.kind for each in operations} <= {op.BOOL, op.FLOAT32}
        row = max(int(each["stride"]) * op.TYPES[each["kind"]].itemsize for each in chains)
        block = min(op.BLOCK // (1 if is_narrow else 2), max(128, _STACKED_BYTES // row & -128))
        registers = 3 + max(each.register for each in operations)
        return cls(chains, op.as_records(operations), registers, block)


def run_chains(plan: Plan, sources: list[int], targets: list[int]) -> set[int]:
    """Run each `CHAIN`, and give the numbers of the targets that failed, which hold anything.

    Each source has two numbers: the address of its values, and that of its `valid` or 0. Each
    target has a third, which says how many values each of its chains has.
    """
    loads, stores = np.array(sources, np.int64), np.array(targets, np.int64)
    registers = np.zeros(plan.registers, _REGISTER)
    memory = np.empty(plan.registers * _ROOM_BYTES + 64, np.uint8)
    if _run(plan.chains, plan.operations, plan.block, loads, stores, registers, memory):
        return set()
    return set(np.flatnonzero(stores[2::3] == _FAILED).tolist())


@kernel
def _run(
    chains: HostArray,
    operations: HostArray,
    block: int,
    loads: HostArray,
    stores: HostArray,
    registers: HostArray,
    memory: HostArray,
) -> bool:
    for number in range(len(registers)):
        registers[number]["room"] = (np.int64(memory.ctypes.data) + 63 & -64) + number * _ROOM_BYTES
    spare = registers[-1]  # Its values are for passing results, and all are valid.
    spare["values"], spare["valid"] = spare["room"], _free_valid(spare)
    _fill(spare["valid"], block, 1)
    longest, is_whole, fetches = 0, True, len(loads) // 2 + len(stores) // 3 > _FOLLOWED
    for at in range(2, len(stores), 3):
        longest = max(longest, stores[at])
    for start in range(0, longest, block):
        for chain in chains:
            target, failed = 3 * chain["target"], False
            count = min(block, stores[target + 2] - start)
            if count <= 0:
                continue
            for at in range(chain["first"], chain["stop"]):
                operation = operations[np.uint64(at)]
                code, place = operation["code"], np.uint64(operation["register"])
                x, y = registers[place], registers[place + np.uint64(1)]
                if code == op.LOAD:
                    _load(operation, x, loads, start, count, spare["valid"], fetches)
                elif code >= op.ALL_VALID:
                    _point(operation, x, start, count, spare["valid"])
                elif code >= op.AND:
                    _on_nulls(operation, x, y, registers[place + np.uint64(2)], spare, count)
                else:
                    failed |= _apply(operation, x, y, spare, count)
            _store(chain, registers[0], stores[target], stores[target + 1], start, count, fetches)
            if failed:
                stores[target + 2], is_whole = _FAILED, False
    return is_whole


@stand_in(_run)
def _decline(stores: HostArray) -> bool:
    stores[2::3] = _FAILED
    return False


@inline
def _width(kind: int) -> int:
    return 1 if kind == op.BOOL else 4 if kind in (op.INT32, op.FLOAT32) else 8


@inline
def _free_values(register: Any) -> Any:
    room = register["room"]
    return room + _VALUES_BYTES if register["values"] == room else room


@inline
def _free_valid(register: Any) -> Any:
    room = register["room"] + 2 * _VALUES_BYTES
    return room + _VALID_BYTES if register["valid"] == room else room


@inline
def _load(
    operation: Any, x: Any, loads: HostArray, start: int, count: int, everywhere: int, fetches: bool
) -> None:
    values, valid = loads[2 * operation["first"]], loads[2 * operation["first"] + 1]
    width = _width(operation["kind"])
    source = values + start * width
    x["values"], x["valid"] = source, valid + start if valid else everywhere
    if fetches:
        _fetch(source + count * width, count * width)
    if operation["kind"] == op.INT32:
        x["values"] = x["room"]
        _copy(array_at(source, (count,), np.int32), array_at(x["room"], (count,), np.int64), 1)


@inline
def _point(operation: Any, x: Any, start: int, count: int, everywhere: int) -> None:
    code, period = operation["code"], operation["second"]
    x["valid"] = _free_valid(x) if code == op.ALL_NULL else everywhere
    if code == op.ALL_NULL:
        _fill(x["valid"], count, 0)
    elif code == op.CONSTANT:
        skipped = start % period * _width(operation["kind"]) if period > 1 else 0
        x["values"] = operation["first"] + skipped


@inline
def _apply(operation: Any, x: Any, y: Any, spare: Any, count: int) -> bool:
    """An operation whose result is null where an operand is. Says whether it failed."""
    code, kind, others = operation["code"], operation["kind"], y["values"]
    if code <= op.GREATER_EQUAL and y["valid"] != spare["valid"]:
        x["valid"] = _both(x["valid"], y["valid"], _free_valid(x), count)
    result, failed = _free_values(x), False
    spares = operation["spares_nulls"] and x["valid"] != spare["valid"]
    out = spare["values"] if spares else _free_valid(x) if code == op.NAN_TO_NULL else result
    if code == op.NOT:
        _negate(x["values"], out, count)
    elif code == op.TO_INTEGERS:
        _copy(flags_at(x["values"], count), array_at(out, (count,), np.int64), 1)
    elif code >= op.TO_FLOAT32:
        failed = blocks.on_integers(operation, x, out, count)
    elif code >= op.LOG:
        failed = blocks.from_floats(code, x, out, count)
    elif op.EQUAL <= code <= op.IS_IN:
        if kind == op.FLOAT32:
            failed = blocks.on_numbers(np.float32, operation, x, others, out, count)
        elif kind == op.FLOAT64:
            failed = blocks.on_numbers(np.float64, operation, x, others, out, count)
        else:
            failed = blocks.on_numbers(np.int64, operation, x, others, out, count)
    elif kind == op.FLOAT32:
        failed = blocks.on_floats(np.float32, operation, x, others, out, count)
    elif kind == op.FLOAT64:
        failed = blocks.on_floats(np.float64, operation, x, others, out, count)
    else:
        failed = blocks.on_pairs(code, x, others, out, count)
    if spares:
        _select(kind, x["valid"], out, x["values"], result, count)
    if code == op.NAN_TO_NULL:
        x["valid"] = out
    elif code not in (op.CHECK_RANGE, op.CHECK_VALID):
        x["values"] = result
    return failed


@subroutine
def _on_nulls(operation: Any, x: Any, y: Any, z: Any, spare: Any, count: int) -> None:
    code, kind, everywhere = operation["code"], operation["kind"], spare["valid"]
    out, valid = _free_values(x), _free_valid(x)
    x_valid, y_valid = flags_at(x["valid"], count), flags_at(y["valid"], count)
    has_nulls, known = x["valid"] != everywhere or y["valid"] != everywhere, flags_at(valid, count)
    if code == op.IS_NULL:
        _negate(x["valid"], out, count)
        has_nulls = False
    elif code == op.ONLY:
        _both(x["valid"], _true(y, spare, count), valid, count)
        out, has_nulls = x["values"], True
    elif code == op.CHOOSE:
        chosen = _true(z, spare, count)
        _select(kind, chosen, x["values"], y["values"], out, count)
        if has_nulls:
            blocks.select(np.uint8, chosen, x["valid"], y["valid"], valid, count)
    elif code >= op.COALESCE:
        if x["valid"] == everywhere:
            return
        _select(kind, x["valid"], x["values"], y["values"], out, count)
        has_nulls = code == op.BLANK or y["valid"] != everywhere
        valid = x["valid"] if code == op.BLANK else valid
        for i in range(count if code == op.COALESCE and has_nulls else 0):
            known[i] = x_valid[i] | y_valid[i]
    else:
        # One false decides "and", and one true decides "or".
        a, b = flags_at(x["values"], count), flags_at(y["values"], count)
        result, flip = flags_at(out, count), np.uint8(code == op.AND)
        for i in range(count):
            result[i] = ((a[i] ^ flip) & x_valid[i] | (b[i] ^ flip) & y_valid[i]) ^ flip
        for i in range(count if has_nulls else 0):
            known[i] = x_valid[i] & y_valid[i] | result[i] ^ flip
    x["values"], x["valid"] = out, valid if has_nulls else everywhere


@inline
def _true(flags: Any, spare: Any, count: int) -> Any:
    if flags["valid"] == spare["valid"]:
        return flags["values"]
    return _both(flags["values"], flags["valid"], spare["values"], count)


@subroutine
def _both(one: int, other: int, out: int, count: int) -> int:
    x, y, result = flags_at(one, count), flags_at(other, count), flags_at(out, count)
    for i in range(count):
        result[i] = x[i] & y[i]
    return out


@subroutine
def _negate(values: int, out: int, count: int) -> None:
    flags, result = flags_at(values, count), flags_at(out, count)
    for i in range(count):
        result[i] = flags[i] ^ 1


@subroutine
def _select(kind: int, flags: int, values: int, others: int, out: int, count: int) -> None:
    if kind == op.BOOL:
        blocks.select(np.uint8, flags, values, others, out, count)
    elif kind == op.FLOAT32:
        blocks.select(np.int32, flags, values, others, out, count)
    else:
        blocks.select(np.int64, flags, values, others, out, count)


@subroutine
def _store(chain: Any, x: Any, out: int, valid: int, start: int, count: int, fetches: bool) -> None:
    kind, stride, values = chain["kind"], chain["stride"], x["values"]
    width, first, size = _width(kind), start * stride + chain["place"], count * stride
    target, wide = out + first * width, array_at(values, (count,), np.int64)
    if fetches:  # Stacked columns each fetch their share of the next block's rows.
        _fetch(target + (stride + chain["place"]) * count * width, count * width)
    if kind == op.BOOL:
        _copy(flags_at(values, count), flags_at(target, size), stride)
    elif kind == op.INT32:
        _copy(wide, array_at(target, (size,), np.int32), stride)
    elif kind == op.FLOAT32:
        _copy(array_at(values, (count,), np.int32), array_at(target, (size,), np.int32), stride)
    else:
        _copy(wide, array_at(target, (size,), np.int64), stride)
    if valid:
        _copy(flags_at(x["valid"], count), flags_at(valid + first, size), stride)


@inline
def _fetch(address: int, size: int) -> None:
    for ahead in range(address, address + size, 64):
        prefetch(ahead)


@inline
def _fill(address: int, count: int, flag: int) -> None:
    flags = flags_at(address, count)
    for i in range(count):
        flags[i] = flag


@inline
def _copy(source: HostArray, target: HostArray, stride: int) -> None:
    for i in range(len(source)):
        target[np.uint64(i * stride)] = source[i]
