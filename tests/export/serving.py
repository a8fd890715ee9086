"""Sends one request to a workflow and to its exported graph."""

import numpy as np
import pyarrow as pa
import pytest

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
_state = runtime.capi.onnxruntime_pybind11_state
FAILURES = _state.Fail, _state.InvalidArgument, _state.RuntimeException


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return runtime.InferenceSession(str(path), options)


def treat_as_wide(monkeypatch):
    """A few small columns then get the nodes of many large ones."""
    monkeypatch.setattr("merlin.loader.export.rows.WIDE", 1)
    monkeypatch.setattr("merlin.loader.export.side_by_side.MANY", 2)
    monkeypatch.setattr("merlin.loader.export.side_by_side.CACHED", 0)


class Exported:
    def __init__(self, workflow, folder, columns=None):
        workflow.to_onnx(path := folder / "workflow.onnx", columns=columns)
        self.workflow, self.columns, self.session = workflow, columns, session_of(path)
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.read = [each for each in workflow.input_schema if self._reads(each.name)]

    def run(self, feeds):
        names = [each.name.removesuffix("__out") for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds), strict=True))

    def answer(self, request):
        """`request` has a list of rows for each column."""
        return self.run({k: v for one in self.read for k, v in flat(one, request).items()})

    def expected(self, request):
        given = {each.name: request[each.name] for each in self.read}
        rows = next((len(each) for each in given.values() if len(each) != 1), 1)
        given = {name: each * rows if len(each) == 1 else each for name, each in given.items()}
        records = [{name: given[name][row] for name in given} for row in range(rows)]
        empty = pa.table(dict.fromkeys(given, pa.nulls(0)))
        return self.workflow.transform(records or empty, self.columns).to_dict()

    def check(self, request):
        assert_same(answer := self.answer(request), self.expected(request))
        return answer

    def _reads(self, name):
        return name in self.inputs or f"{name}__values" in self.inputs


def flat(column, request):
    """As a client in another language would write it. What the nulls hold must not matter."""
    name, items, feeds = column.name, request[column.name], {}
    depth = column.shape.count(None) - 1
    for level in range(depth):
        feeds[f"{name}__offsets{f'_{level}' * bool(level)}"] = np.cumsum([0, *map(len, items)])
        items = [item for row in items for item in row]
    values = np.array(items, object).reshape(len(items), *column.shape[depth + 1 :])
    valid = np.not_equal(values, None)
    if column.dtype.kind != "f" and not valid.all():
        feeds[f"{name}__valid"] = valid
    junk = {"f": np.nan, "O": "b"}.get(column.dtype.kind, 3)
    values[~valid] = junk
    return feeds | {f"{name}__values" if depth else name: values.astype(column.dtype)}


def assert_same(answer, expected):
    assert list(answer) == list(expected)
    for name, theirs in expected.items():
        ours = answer[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if ours.dtype.kind == "f":
            tolerance = 2e-3 if ours.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, name)
