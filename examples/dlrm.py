"""A DLRM whose tables are sharded over the processes, and whose dense part is data-parallel.

    python examples/dlrm.py /tmp/dlrm
    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/dlrm.py /tmp/dlrm

Stop it at any time, and it goes on from its last checkpoint on any number of processes. It makes
up its data, unless --data names Parquet with Criteo's columns: a `label` of 0 or 1, numbers I1,
I2, ... and ids C1, C2, ..., which may be integers, strings or lists of either.
"""

import argparse
import os
import re
import shutil
from functools import partial
from pathlib import Path

import torch
from criteo import write_criteo
from torch import distributed, nn

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.sharded import Adagrad, FeatureConfig, TableConfig
from merlin.loader.sharded.torch import ShardedEmbedding
from merlin.loader.torch import Loader

ACCUMULATOR = 1e-3
AUC_BINS = 1 << 16


class DensePart(nn.Module):
    """The bottom MLP, the dot product of every pair of vectors, and the top MLP."""

    def __init__(self, numbers: int, tables: int, dim: int) -> None:
        super().__init__()
        self.bottom = nn.Sequential(*layers(numbers, 64, dim))
        pairs = tables * (tables + 1) // 2
        self.top = nn.Sequential(*layers(dim + pairs, 128, 64), nn.Linear(64, 1))

    def forward(self, numbers: torch.Tensor, embeddings: list[torch.Tensor]) -> torch.Tensor:
        bottom = self.bottom(numbers)
        vectors = torch.stack([bottom, *embeddings], dim=1)
        count = vectors.shape[1]
        first, second = torch.tril_indices(count, count, -1, device=vectors.device)
        products = (vectors @ vectors.mT)[:, first, second]
        return self.top(torch.cat([bottom, products], dim=1)).squeeze(1)


def layers(*sizes: int) -> list[nn.Module]:
    linear = map(nn.Linear, sizes, sizes[1:])
    return [layer for each in linear for layer in (each, nn.ReLU())]


def make_workflow(numbers: list[str], ids: list[str], table_rows: int) -> Workflow:
    logs = numbers >> ops.FillMissing(0) >> ops.Clip(min_value=0) >> ops.LogOp()
    dense = logs >> ops.Normalize(out_dtype="float32") >> ops.Stack("numbers")
    codes = ids >> ops.Categorify(max_size=table_rows - 1)  # Row 0 is for all other ids.
    return Workflow(dense + codes + (["label"] >> ops.Cast("float32")))


def learning_rate(options: argparse.Namespace, step: int) -> float:
    """A linear warm-up, and then decay with the root of the step."""
    progress = (step + 1) / options.warmup_steps
    return options.learning_rate * min(progress, progress**-0.5)


