"""A training step on sharded tables, against PyTorch's sparse EmbeddingBag and TorchRec's kernel.

    python -m benchmarks.sharded_step

Every contender starts from the same weights and gets the same batches and gradients. Their steps
are interleaved, so that a busy machine slows them alike, and their final weights are compared.
One contender is ours again, on tables that have ids, and gets a raw 62-bit id for each row number.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from merlin.loader import ListColumn
from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig

RATE, ACCUMULATOR = 0.1, 0.1
WARM_UP = 3
OURS = "merlin-loader"


@dataclass(frozen=True)
class Contender:
    """`prepare` puts a batch in the contender's own input format, and is not timed."""

    prepare: Callable
    step: Callable
    first_table: Callable


def ours(sharded, gradients, prepare=lambda batch: batch):
    def step(batch):
        routed = sharded.preprocess(batch)
        sharded.lookup(routed)
        sharded.apply_gradients(routed, gradients)

    return Contender(prepare, step, lambda: sharded.weights("0"))


def with_raw_ids(rng, tables, gradients, shards):
    ids, features = {}, []
    for name, table in zip(gradients, tables, strict=True):
        ids[name] = rng.integers(0, 2**62, len(table))
        config = TableConfig(
            name, dim=table.shape[1], ids=ids[name], combiner="sum", initializer=table
        )
        features.append(FeatureConfig(name, config))

    def prepare(batch):
        return {name: ListColumn(ids[name][c.values], c.offsets) for name, c in batch.items()}

    return ours(ShardedEmbedding(features, Adagrad(RATE, ACCUMULATOR), shards), gradients, prepare)


def embedding_bags(tables, gradients):
    options = {"freeze": False, "mode": "sum", "sparse": True, "include_last_offset": True}
    bags = [torch.nn.EmbeddingBag.from_pretrained(table, **options) for table in tables]
    optimizer = torch.optim.Adagrad(
        [bag.weight for bag in bags], RATE, initial_accumulator_value=ACCUMULATOR, eps=0
    )

    def prepare(batch):
        return [(torch.from_numpy(c.values), torch.from_numpy(c.offsets)) for c in batch.values()]

    def step(batch):
        optimizer.zero_grad()
        outputs = [bag(*inputs) for bag, inputs in zip(bags, batch, strict=True)]
        torch.autograd.backward(outputs, gradients)
        optimizer.step()

    return Contender(prepare, step, lambda: bags[0].weight.detach().numpy())


def fused_kernel(tables, gradients):
    """FBGEMM's table-batched kernel, which TorchRec's fused tables call."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in tables],
        optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        eps=0.0,
    )
    for weights, table in zip(module.split_embedding_weights(), tables, strict=True):
        weights.copy_(table)
    for (accumulators,) in module.split_optimizer_states():
        accumulators.fill_(ACCUMULATOR)
    gradient = torch.cat(gradients, dim=1)

    def prepare(batch):
        ids = np.concatenate([column.values for column in batch.values()])
        lengths = np.concatenate([[0], *(column.lengths for column in batch.values())])
        return torch.from_numpy(ids), torch.from_numpy(lengths.cumsum())

    return Contender(
        prepare,
        lambda batch: module(*batch).backward(gradient),
        lambda: module.split_embedding_weights()[0].numpy(),
    )


def make_batch(rng, names, rows, batch_size):
    batch = {}
    for name in names:
        offsets = np.concatenate([[0], rng.integers(1, 20, batch_size).cumsum()])
        batch[name] = ListColumn(rng.integers(0, rows, offsets[-1]), offsets)
    return batch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"tables": 8, "rows": 10**6, "dim": 32, "batch-size": 4096, "shards": 4, "steps": 30}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    names = [str(number) for number in range(options.tables)]
    configs = [TableConfig(name, options.rows, options.dim, combiner="sum") for name in names]
    features = [FeatureConfig(config.name, config) for config in configs]
    sharded = ShardedEmbedding(features, Adagrad(RATE, ACCUMULATOR), options.shards)
    shape = options.batch_size, options.dim
    gradients = {name: rng.standard_normal(shape, np.float32) for name in names}
    tables = [torch.from_numpy(sharded.weights(name)) for name in names]
    tensors = [torch.from_numpy(gradient) for gradient in gradients.values()]
    contenders = {
        OURS: ours(sharded, gradients),
        "with raw ids": with_raw_ids(rng, tables, gradients, options.shards),
        "EmbeddingBag": embedding_bags(tables, tensors),
    }
    try:
        contenders["TorchRec fused"] = fused_kernel(tables, tensors)
    except ImportError:
        print("TorchRec is left out: it needs fbgemm-gpu-cpu.")

    times = {name: [] for name in contenders}
    for _ in range(WARM_UP + options.steps):
        batch = make_batch(rng, names, options.rows, options.batch_size)
        for name, contender in contenders.items():
            inputs = contender.prepare(batch)
            wall, cpu = time.perf_counter(), time.process_time()
            contender.step(inputs)
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))

    expected = contenders[OURS].first_table()
    for contender in contenders.values():
        np.testing.assert_allclose(contender.first_table()[: options.rows], expected, atol=1e-4)
    medians = {
        name: [1000 * statistics.median(clock) for clock in zip(*steps[WARM_UP:], strict=True)]
        for name, steps in times.items()
    }
    print(f"{vars(options)}; PyTorch has {torch.get_num_threads()} threads, {OURS} uses one")
    print(f"{'median step':16}{'wall ms':>9}{'x ours':>8}{'CPU ms':>9}{'x ours':>8}")
    our_wall, our_cpu = medians[OURS]
    for name, (wall, cpu) in medians.items():
        print(f"{name:16}{wall:9.1f}{wall / our_wall:8.2f}{cpu:9.1f}{cpu / our_cpu:8.2f}")


if __name__ == "__main__":
    main()
