"""Loaders, tables and workflows give on a GPU what they give on the host."""

import pickle

import numpy as np
import pytest

from merlin.loader import Dataset, ListColumn, Workflow, ops
from tests.device.samples import IDS, VECTORS, assert_same, both, on_gpu, read_onto, table
from tests.loaders.conftest import loader_class

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]
COLUMNS = ["id", "item", "price", "flag", "point", "history", "dwell", "city", "words"]
NULLS = {"item": 7, "history": 0, "dwell": 0}


@pytest.fixture(params=["torch", "tensorflow", "jax"])
def make(request):
    on_gpu(request.param)
    return loader_class(request.param)


@pytest.fixture
def host(files):
    return Dataset(files, columns=COLUMNS, targets="label", fill_null=NULLS)


@pytest.fixture(params=["host", "cupy"])
def move(request):
    if request.param == "host":
        return lambda dataset: dataset
    gpu = request.getfixturevalue("gpu")
    return lambda dataset: read_onto(gpu, dataset)


def plain(step):
    """With PyTorch's nested tensors as list columns."""
    features, targets = step
    for name, each in features.items():
        if getattr(each, "is_nested", False):
            features[name] = ListColumn(each.values().cpu().numpy(), each.offsets().cpu().numpy())
    return features, targets


@pytest.mark.parametrize(
    "options",
    [
        {"lists": "flat"},
        {"lists": "columns", "pad_last": True},
        {"lists": "native", "drop_last": True},
        {"transforms": [ops.Padding(4, mask=True)], "global_size": 2, "global_rank": 1},
        {"max_tokens": {"history": 90}},
    ],
    ids=["flat", "columns", "native", "padded", "tokens"],
)
def test_every_form_of_batch_is_the_hosts(make, host, move, options):
    if options.get("lists") == "native" and "tensorflow" in make.__module__:
        pytest.skip("ragged tensors are not compared here")
    found = list(make(move(host), 37, True, device="cuda", **options))
    for name in "price", "flag", "point":
        assert any(word in str(found[0][0][name].device) for word in ("cuda:0", "GPU:0"))
    expected = make(host, 37, True, device="cpu", **options)
    assert_same([*map(plain, found)], [*map(plain, expected)])


def test_every_type_of_number_arrives(make, move):
    rows = Dataset({code: np.arange(7).astype(code) for code in "?bBhHiIqQefd"})
    assert_same(list(make(move(rows), 3, device="cuda")), list(make(rows, 3, device="cpu")))


def test_a_state_or_a_pickle_resumes_on_either_side(make, host, move):
    expected = list(make(host, 37, True, device="cpu").epochs(2))
    loaders = [make(move(host), 37, True, device="cuda"), make(host, 37, True, device="cpu")]
    found = []
    for turn in range(len(expected) // 2):
        this, other = loaders[turn % 2], loaders[1 - turn % 2]
        found += [next(this, None) or next(this) for _ in range(2)]
        other.load_state_dict(this.state_dict())
        this.stop()
    assert_same(found, expected)
    copy = pickle.loads(pickle.dumps(make(move(host), 37, True, device="cuda")))
    assert_same(list(copy.epochs(2)), expected)


def test_batches_that_are_kept_outlast_the_loaders_memory(make, move):
    rows = Dataset({"id": np.arange(1 << 21, dtype=np.int32)})
    options = {"shuffle": True, "buffer_size": "2MB"}
    found = list(make(move(rows), 1 << 14, device="cuda", **options))
    assert_same(found, list(make(rows, 1 << 14, device="cpu", **options)))


def test_a_workflow_learns_and_does_on_the_gpu_what_it_does_on_the_host(make, gpu, tmp_path):
    def workflow():
        numbers = ["price", "point"] >> ops.FillMedian() >> ops.LogOp() >> ops.Normalize()
        return Workflow(numbers + (["item", "history"] >> ops.Categorify()) + ["label"])

    host, moved = both(gpu, columns=["price", "point", "item", "history"])
    expected = list(make(host, 37, transforms=workflow().fit(host), device="cpu"))
    workflow().fit(moved).save(tmp_path / "workflow")
    fitted = Workflow.load(tmp_path / "workflow")
    assert_same(list(make(moved, 37, transforms=fitted)), expected)
    assert_same(list(make(fitted.transform(moved), 37)), expected)


def test_data_on_the_gpu_is_written_as_that_on_the_host(gpu, tmp_path):
    for name, dataset in zip("ab", both(gpu), strict=True):
        dataset.to_parquet(tmp_path / name)
    found, expected = (list(loader_class("numpy")(Dataset(tmp_path / name), 99)) for name in "ba")
    assert_same(found, expected)


@pytest.mark.parametrize("library", ["torch", "jax", "cupy"])
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_table_on_the_gpu_gives_the_vectors_of_one_on_the_host(
    make, host, request, library, target
):
    def batches(vectors, device):
        options = {"id_lookup_table": IDS, "unknown_value": 2}
        transforms = [
            ops.EmbeddingOperator(vectors, "item", "one", **options),
            ops.EmbeddingOperator(vectors, "history", "each", **options),
            ops.EmbeddingOperator(vectors, "history", "mean", combiner="mean", **options),
        ]
        return list(make(host, 99, transforms=transforms, device=device))

    vectors = VECTORS[: len(IDS)]
    if library == "cupy":
        moved = request.getfixturevalue("gpu").put(vectors)
    elif library == "torch":
        moved = on_gpu("torch").tensor(vectors, device="cuda")
    else:
        moved = on_gpu("jax").numpy.asarray(vectors)
    assert_same(batches(moved, target), batches(vectors, "cpu"))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_torch_table_learns_on_the_gpu_as_on_the_host(torch, host, move, sparse):
    def trained(dataset, device):
        vectors = torch.tensor(VECTORS, device=device)
        module = torch.nn.Embedding.from_pretrained(vectors, freeze=False, sparse=sparse)
        transforms = [
            ops.EmbeddingOperator(module, "item", "one"),
            ops.EmbeddingOperator(module, "history", "bag", combiner="sqrtn"),
        ]
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for features, _ in loader_class("torch")(dataset, 37, transforms=transforms, device=device):
            optimizer.zero_grad()
            (features["one"] - features["bag"]).square().mean().backward()
            optimizer.step()
        return module.weight

    assert_same(trained(move(host), "cuda"), trained(host, "cpu"))


def test_a_gpu_loader_in_a_dataloader_worker_is_an_error(torch):
    torch.cuda.init()
    loader = loader_class("torch")(table(9).select(["id"]), 3, device="cuda")
    with pytest.raises(RuntimeError, match="CUDA"):
        list(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=1, timeout=30))


def test_jax_puts_batches_on_its_gpu_by_default_or_by_a_sharding(jax, files):
    rows, make = Dataset(files, columns=["id", "point"]), loader_class("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    for device in None, sharding:
        found = list(make(rows, 32, pad_last=True, device=device))
        assert {each.platform for each in found[0][0]["id"].devices()} == {"gpu"}
        assert_same(found, list(make(rows, 32, pad_last=True, device="cpu")))
