"""A workflow in ONNX Runtime, beside `transform` in this release and the last.

python -m benchmarks.exported
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.contenders.release import use_release
from benchmarks.workloads import DENSE, IDS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CASES = {"1 row": (1, False), "500 rows": (500, False), "500 rows, never the same": (500, True)}
"""The rows, and whether requests differ, so that no id stays in the processor's cache."""
ROUNDS, REQUESTS = 3, 200


def fitted():
    """40 columns, of which 27 have a vocabulary of a million 64-bit ids each; and their rows."""
    from merlin.loader import Workflow, ops

    rng, rows = np.random.default_rng(0), 500 * REQUESTS
    known = {name: rng.integers(2**63, size=1_000_000) for name in [*IDS, "history"]}
    columns = {name: rng.choice(known[name], rows) for name in IDS}
    columns |= {name: rng.exponential(10, rows).astype(np.float32) for name in DENSE}
    table = pa.table(columns | {"history": rng.choice(known["history"], (rows, 3)).tolist()})
    dense = DENSE >> ops.FillMissing(0) >> ops.LogOp() >> ops.Normalize() >> ops.Stack("dense")
    return Workflow(dense + ([*known] >> ops.Categorify(known))).fit(table), table


def as_arrays(part):
    history = part["history"].combine_chunks().flatten().to_numpy()
    lists = {"history__values": history, "history__offsets": 3 * np.arange(len(part) + 1)}
    return {name: part[name].to_numpy() for name in DENSE + IDS} | lists


def latencies(answer, table, form):
    """The median milliseconds of CPU time in each case."""
    medians = []
    for rows, differ in CASES.values():
        requests = [form(table[n * rows :][:rows]) for n in range(REQUESTS if differ else 1)]
        seconds = []
        for request in requests * (REQUESTS // len(requests)):
            started = time.process_time()
            answer(request)
            seconds.append(time.process_time() - started)
        medians.append(1e3 * statistics.median(seconds))
    return medians


def transform_latencies():
    """With Python's lists or NumPy's arrays, whichever is the quicker."""
    workflow, table = fitted()
    forms = pa.Table.to_pydict, as_arrays
    return np.min([latencies(workflow.transform, table, form) for form in forms], axis=0).tolist()


def session_of(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options)


def idle_graph(session):
    """The same inputs, and as many outputs, which are copies: no export can be quicker."""
    from onnx import TensorProto, helper

    types = {"tensor(float)": TensorProto.FLOAT, "tensor(int64)": TensorProto.INT64}
    inputs = {each.name: types[each.type] for each in session.get_inputs()}
    copied = list(inputs)[: len(session.get_outputs())]
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"{name}__out"]) for name in copied],
        "idle",
        [helper.make_tensor_value_info(name, kind, [None]) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(f"{name}__out", inputs[name], [None]) for name in copied],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return model.SerializeToString()


def main():
    workflow, table = fitted()
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        workflow.to_onnx(path := os.path.join(folder, "features.onnx"))
        written = time.process_time()
        session = session_of(path)
        print(
            f"{os.path.getsize(path) / 1e6:.0f} MB, written in {written - started:.1f} s and "
            f"loaded in {time.process_time() - written:.1f} s of CPU time"
        )
    found, expected = session.run(None, as_arrays(table[:500])), workflow.transform(table[:500])
    for ours, theirs in zip(found, expected.to_dict().values(), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-5)
    sessions, rounds = [session, session_of(idle_graph(session))], []
    for _ in range(ROUNDS):
        graphs = [latencies(partial(each.run, None), table, as_arrays) for each in sessions]
        rounds.append([*graphs, *map(in_new_process, ("ours", "release"))])
    print("| request | exported | an idle graph | `transform` | the last release | against that |")
    print("|---|--:|--:|--:|--:|--:|")
    for case, times in zip(CASES, np.median(rounds, axis=0).T, strict=True):
        cells = " | ".join(f"{each:.2f} ms" for each in times)
        print(f"| {case} | {cells} | {times[-1] / times[0]:.1f}x |")


def in_new_process(version):
    command = [sys.executable, "-m", "benchmarks.exported", version]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    if sys.argv[1:] == ["release"]:
        use_release()
    if sys.argv[1:]:
        print(json.dumps(transform_latencies()))
    else:
        main()
