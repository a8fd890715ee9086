"""Data-parallel training that can be killed and restarted on another number of processes.

    torchrun --nproc-per-node 3 examples/train_ddp.py /tmp/clicks   # Stop it at any time,
    torchrun --nproc-per-node 2 examples/train_ddp.py /tmp/clicks   # and it goes on from there.

The files differ in size, yet every rank takes the same number of steps, so the job needs no
`join()`. The folder gets generated data on the first run, and holds the checkpoint.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import distributed, nn

from merlin.loader import Dataset
from merlin.loader.torch import Loader

FILE_ROWS = (31_013, 2_500, 17_777, 8_711)
ITEMS = 200


def write_clicks(folder: Path) -> None:
    """Files of unequal size, in which each item has its own chance of a click."""
    rng = np.random.default_rng(0)
    chances, first = rng.beta(0.5, 0.5, ITEMS), 0
    unfinished = folder.with_suffix(".unfinished")
    unfinished.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(FILE_ROWS):
        items = rng.integers(0, ITEMS, rows)
        clicks = (rng.random(rows) < chances[items]).astype(np.float32)
        table = pa.table({"row": np.arange(first, first + rows), "item": items, "click": clicks})
        pq.write_table(table, unfinished / f"part-{number}.parquet", row_group_size=4000)
        first += rows
    unfinished.rename(folder)


def save(parts: dict, path: Path) -> None:
    """The loader's state is the same on every rank, so one of them can save it."""
    torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def train(options: argparse.Namespace) -> None:
    leader = distributed.get_rank() == 0
    data, checkpoint = options.folder / "data", options.folder / "checkpoint.pt"
    if leader and not data.exists():
        write_clicks(data)
    distributed.barrier()

    dataset = Dataset(data, targets="click")
    loader = Loader(dataset, options.batch_size, shuffle=True, global_size="auto")
    model = nn.Embedding.from_pretrained(torch.zeros(ITEMS, 1), freeze=False)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)  # Keeps a position that was restored within this epoch.
        for step, (features, clicks) in enumerate(loader, 1):
            if options.print_rows:
                print("rows", epoch, *features["row"].tolist(), flush=True)
            logits = parallel(features["item"]).squeeze(1)
            # A sum, so that a batch that a resize has left empty adds nothing rather than NaN.
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")
            optimizer.zero_grad()
            (loss / options.batch_size).backward()
            optimizer.step()
            if leader and step % options.save_every == 0:
                save(parts, checkpoint)
                print(f"epoch {epoch}: loss {loss.item() / options.batch_size:.3f}", flush=True)
        if leader:
            save(parts, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the data and the checkpoint")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="rows per step on each rank")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--print-rows", action="store_true", help="print each batch's row numbers")
    parser.add_argument("--rendezvous", default="env://", help="how the processes find each other")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 3 train_ddp.py")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", options.rendezvous, rank=rank, world_size=size)
    train(options)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
