"""The PyTorch engine beside a scaler, TorchRec's kernel and PyTorch's own ways of saving."""

import copy
import io
import warnings

import numpy as np
import pytest

from merlin.loader.errors import UsageWarning
from merlin.loader.ops import EmbeddingOperator
from merlin.loader.sharded import SGD, Adagrad, Adam
from merlin.loader.sharded import ShardedEmbedding as NumpyEmbedding
from tests.sharded.cases import (
    ACTIVATIONS,
    IDS,
    VIDEO,
    assert_close,
    one_feature,
    random_lists,
    tpu_features,
    with_ids,
)
from tests.sharded.torch_ranks import errors, in_threads

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_rowwise_adagrad_is_that_of_torchrec(make, torch, monkeypatch, as_on_a_gpu):
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    if as_on_a_gpu:
        from merlin.loader.sharded.torch import requests

        monkeypatch.setattr(requests, "_update_fused", requests._update)
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(8, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.3,
        eps=0.0,
    )
    [weights], [[accumulators]] = theirs.split_embedding_weights(), theirs.split_optimizer_states()
    weights.copy_(torch.from_numpy(VIDEO))
    accumulators.fill_(0.1)
    ours, rng = make(one_feature(), Adagrad(0.3, rowwise=True)), np.random.default_rng(0)
    for _ in range(5):
        bags, gradient = random_lists(rng, 6, 8), torch.tensor(rng.normal(size=(6, 4))).float()
        ids = torch.tensor([each for bag in bags for each in bag])
        theirs(ids, torch.tensor([0, *map(len, bags)]).cumsum(0)).backward(gradient)
        ours({"ids": bags})["ids"].backward(gradient)
        ours.step()
    assert_close(ours.weights("table"), weights.numpy())
    assert_close(ours.slots("table")["accumulators"][:, 0], accumulators.numpy())


@pytest.mark.parametrize("enabled", [True, False])
def test_under_a_scaler_the_tables_are_as_a_second_optimizer(make, torch, enabled):
    factors = [1, 2, np.inf, 3, 1, 1, np.nan, 2] if enabled else [1, 2]

    def run(look_up, step):
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2, enabled=enabled), []
        head = torch.nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([head], 0.1)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(factor * look_up(torch.tensor([1, 6, 1])).square().sum() + head).backward()
            scaler.step(optimizer)
            step(scaler)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    dense = torch.nn.Embedding.from_pretrained(torch.tensor(VIDEO), freeze=False)
    second = torch.optim.SGD(dense.parameters(), 0.01)
    expected = run(dense, lambda scaler: (scaler.step(second), second.zero_grad()))
    tables = make(one_feature(), SGD(0.01))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scales = run(lambda ids: tables({"ids": ids})["ids"], lambda s: tables.step(scaler=s))
    assert scales == expected
    assert_close(tables.weights("table"), dense.weight.detach().numpy())
    assert (tables.steps, tables.skipped_steps) == ((6, 2) if enabled else (2, 0))
    assert copy.deepcopy(tables).steps == tables.steps


def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(make, torch):
    def run(group):
        tables, scaler = make(one_feature(), SGD(4), group, 2), torch.amp.GradScaler("cpu", 8.0)
        for factor in (np.inf if group.rank() == 3 else 1, 1):
            loss = tables({"ids": [group.rank()]})["ids"].sum() * factor
            if group.rank():  # Rank 0 never has a loss.
                scaler.scale(loss).backward()
            tables.step(scaler=scaler)
            scaler.update()
        return scaler.get_scale(), tables.steps, tables.skipped_steps, tables.weights("table")

    for *numbers, weights in in_threads(4, run):
        assert numbers == [4, 1, 1]
        assert_close(weights, VIDEO - np.isin(np.arange(8), [1, 2, 3])[:, None])


