import os
import pickle
import re
import socket
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig
from tests import processes
from tests.examples.dlrm_ranks import EXAMPLES, LAYOUTS, run
from tests.sharded.cases import ACTIVATIONS, USER, VIDEO, assert_close, random_lists, tpu_features
from tests.sharded.torch_ranks import in_processes

pytestmark = pytest.mark.heavy
TABLES = ["C1", "C2", "C3", "C4", "C5"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A user's own data, in which C2 is a bag of ids and C4 is text."""
    folder, rng, rows = tmp_path_factory.mktemp("dlrm"), np.random.default_rng(0), 403
    columns = {name: rng.integers(0, 80, rows) for name in ["I1", "I2", *TABLES]}
    columns |= {"C2": random_lists(rng, rows, 80), "C4": columns["C4"].astype(str)}
    (folder / "data").mkdir()
    table = pa.table(columns | {"label": rng.integers(0, 2, rows)})
    pq.write_table(table, folder / "data" / "part.parquet", row_group_size=70)
    return folder


@pytest.fixture(scope="module")
def endings(folder):
    pytest.importorskip("torch")
    from merlin.loader.sharded.torch import ShardedEmbedding

    job = partial(run, folder, pickle.dumps(ShardedEmbedding(tpu_features())))
    return [future.exception() for future in in_processes(4, job, folder)]


@pytest.fixture(scope="module")
def ranks(folder, endings):
    for rank, ending in enumerate(endings):
        if not (folder / f"rank-{rank}.npy").exists():
            raise ending
    return [np.load(folder / f"rank-{rank}.npy", allow_pickle=True).item() for rank in range(4)]


@pytest.fixture(scope="module")
def single_process(ranks):
    """The weights after 20 steps of plain PyTorch on the four ranks' batches together."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    initial = {name: one for name, one in ranks[0]["initial"].items() if " " not in name}
    weights = {name: torch.tensor(one, requires_grad=True) for name, one in initial.items()}
    optimizer = torch.optim.Adagrad(weights.values(), initial_accumulator_value=1e-3, eps=0)

    def linear(name, inputs):
        return functional.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def embed(name, batch):
        if name in batch:
            return weights[name][batch[name]]
        ids, offsets = batch[f"{name}__values"], batch[f"{name}__offsets"]
        return functional.embedding_bag(ids, weights[name], offsets[:-1], mode="sum")

    for step, parts in enumerate(zip(*(rank["batches"] for rank in ranks), strict=True), 1):
        parts = [{name: torch.tensor(part[name]) for name in part} for part in parts]
        numbers, labels = (torch.cat([p[name] for p in parts]) for name in ("numbers", "label"))
        bottom = linear("bottom.2", linear("bottom.0", numbers).relu()).relu()
        vectors = [bottom, *(torch.cat([embed(name, p) for p in parts]) for name in TABLES)]
        products = [(a * b).sum(1) for i, a in enumerate(vectors) for b in vectors[:i]]
        hidden = linear("top.0", torch.column_stack([bottom, *products])).relu()
        logits = linear("top.4", linear("top.2", hidden).relu())[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / 32
        optimizer.param_groups[0]["lr"] = 0.02 * min(step / 5, (5 / step) ** 0.5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert step == 20
    sums = {f"{name} accumulators": optimizer.state[weights[name]]["sum"] for name in TABLES}
    return {name: one.detach().numpy() for name, one in (weights | sums).items()}


def margin(name):
    return 0 if name.endswith("accumulators") else 1e-5


def assert_same_model(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-4, margin(name), err_msg=name)


def test_the_twenty_steps_have_uneven_last_batches_and_move_every_weight(ranks, single_process):
    assert [len(rank["batches"][11]["label"]) for rank in ranks] == [3, 3, 3, 2]
    for name, initial in ranks[0]["initial"].items():
        assert not np.allclose(single_process[name], initial, 1e-3, 10 * margin(name)), name


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_four_processes_train_as_one_does_on_the_global_batch(ranks, single_process, layout):
    assert_same_model(ranks[0][layout], single_process)
    for rank in ranks[1:]:
        assert_close(rank[layout], ranks[0][layout], 0)


def test_model_and_loader_resume_together_on_another_layout(folder, ranks, single_process):
    assert [rank["resumed at"] for rank in ranks] == [7] * 4
    assert_same_model(ranks[3]["resumed"], single_process)
    assert sorted(os.listdir(folder / "resumed")) == ["step-20", "workflow"]


def test_the_numpy_engine_loads_what_the_processes_saved(folder, ranks):
    features = [FeatureConfig(name, TableConfig(name, 50, 4)) for name in TABLES]
    sharded = ShardedEmbedding(features, Adagrad(), 3)
    sharded.load(folder / "mod-4" / "step-20")
    assert sharded.step == 20
    for name in TABLES:
        assert_close(sharded.weights(name), ranks[0]["mod", 4][name], 0)


def test_the_auc_is_the_share_of_pairs_in_order(ranks):
    scores, labels = (np.concatenate([r[name] for r in ranks]) for name in ("scores", "labels"))
    expected = (scores[labels == 1, None] > scores[labels == 0]).mean()
    assert [rank["auc"] for rank in ranks] == pytest.approx([expected] * 4, abs=0.005)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_known_answers_hold_with_one_sample_in_each_process(ranks, layout):
    video, user = VIDEO.copy(), USER.copy()
    video[:2] -= 0.1 * np.array([[8, 13, 18, 23], [12, 17, 22, 27]])
    user[:4] -= 0.1 * np.array([[2 / 3, 1]] * 3 + [[6, 7]])
    found = [dict(rank["known", *layout]) for rank in ranks]
    assert_close(found[0]["slots"], [0.90024936, 4.9002495, 33.800995], 1e-6)
    for rank, own in enumerate(found):
        del own["slots"]
        activations = {name: rows[rank] for name, rows in ACTIVATIONS.items()}
        assert_close(own, activations | {"video": video, "user": user, "loss": 335})


def test_tables_made_before_the_process_group_are_refused(ranks):
    assert all("after init_process_group" in rank["made too early"] for rank in ranks)


def test_a_process_that_dies_does_not_hang_the_others(ranks, endings):
    for ending in endings[:3]:
        assert re.search("closed by peer|reset by peer|Broken pipe", str(ending)), ending


def test_it_starts_on_two_ranks_goes_on_under_python_and_learns(tmp_path):
    torch = pytest.importorskip("torch")
    example = [EXAMPLES / "dlrm.py", tmp_path, "--rows=20000", "--buckets=1000"]
    example += ["--dim=8", "--warmup-steps=5", "--batch-size=1024"]

    # What torchrun sets up, but its own store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = torch.distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    agent = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port)}
    agent["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    processes.run(*example, "--batch-size=256", "--stop-at=3", size=2, **agent)
    resumed, _, last = processes.run(*example)[0].splitlines()
    assert resumed == "resumed at step 3"
    assert last.startswith("epoch 1: step 38,")  # 1,536 rows, and then 17 and 18 steps.
    assert float(last.split()[-1]) > 0.62  # Chance would give 0.5, give or take 0.015.


def test_distributed_checkpoint_stores_every_ranks_rows_and_replicas_clip_alike(ranks):
    for rank in ranks:
        uninterrupted, resumed, steps = rank["distributed checkpoint"]
        assert steps == 4
        np.testing.assert_allclose(resumed, uninterrupted, atol=1e-6)
        assert np.array_equal(uninterrupted, ranks[0]["distributed checkpoint"][0])
