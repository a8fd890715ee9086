"""PyTorch's batches are copied beside the caller's streams and graphs, and disturb neither."""

import contextlib
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from merlin.loader import Dataset, ops
from tests.loaders.conftest import loader_class

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]
ROWS, BATCH = 1 << 22, 1 << 14
SUMS = np.arange(ROWS).reshape(-1, BATCH).sum(1).tolist()


@pytest.fixture(params=["host", "cupy"])
def put(request):
    return np.asarray if request.param == "host" else request.getfixturevalue("gpu").put


def counting(put=np.asarray, **options):
    """A small buffer, so that memory is used again many times."""
    rows = Dataset({"id": put(np.arange(ROWS))})
    return loader_class("torch")(rows, BATCH, device="cuda", buffer_size="4MB", **options)


@pytest.mark.parametrize("streams", [0, 1, 3])
def test_a_slow_stream_reads_each_batch_before_its_memory_is_used_again(torch, put, streams):
    turns, sums = [torch.cuda.Stream() for _ in range(streams)] or [None], []
    with counting(put) as loader:
        for step in range(len(SUMS)):
            with torch.cuda.stream(turns[step % len(turns)]):
                features, _ = next(loader)
                torch.cuda._sleep(2_000_000)
                sums.append(features["id"].sum())
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == SUMS


def test_a_slow_stream_reads_torchrecs_batches_too(torch):
    pytest.importorskip("torchrec")
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in counting().as_torchrec(["id"]):
            torch.cuda._sleep(10_000_000)
            sums.append(batch.sparse_features.values().sum())
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == SUMS


def test_no_batch_is_read_before_a_slow_copy_has_ended(torch):
    from merlin.loader.frameworks.torch.tensors import _side_stream

    def delay(batch):
        with torch.cuda.stream(_side_stream(torch.device("cuda", 0))):
            torch.cuda._sleep(2_000_000)
        return batch

    sums = [features["id"].sum() for features, _ in counting(transforms=[delay])]
    assert [int(each) for each in sums] == SUMS


@pytest.mark.parametrize("source", ["host", "cupy", "table"])
def test_a_cuda_graph_can_be_captured_while_the_loader_works(torch, request, source):
    """The threads wait for a capture to begin. The captures use all of PyTorch's streams."""
    put = np.asarray if source == "host" else request.getfixturevalue("gpu").put
    capturing = threading.Event()

    def held(batch):
        capturing.wait(0.02)
        return batch

    transforms, mode = [held], "global" if source == "host" else "thread_local"
    if source == "table":
        transforms, put = [held, ops.EmbeddingOperator(put(np.ones((ROWS, 1))), "id")], np.asarray
    with counting(put, transforms=transforms, num_threads=1) as loader:
        for expected in SUMS[:70]:
            ids, graph = next(loader)[0]["id"], torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode=mode):
                capturing.set()
                time.sleep(0.005)
                total = ids.sum()
                capturing.clear()
            graph.replay()
            assert int(total) == expected


def test_a_column_that_is_kept_holds_no_other_on_the_gpu(torch):
    columns = {str(number): np.arange(1 << 18) for number in range(16)}
    before = torch.cuda.memory_allocated()
    kept = [each["0"] for each, _ in loader_class("torch")(columns, 1 << 12, device="cuda")]
    assert torch.cat(kept).tolist() == list(range(1 << 18))
    assert torch.cuda.memory_allocated() - before < 2 * columns["0"].nbytes


def test_epochs_and_loops_that_are_left_early_hold_no_memory(torch):
    before, loader = torch.cuda.memory_allocated(), counting(shuffle=True)
    for _ in range(3):
        assert sum(int(features["id"].sum()) for features, _ in loader) == sum(SUMS)
    for _ in range(3):
        next(iter(loader))
    loader.stop()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("mode", ["inference", "default device"])
def test_the_callers_modes_change_no_batch(torch, mode):
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode() if mode == "inference" else torch.device("cuda"))
        loader = stack.enter_context(counting())
        assert int(loader.peek()[0]["id"].sum()) == SUMS[0]
        assert [int(features["id"].sum()) for features, _ in loader] == SUMS


def test_torch_takes_data_from_another_gpu(torch, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there are fewer than two GPUs")
    rows = Dataset({"id": gpu.put(np.arange(8))})
    found = next(loader_class("torch")(rows, 8, device="cuda:0"))[0]["id"]
    assert (found.device.index, found.tolist()) == (0, list(range(8)))


def test_the_default_device_starts_no_cuda_context(torch):
    script = (
        "import torch; from merlin.loader.torch import Loader; "
        "list(Loader({'id': [1, 2]}, 1)); assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
