"""What the ranks of the test jobs share: the data, a model that notes its rows, and the recipes."""

import json
import re
import socket
import sys
from pathlib import Path

import torch

from merlin.loader import Dataset
from merlin.loader.torch import Loader

ROWS = 203
BATCH_SIZE = 4


class Stopped(Exception):
    """Stands for the death of a job, after its last checkpoint."""


class Recorder(torch.nn.Module):
    """Gives a loss, and notes the ids of each step. It stops the job after `limit` steps."""

    def __init__(self, limit=None):
        super().__init__()
        self.weight, self.seen, self.limit = torch.nn.Parameter(torch.ones(())), [], limit

    def forward(self, features, labels):
        if len(self.seen) == self.limit:
            raise Stopped
        self.seen.append(features["id"].tolist())
        return (self.weight - labels).square().mean()


def table(rows=ROWS):
    ids = range(rows)
    return {
        "id": list(ids),
        "history": [[row % 7] * (row % 4) for row in ids],
        "price": [row % 5 / 5 for row in ids],
        "label": [float(row % 2) for row in ids],
    }


def make_loader(global_size="auto", rows=ROWS, columns=None, **options):
    dataset = Dataset(table(rows), targets="label", columns=columns)
    return Loader(dataset, BATCH_SIZE, shuffle=True, global_size=global_size, **options)


def recipes():
    """The names that the documentation's section on trainers defines."""
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    _, page = page.split("\n## Trainers\n")
    names = {"__name__": "recipes"}
    exec("".join(re.findall(r"(?<!not run -->\n)```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def listen_on_loopback_only():
    """PyTorch's store listens on every interface, unless it is handed a socket."""
    store = torch.distributed.TCPStore

    def on_loopback(host_name, port, world_size=None, is_master=False, *rest, **options):
        if is_master:
            options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
        return store(host_name, port, world_size, is_master, *rest, **options)

    for name in ("rendezvous", "elastic.rendezvous.static_tcp_rendezvous"):
        if module := sys.modules.get(f"torch.distributed.{name}"):
            module.TCPStore = on_loopback


def report(rank, results):
    Path(sys.argv[-1], f"{rank}.json").write_text(json.dumps(results))