class Job:
    """One rank's part of the model and the data."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        self.leader = distributed.get_rank() == 0
        if self.leader and not options.data and not (options.folder / "data").exists():
            write_criteo(options.folder / "data", options.rows)
        distributed.barrier()
        data = options.data or options.folder / "data"
        numbers, ids = find_columns(data, "I"), find_columns(data, "C")
        train, test = Dataset(data, targets="label").split([0.9, 0.1])

        # The tables' rows mean nothing without the codes, so the workflow is kept beside them.
        saved = options.folder / "workflow"
        if self.leader and not saved.exists():
            make_workflow(numbers, ids, options.buckets).fit(train).save(saved)
        distributed.barrier()
        workflow = Workflow.load(saved)

        table = partial(TableConfig, combiner="sum", sharding=options.sharding)
        rows = {name: workflow.output_schema[name].int_domain.max + 1 for name in ids}
        self.tables = ShardedEmbedding(
            [FeatureConfig(name, table(name, rows[name], options.dim)) for name in ids],
            Adagrad(partial(learning_rate, options), ACCUMULATOR),
            model_parallel_size=options.model_parallel_size,
            device=device,
        )
        torch.manual_seed(0)
        self.dense = DensePart(len(numbers), len(ids), options.dim).to(device)
        parameters = [*self.dense.parameters(), *self.tables.parameters()]  # Both step together.
        self.optimizer = torch.optim.Adagrad(parameters, initial_accumulator_value=ACCUMULATOR)

        transforms = [workflow, ops.Preprocess(self.tables)]  # Null ids are left out of their bags.
        shared = {"transforms": transforms, "global_size": "auto"}
        self.loader = Loader(train, options.batch_size, shuffle=True, **shared)
        self.test_loader = Loader(test, options.batch_size, **shared)
        self.parts = {"dense": self.dense, "optimizer": self.optimizer, "loader": self.loader}

    def train(self) -> None:
        options, parallel = self.options, nn.parallel.DistributedDataParallel(self.dense)
        for epoch in range(self.loader.epoch, options.epochs):
            self.loader.set_epoch(epoch)  # Keeps a position that was restored within this epoch.
            for features, labels in self.loader:
                # Not a mean: the rows of a short batch count like any others, on any rank.
                loss = nn.functional.binary_cross_entropy_with_logits(
                    self.predict(parallel, features), labels.to(self.device), reduction="sum"
                )
                self.optimizer.zero_grad()
                (loss / options.batch_size).backward()
                self.optimizer.param_groups[0]["lr"] = learning_rate(options, self.tables.steps)
                self.optimizer.step()
                if self.tables.steps == options.stop_at:
                    self.save()
                    return
                if self.tables.steps % options.save_every == 0:
                    self.save()
            self.save()
            self.say(f"epoch {epoch}: step {self.tables.steps}, test AUC {self.auc():.4f}")

    def predict(self, dense: nn.Module, features: dict) -> torch.Tensor:
        embeddings = self.tables(features["routed"])
        return dense(features["numbers"].to(self.device), list(embeddings.values()))

    @torch.no_grad()
    def auc(self) -> float:
        """From a histogram of the scores for each label, which the ranks can simply add."""
        counts = torch.zeros(2 * AUC_BINS, dtype=torch.int64, device=self.device)
        for features, labels in self.test_loader:
            bins = (self.predict(self.dense, features).sigmoid() * (AUC_BINS - 1)).long()
            bins += AUC_BINS * (labels.to(self.device) > 0)
            counts += bins.bincount(minlength=len(counts))
        distributed.all_reduce(counts)
        misses, clicks = counts.view(2, AUC_BINS).double()
        beaten = misses.cumsum(0) - misses / 2
        return float(clicks @ beaten / (clicks.sum() * misses.sum()))

    def save(self) -> None:
        """`dense.pt` appears last, so a folder that has it holds everything, from one step."""
        folder = self.options.folder / f"step-{self.tables.steps}"
        self.tables.save(folder)
        if self.leader:
            with open(folder / "new", "wb") as file:
                torch.save({name: part.state_dict() for name, part in self.parts.items()}, file)
                file.flush()
                os.fsync(file.fileno())  # Before the older checkpoints go.
            (folder / "new").replace(folder / "dense.pt")
            for other in set(self.options.folder.glob("step-[0-9]*")) - {folder}:
                shutil.rmtree(other)
        distributed.barrier()

    def resume(self) -> None:
        if folders := [path.parent for path in self.options.folder.glob("step-[0-9]*/dense.pt")]:
            latest = max(folders, key=lambda folder: int(folder.name.removeprefix("step-")))
            self.tables.load(latest)
            for name, state in torch.load(latest / "dense.pt", "cpu", weights_only=True).items():
                self.parts[name].load_state_dict(state)
            self.say(f"resumed at step {self.tables.steps}")

    def say(self, text: str) -> None:
        if self.leader:
            print(text, flush=True)


def find_columns(data: str | Path, letter: str) -> list[str]:
    names = Dataset(data).schema.column_names
    if not (found := [name for name in names if re.fullmatch(rf"{letter}\d+", name)]):
        raise ValueError(f"{data} needs columns {letter}1, {letter}2, ..., but has only {names}.")
    return found


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="for the workflow, the checkpoints and the made-up data")
    add("--data", help="your own Parquet file or folder")
    add("--rows", type=positive, default=200_000, help="of made-up data")
    add("--buckets", type=positive, default=20_000, help="the most rows in a table, 2 or more")
    add("--dim", type=positive, default=16, help="columns in each table")
    add("--sharding", default="auto", choices=["auto", "mod", "div", "table"])
    add("--model-parallel-size", type=positive, help="ranks that share one copy of the tables")
    add("--batch-size", type=positive, default=512, help="rows per step on each rank")
    add("--learning-rate", type=float, default=0.1, help="at the end of the warm-up")
    add("--warmup-steps", type=positive, default=50)
    add("--epochs", type=positive, default=2)
    add("--save-every", type=positive, default=200, help="steps between checkpoints")
    add("--stop-at", type=positive, help="save and stop after this step")
    add("--cuda", action="store_true", help="use a GPU for each process, and NCCL")
    return parser.parse_args(arguments)


def main() -> None:
    options, device = parse(), torch.device("cpu")
    if options.cuda:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    alone = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    backend = "nccl" if options.cuda else "gloo"
    distributed.init_process_group(backend, **({} if "RANK" in os.environ else alone))
    job = Job(options, device)
    job.resume()
    job.train()
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
