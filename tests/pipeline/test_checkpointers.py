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
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(loader, validation=None, path=None, saver=None):
        model = Recorder()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": saver, "enable_checkpointing": bool(saver)}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **saving, **quiet)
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


def test_lightning_finishes_a_resized_epoch_or_is_warned_of(lightning, fit, make, tmp_path):
    when = {"every_n_train_steps": 2, "save_top_k": -1}
    before = fit(make(), saver=lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", **when))
    steps = before[:2] + fit(make(3), path=tmp_path / "step=2.ckpt")
    for epoch in range(3):
        assert sorted(row for at, batch in steps if at == epoch for row in batch) == list(range(23))
    with pytest.warns(UserWarning, match="ended epoch 0 before its last rows"):
        fit(make(8), path=tmp_path / "step=2.ckpt")


def test_a_new_trainer_keeps_a_position_that_was_restored_by_hand(fit, make):
    loader, other = make(), make()
    loader.set_epoch(4)
    next(loader)
    other.load_state_dict(loader.state_dict())
    assert fit(other)[0][1] == ids([next(loader)])[0]
