"""Sharded tables and trainers end on a GPU where they end on the host."""

import copy
import io
import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from merlin.loader import ops
from merlin.loader.errors import SkippedStepWarning
from merlin.loader.sharded import FTRL, SGD, Adagrad, Adam, ShardedEmbedding
from tests.device.samples import on_gpu
from tests.loaders.conftest import loader_class
from tests.sharded.cases import assert_close, state, train
from tests.sharded.click_model import DIM, TABLES, click_features, clicks

pytestmark = pytest.mark.heavy
OPTIMIZERS = [SGD(0.1), Adagrad(0.1), Adagrad(0.1, rowwise=True), Adam(0.01), FTRL(0.1)]


def torch_tables(optimizer, **options):
    from merlin.loader.sharded.torch import ShardedEmbedding

    return ShardedEmbedding(click_features(), optimizer, **options)


def arrays_of(tables, *state):
    return {
        name: tables.slots(name, *state) | {"": tables.weights(name, *state)} for name in TABLES
    }


def on_numpy(optimizer, **options):
    tables = ShardedEmbedding(click_features(), optimizer)
    for features, _ in loader_class("numpy")(clicks(256), 64, **options):
        train(tables, features)
    return tables


def loss_of(activations):
    return sum((each**2).sum() / len(each) for each in activations.values())


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("routed", [True, False])
def test_torch_tables_learn_as_numpys(torch, optimizer, routed, tmp_path):
    tables = torch_tables(optimizer, device="cuda")
    padding = [ops.Padding(3, 9)]  # Batches on the GPU must still tell it from the id 9.
    transforms = padding + [ops.Preprocess(tables)] * routed
    for features, _ in loader_class("torch")(clicks(256), 64, transforms=transforms, device="cuda"):
        activations = tables(features.get("routed", features))
        assert activations["item"].is_cuda
        loss_of(activations).backward()
        tables.step()
    expected = on_numpy(optimizer, transforms=padding)
    assert_close(arrays_of(tables), arrays_of(expected))

    tables.save(tmp_path)
    served, back = ShardedEmbedding(click_features(), optimizer, 3), copy.deepcopy(tables)
    served.load(tmp_path)
    assert_close(state(served, TABLES), state(expected, TABLES))
    back.set_weights("item", np.zeros((101, DIM)))
    back.load(tmp_path)
    assert_close(arrays_of(back), arrays_of(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_torch_tables_follow_autocast_the_scaler_and_clipping(torch, fused):
    def trained(device):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch_tables(SGD(0.1)), torch.nn.Linear(DIM, 1)]).to(device)
        (tables, head), scaler = model, torch.amp.GradScaler(device, 256.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        loader = loader_class("torch")(clicks(320), 64, device=device)
        for factor, (features, labels) in zip([1, 1, np.inf, 1, 1], loader, strict=True):
            with torch.autocast(device, torch.float16):
                logits = head(sum(tables(features).values()))[:, 0]
            optimizer.zero_grad()
            scaler.scale((logits.float() - labels).square().mean() * factor).backward()
            if tables.steps % 2:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert (tables.steps, tables.skipped_steps, scaler.get_scale()) == (4, 1, 128)
        return arrays_of(tables) | {"head": head.weight.numpy(force=True)}

    assert_close(trained("cuda"), trained("cpu"), 1e-3)


@pytest.mark.gpu
def test_a_state_dict_or_a_pickle_moves_between_the_gpu_and_the_host(torch):
    def stored(value, device):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)

    tables = torch_tables(Adam(0.01), device="cuda")
    steps = loader_class("torch")(clicks(256), 64)
    for turn, (features, _) in enumerate(steps):
        loss_of(tables(features)).backward()
        tables.step()
        device = ["cpu", "cuda"][turn % 2]
        if turn < 2:
            saved, tables = stored(tables.state_dict(), None), torch_tables(Adam(0.01)).to(device)
            tables.load_state_dict(saved)
        else:
            tables = stored(tables, device)
        assert tables(features)["item"].device.type == device
    assert_close(arrays_of(tables), arrays_of(on_numpy(Adam(0.01))))


def test_tables_that_are_loaded_onto_another_device_can_move_again():
    torch = pytest.importorskip("torch")
    torch.save(torch_tables(SGD(0.1)), file := io.BytesIO())
    tables = torch.load(io.BytesIO(file.getvalue()), "meta", weights_only=False)
    with pytest.raises(NotImplementedError, match="meta tensor"):  # So it has tried to move them.
        tables.cpu()