def test_half_warns_and_a_move_does_not(make, torch):
    model = torch.nn.Sequential(make(one_feature()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.to("cpu").float()
    with pytest.warns(UsageWarning, match="stay float32"):
        model.half()


def test_cpu_tables_are_refused_by_a_group_that_has_only_nccl(make, torch):
    """This build has no NCCL, so a gloo backend is registered under its name, for CUDA alone."""
    distributed, nccl = torch.distributed, torch.distributed.ProcessGroup.BackendType.NCCL
    backend = in_threads(2, lambda group: group._get_backend(torch.device("cpu")))[0]
    group = distributed.ProcessGroup(distributed.HashStore(), 0, 2)
    group._register_backend(torch.device("cuda"), nccl, backend)
    group._set_default_backend(nccl)
    with pytest.raises(ValueError, match="only NCCL"):
        make(one_feature(), SGD(), group, device="cpu")


def test_ranks_may_look_up_different_features(make):
    names = ["friends", "watched"]
    found = in_threads(2, lambda g: make(tpu_features(), None, g)(IDS, features=[names[g.rank()]]))
    for name, activations in zip(names, found, strict=True):
        assert_close(activations, {name: ACTIVATIONS[name]})


def test_ranks_with_other_ids_are_refused(make):
    raised = errors(2, lambda group: make(with_ids([5, group.rank()]), None, group))
    assert all("different tables" in text for text in raised)


def test_a_state_dict_checks_the_ids(make, torch):
    file = io.BytesIO()
    torch.save(make(with_ids(["a", "b"], initializer=1), Adam()).state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    same, other = (make(with_ids(ids, initializer=0), Adam()) for ids in (["a", "b"], ["b", "a"]))
    same.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"other ids for the tables \['table'\]"):
        other.load_state_dict(saved)
    assert same.weights("table").all()
    assert not other.weights("table").any()


def test_replicas_export_once_and_a_failed_export_raises_on_all(make, tmp_path, monkeypatch):
    monkeypatch.setattr("merlin.loader.sharded.placement._BLOCK_BYTES", 32)
    ranks = in_threads(4, lambda group: make(one_feature(), None, group, 2))
    raised = errors(4, lambda group: ranks[group.rank()].export("table", tmp_path))
    assert all("is a folder" in text for text in raised)
    in_threads(4, lambda g: ranks[g.rank()].export("table", tmp_path / f"{g.rank()}.parquet"))
    [path] = tmp_path.iterdir()
    graph = ["id"] >> EmbeddingOperator.from_file(path)
    assert_close(graph.transform({"id": np.arange(8)})["embeddings"].values, VIDEO, 0)


def test_damage_that_only_one_rank_reads_changes_no_rank(make, tmp_path):
    NumpyEmbedding(one_feature(VIDEO + 1), None, 2).save(tmp_path)
    np.save(tmp_path / "save-0" / "table-0.weights.1.npy", VIDEO[:4])
    ranks = in_threads(2, lambda group: make(one_feature(), None, group))
    assert all("checksum" in text for text in errors(2, lambda g: ranks[g.rank()].load(tmp_path)))
    assert_close(in_threads(2, lambda group: ranks[group.rank()].weights("table"))[0], VIDEO, 0)


def test_a_rank_that_holds_a_whole_table_feeds_an_operator(make):
    tables = make(with_ids(["a", "b"], initializer=VIDEO[:3]), SGD(1))
    graph = ["id"] >> EmbeddingOperator(tables.table("table"))
    tables({"ids": ["b"]})["ids"].sum().backward()
    tables.step()
    assert_close(graph.transform({"id": ["b", "c"]})["embeddings"].values, [VIDEO[1] - 1, VIDEO[2]])
    raised = errors(2, lambda group: make(one_feature(), None, group).table("table"))
    assert all("Other ranks hold rows" in text for text in raised)


def test_replicas_refuse_different_weights(make):
    def run(group):
        sharded = make(one_feature(), None, group, 1)
        for values, ids in [(VIDEO + group.rank(), None), (VIDEO[:1], [group.rank()])]:
            with pytest.raises(ValueError, match=r"Ranks 0 and 1 .* given different values"):
                sharded.set_weights("table", values, ids)
        assert_close(sharded.weights("table"), VIDEO, 0)
        sharded.set_weights("table", VIDEO + 1)
        assert_close(sharded.weights("table"), VIDEO + 1, 0)

    in_threads(2, run)


def test_replicas_whose_new_rows_differ_after_a_load_raise(make, tmp_path):
    make(with_ids([1])).save(tmp_path)

    def run(group):
        drawn = [0]
        features = with_ids([1, 2], initializer=lambda rows: np.full((len(rows), 4), drawn[0]))
        sharded = make(features, None, group, 1)
        sharded.load(tmp_path, strict=False)
        drawn[0] = group.rank()
        sharded.load(tmp_path, strict=False)

    assert all("loaded different values" in each for each in errors(2, run))


def test_ranks_that_find_different_checkpoints_load_neither(make, tmp_path):
    saved = make(one_feature(VIDEO + 1), Adagrad())
    for _ in range(2):
        saved.save(tmp_path, keep=2)
        saved.step()

    def run(group):
        sharded = make(one_feature(), Adagrad(), group)
        with pytest.raises(RuntimeError, match=r"different checkpoints.*step 0.*step 1"):
            sharded.load(tmp_path, step=group.rank())
        assert_close(sharded.weights("table"), VIDEO, 0)

    in_threads(2, run)
