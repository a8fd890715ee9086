"""A job that Lightning's own launcher starts on two ranks, on what looks like 96 cores."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import lightning
import torch

from merlin.loader.pipeline import environment
from tests.trainers.jobs import Recorder, Stopped, listen_on_loopback_only, make_loader, report

FOLDER = Path(sys.argv[-1])


class Model(lightning.LightningModule):
    def __init__(self, limit):
        super().__init__()
        self.recorder = Recorder(limit)

    def train_dataloader(self):
        return make_loader()

    def training_step(self, step):
        return self.recorder(*step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(limit, checkpoint):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER, "{step}", every_n_train_steps=12)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[saver], **quiet
    )
    model = Model(limit)
    with suppress(Stopped):
        trainer.fit(model, ckpt_path=checkpoint)
    torch.distributed.barrier()
    return model.recorder.seen


listen_on_loopback_only()
runs = [fit(39, None), fit(None, FOLDER / "step=36.ckpt")]
os.cpu_count, os.sched_getaffinity = lambda: 96, lambda _: range(96)
environment.cpu_quotas = tuple
report(torch.distributed.get_rank(), {"runs": runs, "threads": environment.default_threads()})
torch.distributed.barrier()
