"""Real gloo ranks on the loopback address, as threads or as processes, and the suite's adapter."""

import functools
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import numpy as np
import pytest

from tests.device.samples import on_gpu
from tests.processes import LOOPBACK, forks

TIMEOUT = timedelta(seconds=120)


@functools.cache
def _device():
    """One for all ranks, since each has a thread that wakes 100 times a second, for good."""
    gloo = pytest.importorskip("torch").distributed.ProcessGroupGloo
    return gloo.create_device(hostname="127.0.0.1")


@functools.cache
def _threads(size):
    """A thread costs far less than a process, and each can have a gloo group of its own."""
    torch = pytest.importorskip("torch")
    distributed, pool = torch.distributed, ThreadPoolExecutor(size)
    store, gloo = distributed.HashStore(), distributed.ProcessGroup.BackendType.GLOO
    device = _device()

    def connect(rank):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [device]
        options._timeout, options._threads = TIMEOUT, 1
        group = distributed.ProcessGroup(store, rank, size)
        backend = distributed.ProcessGroupGloo(store, rank, size, options)
        for kind in "cpu", "cuda":
            group._register_backend(torch.device(kind), gloo, backend)
        group._set_default_backend(gloo)
        return group

    return pool, list(pool.map(connect, range(size)))


def in_threads(size, function):
    """`function(group)` on each of `size` ranks: their results, once all have finished."""
    pool, groups = _threads(size)
    futures = [pool.submit(function, group) for group in groups]
    errors = [future.exception() for future in futures]
    if any(errors):
        raise next(filter(None, errors))
    return [future.result() for future in futures]


def errors(size, function):
    """What each rank raises."""

    def caught(group):
        with pytest.raises((KeyError, OSError, RuntimeError, ValueError)) as raised:
            function(group)
        return f"{raised.typename}: {raised.value}"

    return in_threads(size, caught)


def _join_and_run(rank, size, rendezvous, function):
    import torch

    os.environ.update(LOOPBACK)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", TIMEOUT, size, rank)
    return function()


def in_processes(size, function, folder):
    """`function()` in each process of a new job: their futures, once all have finished."""
    pytest.importorskip("torch")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, forks())) for _ in range(size)]
        job = size, folder / "rendezvous", function
        return [pool.submit(_join_and_run, rank, *job) for rank, pool in enumerate(pools)]


class TorchEngine:
    """Every rank looks up the whole batch, and rank r answers for the samples r, r + n, ..."""

    def __init__(self, features, optimizer=None, shards=1, **options):
        pytest.importorskip("torch")
        from merlin.loader.sharded.torch import ShardedEmbedding

        self._ranks = in_threads(
            shards, lambda group: ShardedEmbedding(features, optimizer, group, **options)
        )
        self._placement, self.preprocess = self._ranks[0]._placement, self._ranks[0].preprocess

    @property
    def step(self):
        return self._ranks[-1].steps

    def __getattr__(self, name):
        """`last_load` and `skipped_steps`, on which the ranks must agree."""
        first, *others = (getattr(each, name) for each in vars(self)["_ranks"])
        assert all(each == first for each in others)
        return first

    def lookup(self, inputs, weights=None, **options):
        found = self._each(lambda sharded, _: sharded(inputs, weights, **options))
        merged = {name: np.empty(one.shape, np.float32) for name, one in found[0].items()}
        for rank, activations in enumerate(found):
            own = slice(rank, None, len(found))
            for name in merged:
                merged[name][own] = activations[name].numpy(force=True)[own]
        return merged

    def apply_gradients(self, inputs, gradients, weights=None, **options):
        size = len(self._ranks)

        def step(sharded, rank):
            for name, activation in sharded(inputs, weights, **options).items():
                if activation.requires_grad:
                    own = activation.new_tensor(np.asarray(gradients[name])[rank::size])
                    activation[rank::size].backward(own * size, retain_graph=True)
            sharded.step()

        self._each(step)

    def weights(self, name):
        return self._each(lambda sharded, _: sharded.weights(name))[-1]

    def slots(self, name):
        return self._each(lambda sharded, _: sharded.slots(name))[-1]

    def set_weights(self, name, values, ids=None):
        self._each(lambda sharded, _: sharded.set_weights(name, values, ids))

    def export(self, name, path):
        self._each(lambda sharded, _: sharded.export(name, path))

    def save(self, folder, **options):
        self._each(lambda sharded, _: sharded.save(folder, **options))

    def load(self, folder, **options):
        self._each(lambda sharded, _: sharded.load(folder, **options))

    def _each(self, action):
        return in_threads(len(self._ranks), lambda g: action(self._ranks[g.rank()], g.rank()))


class CudaEngine(TorchEngine):
    """All ranks share one GPU."""

    def __init__(self, *arguments, **options):
        on_gpu("torch")
        super().__init__(*arguments, device="cuda", **options)
