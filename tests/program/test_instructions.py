"""Every elementwise instruction, for every type, on every runner, against NumPy and Python."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from merlin.loader import Batch, ColumnSchema, ListColumn, ScalarColumn
from merlin.loader.columns.backends import backend_of, backend_on
from merlin.loader.columns.leaves import all_offsets, leaf, valid_values
from merlin.loader.program import Emit, Program, Value, codes, numbers, text
from merlin.loader.program.elementwise import Elementwise
from merlin.loader.program.evaluation import Evaluation
from merlin.loader.program.fusion import Fused, fuse
from merlin.loader.program.runner import Runner
from merlin.loader.program.stacking import StackColumns
from merlin.loader.tables.index import IdIndex

TYPES = [np.dtype(each) for each in "?bhilBHILefd"]
INT64, SIZE, OFFSETS = np.dtype("i8"), 300, np.array([0, 0, 1, 130, 130, 300])
IDS, BOUNDARIES = [5, 0, 100, 3], [1, 3, 3, 50]


class Case(NamedTuple):
    instruction: Elementwise
    kinds: str
    expected: Callable  # Of Python numbers. It raises ArithmeticError for a fault.
    constants: tuple = ()
    operands: int = 1
    ulps: int = 0


def in_type(dtype, number):
    """What `Convert` gives."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            result = np.array(number).astype(dtype).item()
        if math.isinf(result) and not math.isinf(number):
            raise ArithmeticError
        return result
    if math.isnan(number):
        raise ArithmeticError
    if dtype.kind == "b":
        return bool(number)
    if not np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max:
        raise ArithmeticError
    return int(number)


def arithmetic(function, dtype):
    def expected(x, y):
        with np.errstate(all="ignore"):
            result = function(dtype.type(x), dtype.type(y))
        if np.isfinite([x, y]).all() and not np.isfinite(result):
            raise ArithmeticError
        return result

    return expected


def logarithm(x):
    if x <= -1:
        raise ArithmeticError
    return math.log1p(x)


def checked(x, low, high):
    if not low <= x <= high:
        raise ArithmeticError
    return x


def splitmix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def bucket(x, boundaries):
    return None if math.isnan(x) else bisect.bisect_right(boundaries, x)


def code(skipped):
    free = [each for each in range(2, 200) if each not in skipped]
    return lambda row: 1 if row < 0 else free[row]


def cases(dtype):
    for kind in numbers.Add, numbers.Subtract, numbers.Multiply, numbers.Divide:
        expected = arithmetic(getattr(np, kind.__name__.lower()), dtype)
        yield Case(kind(), "f", expected, (0.7,))
        yield Case(kind(), "f", expected, operands=2)
    yield Case(numbers.Log1p(), "f", logarithm, ulps=2)
    yield Case(numbers.Clamp(), "iuf", lambda x, a, b: a if x < a else b if x > b else x, (0, 50))
    yield Case(numbers.Fill(blank=1), "biuf", lambda x: 1 if math.isnan(x) else x)
    for other in TYPES:
        yield Case(numbers.Convert(other), "biuf", lambda x, other=other: in_type(other, x))
    yield Case(numbers.Convert(np.dtype("f8"), blank=np.nan), "biu", float)
    yield Case(numbers.CheckRange("which is outside"), "iu", checked, (1, 100))
    for count in 1, 7, 2**47 + 1, 2**63:
        yield Case(codes.Hash(count, blank=-1), "iu", lambda x, count=count: splitmix(x) % count)
    for boundaries in BOUNDARIES, list(range(100)):
        yield Case(codes.Bucket(np.dtype("i2"), blank=999), "iuf", bucket, (boundaries,))
    find = codes.Find(IdIndex(IDS, "ids"), blank=-2)
    yield Case(find, "iu", lambda x: IDS.index(x) if x in IDS else -1)
    for skipped in (), (4, 5):
        if dtype == INT64:
            yield Case(codes.Code(2, 1, skipped, np.dtype("i4"), blank=0), "i", code(skipped))


def samples(dtype, case):
    """Common values, and those at the edges of this type and of others."""
    if isinstance(case.instruction, codes.Code):
        return np.arange(-2, 50)
    powers = [sign * 2**bits for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1)]
    edges = [*powers, *(each - 1 for each in powers)]
    whole = [*range(-2, 7), 50, 51, 100, 101, *edges]
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([each for each in whole if low <= each <= high], dtype)
    rare = [0.7, -0.5, -0.0, 2.5, 1e-30, np.finfo(dtype).max, np.inf, -np.inf, np.nan]
    with np.errstate(over="ignore"):
        return np.array([*map(float, whole), *rare]).astype(dtype)


