"""The ready batches for TorchRec, against those that its own constructors make of Python lists."""

import pickle
import threading

import numpy as np
import pytest

from merlin.loader import Dataset, LoaderBase
from merlin.loader.ops import EmbeddingOperator, Padding

pytestmark = pytest.mark.heavy
ROWS = range(103)
TABLE = {
    "user": np.array(ROWS, np.int32),
    "items": [[row] * (row % 4) for row in ROWS],
    "scores": [[row / 2] * (row % 4) for row in ROWS],
    "price": [row / 4 for row in ROWS],
    "point": np.arange(206).reshape(103, 2),
    "word": [str(row) for row in ROWS],
    "click": [row % 2 for row in ROWS],
}


@pytest.fixture
def torch():
    pytest.importorskip("fbgemm_gpu")
    return pytest.importorskip("torch")


@pytest.fixture
def make(torch):
    from merlin.loader.torch import Loader

    return lambda targets="click", **options: Loader(Dataset(TABLE, targets=targets), 8, **options)


@pytest.mark.parametrize("padding", [None, ["items", "scores"]])
def test_batches_hold_the_loaders_rows(torch, make, padding):
    from torchrec import KeyedJaggedTensor

    from merlin.loader import ColumnSelector

    graph = padding and (padding >> Padding(3, mask=True)) + ColumnSelector(
        ["user", "price", "point", "click"]
    )
    loader = make(shuffle=True, transforms=graph)
    loader.as_torchrec(["items", "user"], ["point", "price"], weights={"items": "scores"})
    for batch, (rows, _) in zip(loader, LoaderBase(TABLE, 8, shuffle=True), strict=True):
        users, items, scores = (rows[name].to_list() for name in ("user", "items", "scores"))
        expected = KeyedJaggedTensor.from_lengths_sync(
            ["items", "user"],
            torch.tensor([item for each in items for item in each] + users),
            torch.tensor([*map(len, items)] + [1] * len(users)),
            torch.tensor([score for each in scores for score in each] + [1] * len(users)),
        )
        for part in ("keys", "stride", "length_per_key"):
            assert getattr(batch.sparse_features, part)() == getattr(expected, part)()
        for part in ("values", "offsets", "weights"):
            assert getattr(batch.sparse_features, part)().equal(getattr(expected, part)())
        assert batch.dense_features.dtype == torch.float32
        assert batch.dense_features.tolist() == [[2 * u, 2 * u + 1, u / 4] for u in users]
        assert batch.labels.tolist() == [user % 2 for user in users]


def test_a_budget_of_tokens_gives_the_same_steps(make):
    options = {"shuffle": True, "max_tokens": {"items": 9}}
    batches = make(**options).as_torchrec(["items"], ["user"])
    for batch, (rows, _) in zip(batches, LoaderBase(TABLE, 8, **options), strict=True):
        assert batch.sparse_features.values().tolist() == rows["items"].values.tolist()
        assert batch.dense_features.ravel().tolist() == rows["user"].to_list()


def test_ids_are_joined_on_the_worker_threads(make, monkeypatch):
    import torchrec

    threads, real = [], torchrec.KeyedJaggedTensor

    def noted(**arguments):
        threads.append(threading.current_thread())
        return real(**arguments)

    monkeypatch.setattr(torchrec, "KeyedJaggedTensor", noted)
    assert len(list(make().as_torchrec("user"))) == len(threads) == 13
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(("targets", "shape"), [([], (8, 0)), (["click", "price"], (8, 2))])
def test_no_labels_or_several_lie_side_by_side(make, targets, shape):
    batch = next(make(targets).as_torchrec("user"))
    assert (batch.labels.shape, batch.dense_features.shape) == (shape, (8, 0))


def test_the_loader_keeps_its_methods(make):
    loader = make().as_torchrec("user")
    next(loader)
    loader.input_schema = loader.input_schema.select_by_name(["user", "click"])
    loader.load_state_dict(loader.state_dict())
    copy = pickle.loads(pickle.dumps(loader)).map(lambda batch: batch.sparse_features.values())
    assert copy.peek().tolist() == next(copy).tolist() == list(range(8, 16))


def test_a_batch_is_what_pipelines_take_and_goes_to_a_device(make):
    from torchrec.streamable import Pipelineable

    batch = next(make(device="meta").as_torchrec("user", "price"))
    assert isinstance(batch, Pipelineable)
    assert batch.labels.is_meta
    assert batch.sparse_features.values().is_meta


@pytest.mark.gpu
def test_pinned_batches_can_be_copied_on_a_side_stream(torch, make):
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    batch = next(make().as_torchrec("user", "price", pin_memory=True))
    assert batch.sparse_features.values().is_pinned()
    moved = batch.to(torch.device("cuda"), non_blocking=True)
    moved.record_stream(torch.cuda.Stream())
    assert moved.labels.tolist() == batch.labels.tolist()


def test_a_rank_that_a_resize_leaves_without_rows_gets_an_empty_batch(torch):
    from merlin.loader.torch import Loader

    first = Loader(TABLE, 102)
    next(first)
    loaders = [Loader(TABLE, 8, global_size=2, global_rank=rank) for rank in range(2)]
    for loader in loaders:
        loader.as_torchrec(["user", "items"], ["point"]).load_state_dict(first.state_dict())
    assert sorted(next(loader).dense_features.shape for loader in loaders) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (["missing"],), "no column 'missing'"),
        ({}, (["price"],), "'price'.*integers"),
        ({}, (["user"], ["items"]), "'items'.*Use Padding"),
        ({}, (["user"], ["word"]), "'word'.*Categorify"),
        ({}, (["word"],), "'word'.*numbers"),
        ({"pad_last": True}, (["user"],), "no place for the mask"),
    ],
)
def test_what_the_batch_cannot_hold_is_named(make, options, arguments, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        next(make(**options).as_torchrec(*arguments))


def test_vectors_of_a_table_in_training_are_refused(torch, make):
    loader = make(transforms=[EmbeddingOperator(torch.nn.Embedding(103, 2), "user")])
    with pytest.raises(ValueError, match=r"'embeddings' comes from a table that is being trained"):
        next(loader.as_torchrec("user", "embeddings"))


def test_a_map_must_come_last(make):
    with pytest.raises(ValueError, match=r"map\(\) after"):
        make().map(print).as_torchrec("user")
