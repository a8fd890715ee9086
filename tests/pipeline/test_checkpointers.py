"""The state through PyTorch's and Lightning's own checkpointing."""

import pytest

from tests.pipeline.support import numbered

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

STEPS = 6


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def make(torch):
    from merlin.loader.torch import Loader

    return lambda batch_size=4, **options: Loader(numbered(23), batch_size, True, **options)


def ids(steps):
    return [features["id"].tolist() for features, _ in steps]


def through_torch_save(torch, saved, fresh, folder):
    torch.save({"loader": saved.state_dict()}, folder / "state.pt")
    fresh.load_state_dict(torch.load(folder / "state.pt", weights_only=True)["loader"])


def through_distributed_checkpoint(torch, saved, fresh, folder):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    checkpoint.save({"loader": saved}, checkpoint_id=folder)
    checkpoint.load({"loader": fresh}, checkpoint_id=folder)


@pytest.mark.parametrize("carry", [through_torch_save, through_distributed_checkpoint])
@pytest.mark.parametrize("options", [{}, {"seed_fn": lambda: 2**64 - 1}])
@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_fresh_loader_takes_up_a_resized_position(torch, make, tmp_path, carry, options, steps):
    first, saved, fresh = make(5, **options), make(**options), make(**options)
    next(first)
    saved.load_state_dict(first.state_dict())
    for _ in range(steps):
        next(saved)
    carry(torch, saved, fresh, tmp_path)
    assert fresh.state_dict() == saved.state_dict()
    assert ids(fresh.epochs(2))[:4] == ids(next(saved, None) or next(saved) for _ in range(4))


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


@pytest.fixture
def fit(torch, lightning):
    """Trains for three epochs, and returns each step's epoch and ids."""

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch, _):
            self.seen.append((self.current_epoch, batch[0]["id"].tolist()))
            return self.weight * 2

        def validation_step(self, batch, _):
            return None

        def configure_optimizers(self):
            if self.counts_steps:
                assert self.trainer.estimated_stepping_batches == 3 * STEPS
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(loader, validation=None, path=None, saver=None, counts_steps=False, **options):
        model = Recorder()
        model.counts_steps = counts_steps
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": saver, "enable_checkpointing": bool(saver)}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **saving, **quiet, **options)
        trainer.fit(model, loader, validation, ckpt_path=path)
        return model.seen

    return run


@pytest.mark.parametrize(
    ("when", "validate"),
    [
        ({"every_n_train_steps": 3}, False),
        ({"every_n_train_steps": 3}, True),
        ({"save_on_train_epoch_end": True}, False),
        ({"save_on_train_epoch_end": True}, True),
        ({"save_on_train_epoch_end": False}, True),
    ],
)
def test_lightning_resumes_within_and_between_epochs(
    lightning, fit, make, tmp_path, when, validate
):
    validation = make() if validate else None
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    whole = fit(make(), validation, saver=saver)
    assert whole == [(step // STEPS, batch) for step, batch in enumerate(ids(make().epochs(3)))]
    every = when.get("every_n_train_steps", STEPS)
    for step in range(every, 3 * STEPS, every):
        assert fit(make(), validation, tmp_path / f"step={step}.ckpt") == whole[step:]


@pytest.fixture
def saved_every(lightning, fit, tmp_path):
    def run(steps, loader):
        when = {"every_n_train_steps": steps, "save_top_k": -1}
        return fit(loader, saver=lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", **when))

    return run


def test_lightning_finishes_a_resized_epoch(saved_every, fit, make, tmp_path):
    before = saved_every(1, make())
    for step, batch_size in [(2, 3), (2, 8), (1, 12), (5, 8), (2, 30)]:
        steps = before[:step] + fit(make(batch_size), make(), tmp_path / f"step={step}.ckpt")
        rows = [[row for at, batch in steps if at == epoch for row in batch] for epoch in range(3)]
        assert list(map(sorted, rows)) == [list(range(23))] * 3


def test_lightning_resumes_through_a_dldataloader(saved_every, fit, make, tmp_path):
    from merlin.loader.torch import DLDataLoader

    whole = saved_every(2, DLDataLoader(make(), num_workers=2))
    for step in (6, 8):
        wrapped = DLDataLoader(make(), num_workers=2, persistent_workers=True)
        assert fit(wrapped, path=tmp_path / f"step={step}.ckpt") == whole[step:]


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_resumes_a_plain_dataloader_only_between_epochs(
    torch, lightning, saved_every, fit, make, tmp_path, workers
):
    def wrapped():
        return torch.utils.data.DataLoader(make(), batch_size=None, num_workers=workers)

    whole = saved_every(2, wrapped())
    with pytest.raises(ValueError, match=r"within epoch 1.*return the loader itself"):
        fit(wrapped(), path=tmp_path / "step=8.ckpt")
    assert fit(wrapped(), path=tmp_path / "step=6.ckpt") == whole[6:]
    fit(wrapped(), saver=lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert fit(wrapped(), path=tmp_path / "epoch=1.ckpt") == whole[12:]


def test_lightning_resumes_a_model_that_asks_for_its_number_of_steps(
    saved_every, fit, make, tmp_path
):
    whole = saved_every(4, make())
    assert fit(make(), path=tmp_path / "step=8.ckpt", counts_steps=True) == whole[8:]


def test_lightning_cannot_validate_on_the_training_loader_within_an_epoch(fit, make):
    loader = make()
    with pytest.raises(RuntimeError, match="make two loaders"):
        fit(loader, loader, val_check_interval=2, num_sanity_val_steps=0)


def test_a_new_trainer_keeps_a_position_that_was_restored_by_hand(fit, make):
    loader, other = make(), make()
    loader.set_epoch(4)
    next(loader)
    other.load_state_dict(loader.state_dict())
    assert fit(other)[0][1] == ids([next(loader)])[0]
