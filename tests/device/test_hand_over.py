"""Batches reach each framework from a device, or on one."""

import io

import numpy as np
import pytest

from merlin.loader import Batch, Dataset, ListColumn, ScalarColumn, ops
from merlin.loader.pipeline.batch_format import Bundle
from merlin.loader.pipeline.transfer import StepTensors, to_device
from tests.device.samples import VECTORS, assert_same, both, has_gpu, on_gpu, read_onto
from tests.loaders.conftest import loader_class

pytestmark = pytest.mark.heavy
COLUMNS = ["id", "price", "flag", "point", "history", "visits", "city", "words"]


@pytest.fixture(params=["torch", "tensorflow", "jax"])
def framework(request):
    return request.param


@pytest.fixture
def host(files):
    return Dataset(files, columns=COLUMNS, targets="label", fill_null=0)


@pytest.fixture
def make(framework, device):
    """A loader of a framework that can reach `device`."""
    if device.name != "cpu":
        on_gpu(framework)
    return loader_class(framework)


@pytest.mark.parametrize("pad_last", [False, True])
def test_a_budget_of_tokens_gives_the_batches_of_the_host(make, device, host, pad_last):
    options = {"transforms": ["id", "history"], "max_tokens": {"history": 50}, "pad_last": pad_last}
    found, expected = (make(data, 30, True, **options) for data in (read_onto(device, host), host))
    assert_same(list(found), list(expected))


@pytest.mark.parametrize("lists", ["flat", "columns"])
@pytest.mark.parametrize("target", [None, "cpu"])
def test_tensors_equal_those_made_on_the_host(make, device, host, lists, target):
    def loader(dataset, table, **options):
        transforms = [
            ops.EmbeddingOperator(table, "history", "near"),
            ops.EmbeddingOperator(VECTORS, "history", "far", combiner="sum"),
        ]
        return make(dataset, 9, True, transforms=transforms, lists=lists, pad_last=True, **options)

    expected = list(loader(host, VECTORS))
    moved = loader(read_onto(device, host), device.put(VECTORS), device=target)
    peeked, found = moved.peek(), list(moved)
    assert_same([peeked, *found], [expected[0], *expected])
    assert type(found[0][1]) is type(expected[0][1])


def test_batches_of_only_empty_lists_arrive(make, device):
    column = ListColumn(device.put(np.array([7], np.int32)), device.put(np.array([0, 0, 0, 1])))
    found = [features["a__values"] for features, _ in make(Dataset({"a": column}), 1)]
    assert_same(found, [np.array(values, np.int32) for values in ([], [], [7])])


@pytest.mark.parametrize("name", ["cuda:99", 99])
def test_a_missing_gpu_is_a_clear_error(framework, host, name):
    with pytest.raises(ValueError, match=r"device.*99"):
        loader_class(framework)(host, 4, device=name)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_data_on_a_gpu_that_the_framework_lacks_is_a_clear_error(framework):
    pytest.importorskip(framework)
    tensors = pytest.importorskip(f"merlin.loader.frameworks.{framework}.tensors")
    with pytest.raises(ValueError, match=r"data is on cuda:99.*device='cpu'"):
        tensors.device_holding("cuda:99")


def test_cuda_without_a_gpu_is_a_clear_error(framework, host):
    if has_gpu(framework):
        pytest.skip("there is a GPU")
    with pytest.raises(ValueError, match=r"device.*'cuda'"):
        loader_class(framework)(host, 4, device="cuda")


def test_a_driver_that_is_missing_stops_no_copy(monkeypatch):
    torch = pytest.importorskip("torch")
    from merlin.loader.frameworks.torch.capture import apart_from_capture

    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(ZeroDivisionError), apart_from_capture(uses_gpu=True):
        _ = 1 / 0


@pytest.mark.parametrize("framework", ["jax"])
def test_jax_narrows_no_id_in_silence(make, device):
    with pytest.raises(OverflowError, match="'id' holds 4294967301"):
        list(make(Dataset({"id": device.put(np.array([5, 2**32 + 5]))}), 2))