def outcomes(case, operands, dtype):
    """For each place: the result, None for a null, or ArithmeticError."""
    constants = [np.array(each, dtype).tolist() for each in case.constants]
    for values in zip(*(each.tolist() for each in operands), strict=True):
        try:
            yield case.expected(*values, *constants)
        except ArithmeticError:
            yield ArithmeticError


def program_of(case, dtype, shape):
    inputs = {n: Value(ColumnSchema(n, dtype=dtype, shape=shape)) for n in "xy"[: case.operands]}
    result = (emit := Emit())(case.instruction, *inputs.values(), *case.constants)
    return Program(inputs, tuple(emit.steps), {"z": result})


def step_by_step(program, columns):
    evaluation = Evaluation.of(Batch({}), program.inputs.values(), columns)
    for step in program.steps:
        evaluation.run(step)
    return evaluation.batch(program.outputs)["z"]


def fused(program, columns):
    return Runner(program).run(Batch(dict(zip(program.inputs, columns, strict=True))))["z"]


@pytest.fixture(params=["steps", "fused", "strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param in ("steps", "fused"):
        return step_by_step if request.param == "steps" else fused
    backend = backend_on(request.getfixturevalue(request.param))

    def on_device(program, columns):
        result = fused(program, [backend.move(column) for column in columns])
        assert backend_of(result) == backend
        return result.cpu()

    on_device.lacks_float16 = request.param == "strict"
    on_device.flushes_subnormals = request.param == "gpu"  # CuPy compiles with -ftz=true.
    return on_device


FORMS = {
    (None,): lambda values, valid: ScalarColumn(values, valid),
    (None, None): lambda values, valid: ListColumn(values, OFFSETS, valid),
    (None, 3): lambda values, valid: ScalarColumn(
        values.reshape(-1, 3), None if valid is None else valid[::3]
    ),
}


def check(case, dtype, run, shape, rng, has_nulls):
    result_type = case.instruction.result_type(dtype)
    operands = [rng.choice(samples(dtype, case), SIZE) for _ in range(case.operands)]
    found = list(outcomes(case, operands, dtype))
    is_fault = np.array([each is ArithmeticError for each in found])
    program = program_of(case, dtype, shape)
    if is_fault.any():
        with pytest.raises(ValueError, match="Column 'x' has the value") as caught:
            run(program, [FORMS[shape](each, None) for each in operands])
        assert f"value {operands[0][is_fault][0]}," in str(caught.value)
    masks = [rng.random(SIZE // 3).repeat(3) < 0.8 if has_nulls else None for _ in operands]
    if has_nulls:  # A null is no fault, whatever it holds.
        masks[0] &= ~is_fault.reshape(-1, 3).any(axis=1).repeat(3)
    else:
        good = rng.choice(np.flatnonzero(~is_fault), SIZE)
        operands, found = [each[good] for each in operands], [found[at] for at in good]
    given = [FORMS[shape](each.copy(), mask) for each, mask in zip(operands, masks, strict=True)]
    result = run(program, given)

    valid = np.all([[each is not None for each in found], *masks[: has_nulls * 2]], axis=0)
    held = case.instruction.blank
    for at in np.flatnonzero(~valid):
        if held is not None:
            found[at] = held
        elif result_type == dtype:
            found[at] = operands[0][at]
        elif found[at] is ArithmeticError:
            found[at] = 0
    values, expected = leaf(result).values.ravel(), np.array(found, result_type)
    assert (result.dtype, result.shape) == (result_type, given[0].shape)
    assert [each.tolist() for each in all_offsets(result)] == [OFFSETS.tolist()] * (
        None in shape[1:]
    )
    is_valid = np.ones(SIZE, bool) if valid_values(result) is None else valid_values(result).ravel()
    assert is_valid.tolist() == (valid | isinstance(case.instruction, numbers.Fill)).tolist()
    if getattr(run, "flushes_subnormals", False) and result_type == np.float32:
        values, expected = (
            np.where(abs(each) < np.finfo(result_type).tiny, np.copysign(0, each), each)
            for each in (values, expected)
        )
    if case.ulps:
        np.testing.assert_allclose(values, expected, case.ulps * np.finfo(dtype).eps)
    else:
        assert repr(values.tolist()) == repr(expected.tolist())  # Tells -0.0 from 0.0.
    assert leaf(given[0]).values.tobytes() == operands[0].tobytes()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_instruction_gives_numpys_values_and_faults(run, dtype):
    rng, lacks_float16 = np.random.default_rng(0), getattr(run, "lacks_float16", False)
    if lacks_float16 and dtype == np.float16:
        pytest.skip("the array API has no float16")
    for case in (each for each in cases(dtype) if dtype.kind in each.kinds):
        if lacks_float16 and case.instruction.result_type(dtype) == np.float16:
            continue
        for shape, has_nulls in zip([(None,), *FORMS], [False, True, True, True], strict=True):
            try:
                check(case, dtype, run, shape, rng, has_nulls)
            except AssertionError as error:
                error.add_note(f"In {case.instruction} on {shape}, with nulls: {has_nulls}.")
                raise


def test_no_instruction_is_left_out():
    defined = (each for module in (numbers, codes) for each in vars(module).values())
    kinds = {each for each in defined if isinstance(each, type) and issubclass(each, Elementwise)}
    public = {each for each in kinds if not each.__name__.startswith("_")} - {Elementwise}
    assert public == {type(case.instruction) for case in cases(INT64)}


@pytest.mark.parametrize("dtype", ["i4", "i8", "f4"])
def test_the_kernel_computes_the_common_cases_itself(dtype, monkeypatch):
    """Otherwise the fused runner would pass the test above by declining everything."""
    dtype, left = np.dtype(dtype), []
    monkeypatch.delattr(Elementwise, "evaluate")
    for case in (each for each in cases(dtype) if dtype.kind in each.kinds):
        program = program_of(case, dtype, (None,))
        if isinstance(fuse(program).steps[0].instruction, Fused):
            column = ScalarColumn(np.array([1, 5, 3], dtype), [True, True, False])
            assert fused(program, [column] * case.operands).dtype == program.outputs["z"].dtype
        else:
            left.append(case.instruction)
    for each in left:
        is_rare = getattr(each, "skipped", None) or getattr(each, "buckets", 0) == 2**63
        assert is_rare or each.dtype.name in ("bool", "uint64", "float16")


@pytest.mark.parametrize("dtype", [each for each in TYPES if each != np.float16], ids=str)
@pytest.mark.parametrize("shape", FORMS, ids=str)
def test_stacking_is_numpys(run, dtype, shape):
    rng = np.random.default_rng(0)
    parts = [rng.integers(2, size=SIZE).astype(dtype) for _ in "xy"]
    columns = [FORMS[shape](parts[0], None), FORMS[shape](parts[1], parts[0].astype(bool))]
    inputs = {name: Value(ColumnSchema(name, dtype=dtype, shape=shape)) for name in "xy"}
    stacked = ColumnSchema("z", dtype=dtype, shape=(*shape, 2))
    (result,) = (emit := Emit()).step(StackColumns(), inputs.values(), [stacked])
    found = run(Program(inputs, tuple(emit.steps), {"z": result}), columns)
    expected = np.stack([leaf(each).values for each in columns], axis=-1)
    assert (found.dtype, leaf(found).values.tolist()) == (dtype, expected.tolist())
    assert valid_values(found)[..., 0].all()
    assert valid_values(found)[..., 1].tolist() == valid_values(columns[1]).tolist()


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (text.FillText(blank="?"), ["100", "?", "7"]),
        (text.ConvertText(np.dtype("f4"), blank=np.nan), [100, np.nan, 7]),
        (codes.Find(IdIndex(["7", "x"], "ids"), blank=-2), [-1, -2, 0]),
    ],
    ids=["fill", "parse", "find"],
)
@pytest.mark.parametrize("runner", [step_by_step, fused])
def test_text_is_worked_on_by_the_host(instruction, expected, runner):
    program = program_of(Case(instruction, "O", None), np.dtype(object), (None, None))
    result = runner(program, [Batch({"x": [["100"], [], [None, "7"]]})["x"]])
    np.testing.assert_equal(result.to_list(), [expected[:1], [], expected[1:]])


def test_operands_must_have_the_same_lists(run):
    program = program_of(Case(numbers.Add(), "f", None, operands=2), np.dtype("f4"), (None, None))
    columns = [ListColumn(np.ones(3, "f4"), offsets) for offsets in ([0, 1, 3], [0, 2, 3])]
    with pytest.raises(ValueError, match="'x' and 'y' differ in length"):
        run(program, columns)


def test_operands_that_do_not_suit_are_refused_as_the_step_is_written():
    x, y = (Value(ColumnSchema(name, dtype=kind)) for name, kind in [("x", "f4"), ("y", "i8")])
    with pytest.raises(TypeError, match="one type and shape"):
        Emit()(numbers.Add(), x, y)
    with pytest.raises(TypeError, match="takes floats, not int64"):
        Emit()(numbers.Add(), y, 1)