@pytest.mark.gpu
def test_an_operator_reads_torch_tables_on_the_gpu(torch):
    tables = torch_tables(SGD(0.1), device="cuda")
    lookup = ops.EmbeddingOperator(tables.table("item"), "item")
    for features, _ in loader_class("torch")(clicks(128), 64, transforms=[lookup], device="cuda"):
        assert_close(features["embeddings"].cpu(), tables.weights("item")[features["item"].cpu()])
        loss_of(tables(features)).backward()
        tables.step()


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_jax_tables_learn_as_numpys(jax, optimizer, tmp_path):
    from merlin.loader.sharded.jax import ShardedEmbedding as JaxEmbedding

    tables = JaxEmbedding(click_features(max_ids_per_partition=512), optimizer)

    @partial(jax.jit, donate_argnums=0)
    def step(current, routed, factor):
        gradients = jax.grad(lambda each: loss_of(each) * factor)(tables.lookup(current, routed))
        return tables.apply_gradients(current, routed, gradients)

    current = tables.init()
    for features, _ in loader_class("jax")(clicks(256), 64, transforms=[ops.Preprocess(tables)]):
        current = step(current, features["routed"], 1.0)
    with pytest.warns(SkippedStepWarning):  # noqa: PT031
        current = step(current, features["routed"], np.nan)
        assert tables.skipped_steps == 1
    assert {each.platform for each in current.step.devices()} == {"gpu"}
    tables.save(tmp_path, current)
    assert_close(arrays_of(tables, tables.load(tmp_path)), arrays_of(on_numpy(optimizer)))


@pytest.mark.parametrize(
    ("accelerator", "device"),
    [
        ("cpu", None),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (None, "cuda")),
    ],
)
def test_lightning_resumes_and_steps_tables_on_routed_ids(accelerator, device, tmp_path):
    lightning = pytest.importorskip("lightning")
    torch = on_gpu("torch") if accelerator == "cuda" else pytest.importorskip("torch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tables = torch_tables(Adagrad(0.1))

        def train_dataloader(self):
            transforms = [ops.Preprocess(self.tables)]
            return loader_class("torch")(clicks(256), 64, transforms=transforms, device=device)

        def training_step(self, step):
            activations = self.tables(step[0]["routed"])
            assert step[1].device.type == activations["item"].device.type == accelerator
            return loss_of(activations)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = partial(lightning.Trainer, accelerator=accelerator, devices=1, max_epochs=1, **quiet)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved", every_n_train_steps=2)
    trainer(max_steps=2, callbacks=[saver]).fit(Model())
    trainer(enable_checkpointing=False).fit(model := Model(), ckpt_path=tmp_path / "saved.ckpt")
    assert_close(arrays_of(model.tables), arrays_of(on_numpy(Adagrad(0.1))))


@pytest.mark.gpu
def test_the_recipe_for_accelerate_resumes(torch, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from tests.trainers.jobs import Recorder, Stopped, make_loader, recipes

    runs = []
    for limit in 13, None:
        accelerator, model = accelerate.Accelerator(), Recorder(limit)
        optimizer, loader = torch.optim.SGD(model.parameters()), make_loader(device="cuda")
        with suppress(Stopped):
            job = accelerator, model, optimizer, loader, 1, tmp_path / "saved"
            recipes()["train_with_accelerate"](*job)
        runs.append(model.seen)
    assert model.weight.is_cuda
    assert runs[0][:10] + runs[1] == [features["id"].tolist() for features, _ in make_loader()]


@pytest.mark.gpu
def test_the_dlrm_example_resumes_under_nccl_and_scores_as_on_the_host(torch, tmp_path):
    def run(folder, *flags):
        script = Path(__file__).parents[2] / "examples" / "dlrm.py"
        command = [sys.executable, script, tmp_path / folder, "--rows=40000", "--epochs=1", *flags]
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.check_output(command, env=os.environ | loopback, text=True)

    run("gpu", "--cuda", "--stop-at=30")
    found, expected = run("gpu", "--cuda"), run("host")
    assert "resumed at step 30" in found
    assert float(found.split()[-1]) == pytest.approx(float(expected.split()[-1]), abs=0.01)
