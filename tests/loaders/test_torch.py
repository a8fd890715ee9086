"""The PyTorch loader under Lightning, in a `DataLoader` and with TorchRec."""

import os

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.ops import Categorify, EmbeddingOperator, NextItem, Padding
from tests.loaders.data import ROWS, column_rows, ids, ids_by_step, rows_of

pytestmark = pytest.mark.heavy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_native_lists_are_jagged_tensors(torch, torch_loader, data):
    history = torch_loader(data, 3, lists="native").peek()[0]["history"]
    assert history.layout == torch.jagged
    assert history.to_padded_tensor(0).tolist() == [[0, 0], [1, 0], [2, 2]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_native_lists_of_the_same_lengths_can_be_combined(torch_loader, shuffle):
    items = [[row] * (row % 4) for row in range(11)]
    rows = {"item": items, "price": [[0.5] * len(each) for each in items], "other": items[::-1]}
    vectors = [EmbeddingOperator(np.ones((11, 2), np.float32), "item", "vectors")]
    for x, _ in torch_loader(rows, 3, shuffle, transforms=vectors, lists="native"):
        assert rows_of(x["item"] * x["price"]) == [
            [one / 2 for one in row] for row in rows_of(x["item"])
        ]
        assert rows_of(x["vectors"].sum(2) * x["price"] * x["item"]) == rows_of(x["item"])
    assert rows_of(next(torch_loader(rows, 11, lists="native"))[0]["other"]) == items[::-1]


def test_native_inputs_can_be_combined_with_their_next_items(torch_loader):
    graph = ["seen"] >> NextItem("next")
    x, following = next(
        torch_loader({"seen": [[1, 2, 4], [5, 9]]}, 2, transforms=graph, lists="native")
    )
    assert rows_of(following - x["seen"]) == [[1, 2], [4]]


def test_tensors_go_to_the_device(torch_loader, data):
    features, label = torch_loader(data, 3, device="meta").peek()
    assert {tensor.device.type for tensor in [label, *features.values()]} == {"meta"}


@pytest.mark.filterwarnings("ignore:This loader is running in DataLoader workers")
@pytest.mark.parametrize("lists", ["flat", "columns", "native"])
def test_dataloader_workers_give_the_loaders_own_steps(torch, torch_loader, data, lists):
    loader, reference = (torch_loader(data, 4, shuffle=True, lists=lists) for _ in range(2))
    workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    for epoch in range(2):
        loader.set_epoch(epoch)
        steps = list(workers)
        assert ids_by_step(steps) == ids_by_step(reference)
    histories = [row for features, _ in steps for row in column_rows(features, "history")]
    assert histories == [[row] * (row % 4) for row in ids(steps)]
    assert len(workers) == 6


@pytest.mark.filterwarnings("ignore:This loader is running in DataLoader workers")
def test_dataloader_workers_keep_the_order_across_epochs(torch, torch_loader, data):
    loader, reference = (torch_loader(data, 5, shuffle=True).epochs(3) for _ in range(2))
    workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    assert ids_by_step(workers) == ids_by_step(reference)


@pytest.mark.filterwarnings("ignore:This loader is running in DataLoader workers")
@pytest.mark.parametrize("start", [lambda loader: loader.set_epoch(0), next])
def test_dataloader_workers_go_on_from_the_seed_that_was_drawn(torch, torch_loader, data, start):
    loader = torch_loader(data, 5, shuffle=True, seed_fn=os.getpid)
    start(loader)
    workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    first, second = ([row for step in ids_by_step(workers) for row in step] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(ROWS))


@pytest.mark.filterwarnings("error:This loader is running in DataLoader workers")
def test_dataloader_workers_warn(torch, torch_loader, data):
    with pytest.raises(UserWarning, match="own threads are faster"):
        list(torch.utils.data.DataLoader(torch_loader(data, 4), batch_size=None, num_workers=1))


@pytest.fixture
def lightning_fit(torch, tmp_path):
    """Trains, and returns the ids of each epoch of training and of validation."""
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.trained, self.validated = {}, {}

        def training_step(self, step):
            self.trained.setdefault(self.current_epoch, []).extend(ids([step]))
            return (self.weight * step[0]["price"] - step[1]).square().mean()

        def validation_step(self, step):
            if not self.trainer.sanity_checking:
                self.validated.setdefault(self.current_epoch, []).extend(ids([step]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    def fit(*loaders, save_every=None, resume=None, **options):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=save_every, save_top_k=-1
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            logger=False,
            callbacks=[saver],
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        model = Model()
        trainer.fit(model, *loaders, ckpt_path=resume and tmp_path / f"step={resume}.ckpt")
        return list(model.trained.values()), list(model.validated.values())

    return fit


def test_lightning_trains_and_validates_on_whole_epochs(lightning_fit, torch_loader, data):
    loader, reference = (torch_loader(data, 4, shuffle=True) for _ in range(2))
    trained, validated = lightning_fit(loader, torch_loader(data, 5), max_epochs=3)
    assert trained == [ids(reference) for _ in range(3)]
    assert validated == [list(range(ROWS))] * 3


@pytest.mark.filterwarnings("ignore:This loader is running in DataLoader workers")
def test_lightning_over_workers_has_new_rows_each_epoch(torch, lightning_fit, torch_loader, data):
    loader, reference = (torch_loader(data, 4, shuffle=True, drop_last=True) for _ in range(2))
    workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    assert lightning_fit(workers, max_epochs=3)[0] == [ids(reference) for _ in range(3)]


@pytest.mark.parametrize(("save_every", "step"), [(None, 6), (4, 8)])
def test_lightning_resumes_from_its_checkpoints(
    lightning_fit, torch_loader, data, save_every, step
):
    whole, _ = lightning_fit(torch_loader(data, 4, True), max_epochs=3, save_every=save_every)
    rest, _ = lightning_fit(torch_loader(data, 4, True), max_epochs=3, resume=step)
    assert rest == [whole[1][4 * (step - 6) :], whole[2]]


@pytest.fixture
def to_keyed(torch_loader):
    pytest.importorskip("torchrec")
    from merlin.loader.torch import to_keyed_jagged_tensor

    return to_keyed_jagged_tensor


BAGS = pa.table(
    {
        "user": pa.array([4, 5, 6], pa.int8()),
        "items": [[1, 2], [], [3]],
        "scores": [[0.5, 2.0], [], [3.0]],
        "nested": [[[1]], [], []],
        "word": ["a", "b", "c"],
    }
)


@pytest.mark.parametrize("lists", ["flat", "columns", "native", "padded"])
def test_torchrec_pools_the_keyed_jagged_tensor(torch, torch_loader, to_keyed, lists):
    import torchrec

    options = {"transforms": [Padding(3, mask=True)]} if lists == "padded" else {"lists": lists}
    features, _ = next(torch_loader(BAGS.select(["user", "items", "scores"]), 3, **options))
    keyed = to_keyed(features, ["items", "user"], weights={"items": "scores"})
    assert keyed.lengths().tolist() == [2, 0, 1, 1, 1, 1]
    config = torchrec.EmbeddingBagConfig(8, 2, name="table", feature_names=["items", "user"])
    bags = torchrec.EmbeddingBagCollection([config], is_weighted=True)
    pooled, table = bags(keyed), bags.embedding_bags["table"].weight
    expected = torch.stack([0.5 * table[1] + 2 * table[2], torch.zeros(2), 3 * table[3]])
    torch.testing.assert_close(pooled["items"], expected)
    torch.testing.assert_close(pooled["user"], table[4:7])
    assert to_keyed(features, ["items"]).weights_or_none() is None


@pytest.mark.parametrize("lists", ["flat", "native", "columns"])
def test_torchrec_gets_neither_padding_nor_nulls(torch_loader, to_keyed, lists):
    rows = {"padded": [[2], [0, 3]] * 2, "one": [None, "a"] * 2, "bag": [["b", None], []] * 2}
    rows |= {"time": [[0.5], [1.0, 2.0]] * 2, "y": [0.0] * 4}
    graph = (["padded", "time"] >> Padding(4)) + (["one", "bag"] >> Categorify(["a", "b"])) + ["y"]
    loader = torch_loader(Dataset(rows, targets="y"), 2, transforms=graph, lists=lists)
    keys, weights = ["padded", "one", "bag"], {"padded": "time"}
    with pytest.raises(ValueError, match=r"'padded'.*mask=True"):
        to_keyed({"padded": loader.peek()[0]["padded"].clone()}, ["padded"])
    found = [to_keyed(features, keys, weights) for features, _ in loader]
    found += [batch.sparse_features for batch in loader.as_torchrec(keys, weights=weights)]
    assert len(found) == 4
    for keyed in found:
        assert keyed.lengths().tolist() == [1, 2, 0, 1, 1, 0]
        assert keyed.values().tolist() == [2, 0, 3, 1, 2]
        assert keyed.weights().tolist() == [0.5, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("keys", "weights", "message"),
    [
        ([], None, "at least one"),
        (["missing"], None, "no column 'missing'"),
        (["scores"], None, "'scores'.*integers"),
        (["nested"], None, "'nested'.*one list"),
        (["word"], None, "'word'.*numbers"),
        (["user"], {"user": "scores"}, "one weight for each id"),
        (["user"], {"items": "scores"}, "not among the keys"),
    ],
)
def test_columns_that_torchrec_cannot_take_are_named(
    torch_loader, to_keyed, keys, weights, message
):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        to_keyed(next(torch_loader(BAGS, 3))[0], keys, weights)