@pytest.mark.parametrize("framework", ["tensorflow"])
def test_tensorflow_takes_device_data_as_a_tf_dataset(make, device):
    found, expected = (
        [features["history"].to_list() for features, _ in make(each, 16).to_tf_dataset()]
        for each in reversed(both(device))
    )
    assert found == expected


@pytest.mark.parametrize("framework", ["torch"])
def test_a_torch_step_can_be_saved_and_written_to_beside_others(make, device):
    import torch

    transforms = [ops.EmbeddingOperator(VECTORS, "item")]
    _, moved = both(device, columns=["id", "item", "point"], fill_null=0)
    (first, _), (second, _), *_ = make(moved, 8, transforms=transforms, pad_last=True)
    weight = torch.ones((), requires_grad=True)
    loss = (first["point"] * weight).sum() + (first["embeddings"] * weight).sum()
    second["point"].zero_()
    first["id"].zero_()
    loss.backward()
    assert weight.grad.item() == pytest.approx(loss.item(), rel=1e-5)
    torch.save(first, io.BytesIO())


@pytest.mark.parametrize("framework", ["torch"])
def test_a_table_in_training_is_read_with_ids_from_the_device(make, device):
    import torch

    table = torch.nn.Embedding(50, 3)
    _, moved = both(device, columns=["item"], fill_null=0)
    with make(moved, 8, transforms=[ops.EmbeddingOperator(table, "item")]) as loader:
        next(loader)[0]["embeddings"].sum().backward()
    assert table.weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:0", 0])
def test_host_data_is_delivered_on_the_gpu(framework, host, name):
    on_gpu(framework)
    make = loader_class(framework)
    found = list(make(host, 9, shuffle=True, device=name))
    assert_same(found, list(make(host, 9, shuffle=True, device="cpu")))
    assert any(word in str(found[0][0]["price"].device) for word in ("cuda:0", "GPU:0"))


def test_only_managed_memory_is_copied_before_a_framework_sees_it(strict, monkeypatch):
    plain, managed = (strict.put(np.arange(3)) for _ in range(2))
    kind = lambda array: (13 if array is managed else 1, 0)  # noqa: E731
    monkeypatch.setattr(type(plain), "__dlpack_device__", kind)
    columns = {"plain": ScalarColumn.unchecked(plain), "managed": ScalarColumn.unchecked(managed)}
    sent = []

    class Noted:
        def send(self, inputs):
            sent.extend(each.array for each in inputs)
            return StepTensors([[]] * len(inputs))

    to_device(Noted(), Bundle(Batch.unchecked(columns, 3), range(1), [3], (), [{}]))
    assert sent[0] is plain
    assert sent[1] is not managed
    assert strict.get(sent[1]).tolist() == [0, 1, 2]


@pytest.mark.gpu
def test_managed_arrays_reach_the_framework(framework, gpu):
    on_gpu(framework)
    with gpu.xp.cuda.using_allocator(gpu.xp.cuda.malloc_managed):
        ids = gpu.xp.arange(6, dtype=np.int32)
    features, _ = next(loader_class(framework)(Dataset({"id": ids}), 6))
    assert_same(features["id"], np.arange(6, dtype=np.int32))


@pytest.mark.parametrize("dtype", [*"?bBhHiIqQefd"])
def test_tensorflow_copies_each_type_by_a_kernel_that_stays_on_the_gpu(dtype):
    tf = pytest.importorskip("tensorflow")
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    from merlin.loader.frameworks.tensorflow.tensors import _copy

    tensor = tf.constant(np.array([0, 1, -7]).astype(dtype))
    copy = _copy(tensor)
    assert (copy.dtype, copy.numpy().tolist()) == (tensor.dtype, tensor.numpy().tolist())
    assert not np.shares_memory(memoryview(copy), memoryview(tensor))
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow has no GPU kernels")
    with tf.Graph().as_default():
        operation = _copy(tf.compat.v1.placeholder(tensor.dtype)).op.type
    assert [
        kernel
        for kernel in get_registered_kernels_for_op(operation).kernel
        if kernel.device_type == "GPU"
        and not kernel.host_memory_arg
        and all(tensor.dtype in each.allowed_values.list.type for each in kernel.constraint)
    ]
