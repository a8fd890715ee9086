"""What each of four processes does for test_dlrm.py. One job does it all: starting one is slow."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

from merlin.loader.sharded import SGD, Adam
from tests.sharded.cases import IDS, VIDEO, one_feature, padded, tpu_features

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYOUTS = [("table", 4), ("table", 2), ("mod", 4), ("div", 2)]
SETTINGS = ["--buckets=50", "--dim=4", "--batch-size=8", "--warmup-steps=5", "--learning-rate=0.02"]


def make_job(folder, name, *arguments):
    import torch

    sys.path.insert(0, str(EXAMPLES))
    import dlrm

    options = dlrm.parse([str(folder / name), f"--data={folder}/data", *SETTINGS, *arguments])
    job = dlrm.Job(options, torch.device("cpu"))
    job.resume()
    return job


def snapshot(job):
    found = {name: value.detach().numpy().copy() for name, value in job.dense.named_parameters()}
    for name in ("C1", "C2", "C3", "C4", "C5"):
        found[name] = job.tables.weights(name)
        found[f"{name} accumulators"] = job.tables.slots(name)["accumulators"]
    return found


def trained(folder, name, sharding, size, stop=20):
    layout = f"--sharding={sharding}", f"--model-parallel-size={size}"
    job = make_job(folder, name, *layout, f"--stop-at={stop}")
    job.train()
    return job


def known_answers(rank, sharding, size):
    """Each rank has one of the four samples, and the tables are inside the DDP module."""
    import torch

    from merlin.loader.sharded.torch import ShardedEmbedding

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = ShardedEmbedding(tpu_features(sharding), SGD(0.1), None, size)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, inputs):
            return self.scale * sum((one**2).sum() for one in self.tables(inputs).values())

    model, inputs = Model(), {name: [bags[rank]] for name, bags in IDS.items()}
    found = {name: one[0].tolist() for name, one in model.tables(inputs).items()}
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(inputs).backward()
    model.tables.step()
    found |= {name: model.tables.weights(name) for name in ("video", "user")}

    features = one_feature(VIDEO + 1, sharding=sharding)
    slots = ShardedEmbedding(features, Adam(0.1, 0.9, 0.99, 1e-3), None, size)
    keys = {"ids": padded([[0], [1], [[2, 6], [], [6], [2]][rank]], 2)[None]}
    (4 * slots(keys)["ids"].sum()).backward()
    slots.step()
    return found | {"loss": model.scale.grad.item(), "slots": slots(keys)["ids"][0, :, 0].tolist()}


def through_distributed_checkpoint(rank, folder):
    """Trains under DDP with one optimizer, and goes on from what every rank has stored."""
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    from merlin.loader.sharded.torch import ShardedEmbedding

    class Model(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.tables = ShardedEmbedding(one_feature(sharding="mod"), Adam(0.1))

        def forward(self, ids):
            return super().forward(self.tables({"ids": ids})["ids"]).square().sum()

    def start():
        model = torch.nn.parallel.DistributedDataParallel(Model())
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return model, optimizer

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    def train(model, optimizer):
        for step in range(2):
            optimizer.zero_grad()
            model([rank + step, 7]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return np.vstack([model.module.tables.weights("table"), model.module.weight.detach()])

    train(*(first := start()))
    checkpoint.save(state_of(*first), checkpoint_id=folder / "whole")
    checkpoint.save(first[0].state_dict(), checkpoint_id=folder / "model")
    checkpoint.load(state := state_of(*(second := start())), checkpoint_id=folder / "whole")
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return train(*first), train(*second), second[0].module.tables.steps


def after_a_death(rank):
    from merlin.loader.sharded.torch import ShardedEmbedding

    sharded = ShardedEmbedding(tpu_features())
    sharded(IDS)
    if rank == 3:
        os._exit(1)
    sharded(IDS)


def run(folder, made_too_early):
    import torch

    rank = torch.distributed.get_rank()
    job = make_job(folder, "new")
    found = {"initial": snapshot(job), "batches": []}
    for features, labels in [*job.loader, *job.loader][:20]:
        del features["routed"]
        found["batches"].append(
            {"label": labels.numpy()} | {n: features[n].numpy() for n in features}
        )
    for sharding, size in LAYOUTS:
        found["known", sharding, size] = known_answers(rank, sharding, size)
        found[sharding, size] = snapshot(trained(folder, f"{sharding}-{size}", sharding, size))

    trained(folder, "resumed", "mod", 2, stop=7)
    if rank == 0:  # What a job leaves that is killed between saving the tables and the rest.
        (folder / "resumed" / "step-9").mkdir()
    job = make_job(folder, "resumed", "--sharding=table", "--stop-at=20")
    found["resumed at"] = job.tables.steps
    job.train()
    found["resumed"], found["auc"] = snapshot(job), job.auc()
    with torch.no_grad():
        scored = [(job.predict(job.dense, x), labels) for x, labels in job.test_loader]
    found["scores"], found["labels"] = map(np.concatenate, zip(*scored, strict=True))
    try:
        pickle.loads(made_too_early)(IDS)
    except RuntimeError as error:
        found["made too early"] = str(error)
    found["distributed checkpoint"] = through_distributed_checkpoint(rank, folder)
    np.save(folder / f"rank-{rank}.npy", found)
    after_a_death(rank)
