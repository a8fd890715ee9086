"""A rank under `torchrun`. It runs every case, since starting the ranks takes longest."""

import sys
from contextlib import suppress
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

from merlin.loader.ops import Padding
from tests.trainers.jobs import Recorder, Stopped, make_loader, recipes, report

FOLDER, RECIPES = Path(sys.argv[-1]), recipes()
DENSE = ["id", "label"]
BUDGET = {"transforms": [Padding(3)], "max_tokens": {"history": 5}}


def stopped_and_resumed(train, steps):
    """The ids of a job that stops after `steps`, and those of the job that takes it up."""
    runs = []
    for limit in (steps, None):
        model = Recorder(limit)
        with suppress(Stopped):
            train(model)
        runs.append(model.seen)
        torch.distributed.barrier()
    return runs


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def with_ddp(model):
    RECIPES["train_with_ddp"](model, sgd(model), make_loader(), 3, FOLDER / "ddp.pt")


def with_accelerate(model):
    accelerator = Accelerator(cpu=True)
    loader, checkpoint = make_loader(device=accelerator.device), FOLDER / "accelerate"
    RECIPES["train_with_accelerate"](accelerator, model, sgd(model), loader, 3, checkpoint)


class Bert(BertForSequenceClassification):
    def forward(self, history, id, price, labels):
        self.note({"id": id}, labels)
        return super().forward(history, labels=labels)


def with_trainer(recorder):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 7, "num_labels": 1}
    model = Bert(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))
    model.note = recorder.forward
    arguments = TrainingArguments(
        FOLDER / "trainer",
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        save_steps=6,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    checkpoint = None if recorder.limit else FOLDER / "trainer" / "checkpoint-18"
    loader = make_loader(transforms=[Padding(3)])
    trainer = RECIPES["train_with_trainer"](model, arguments, loader, checkpoint)
    model.note = (evaluated := Recorder()).forward
    validation = make_loader(transforms=[Padding(3)], drop_last=True)
    trainer.evaluate(validation.map(lambda features, labels: {**features, "labels": labels}))
    results["evaluated"] = evaluated.seen


def prepared(loader, dispatch=True, **options):
    """The ids that a rank gets from a prepared `DataLoader`, or the error's message."""
    configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    wrapped = accelerator.prepare(DataLoader(loader, **{"batch_size": None} | options))
    try:
        return [row for x, _ in wrapped for row in x["id"][x.get("__mask__", ...)].tolist()]
    except ValueError as error:
        return str(error)


def error_of(epochs=1, *, before=lambda loader: None, **options):
    """What this rank is told, in a loop whose ranks wait for each other after the first step."""
    told, loader = "", make_loader(**options)
    before(loader)
    for _ in range(epochs):
        steps = iter(loader)
        for take in (next, list):
            try:
                take(steps)
            except ValueError as error:
                told = told or str(error)
            torch.distributed.barrier()
    return told


def look_alone(loader):
    if RANK == 0:
        next(iter(loader))


torch.distributed.init_process_group("gloo")
results, RANK = {}, torch.distributed.get_rank()
for train in (with_ddp, with_accelerate, with_trainer):
    results[train.__name__] = stopped_and_resumed(train, 39)
results["prepared"] = {
    "shared": prepared(make_loader(columns=DENSE)),
    "shared, in workers": prepared(make_loader(columns=DENSE), num_workers=1),
    "shared, not dispatched": prepared(make_loader(columns=DENSE), dispatch=False),
    "odd rows": prepared(make_loader(1, columns=DENSE)),
    "odd steps": prepared(make_loader(1, 12, DENSE), dispatch=False, batch_size=1),
    "lists": prepared(make_loader(1, 202)),
    "even rows": prepared(make_loader(1, 202, DENSE)),
    "budget": prepared(make_loader(1, 202, **BUDGET)),
    "padded budget": prepared(make_loader(1, 202, pad_last=True, **BUDGET)),
}
results["disagreements"] = {
    "seed": error_of(seed=42 + RANK),
    "seed, drawn": error_of(seed_fn=lambda: 50 + RANK),
    "seed, with ranks by number": error_of(global_size=2, global_rank=RANK, seed=60 + RANK),
    "data": error_of(rows=100 + RANK),
    "drop_last": error_of(seed=1, drop_last=RANK == 0),
    "epoch": error_of(seed=2, before=lambda loader: loader.set_epoch(RANK)),
    "epoch, after a look": error_of(seed=3, before=look_alone),
}
results["agreements"] = [
    error_of(2, seed=4, before=lambda loader: (look_alone(loader), loader.set_epoch(0))),
    error_of(global_size=1, seed=RANK),
]
if RANK == 0:  # Nobody else makes this loader.
    list(make_loader(seed=5))
results["agreements"] += [error_of(2, seed=seed) for seed in (6, 7)]
try:
    make_loader(None)
except ValueError as error:
    results["no size"] = str(error)
with suppress(ModuleNotFoundError):
    from tests.trainers.dlrm import train_dlrm

    results["dlrm"] = train_dlrm(RECIPES["train_with_pipeline"])
report(RANK, results)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
