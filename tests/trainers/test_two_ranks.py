"""The recipes of docs/distributed.md, in two real jobs whose results the tests share."""

import json
from pathlib import Path

import pytest

from tests.processes import free_port, run

pytestmark = pytest.mark.heavy
ROWS, STEPS, SAVED = 203, 26, 36


def launch(folder, *command, **variables):
    """What each of two ranks wrote in the folder, which is the command's last argument."""
    pytest.importorskip("torch")
    run("-m", *command, folder, **variables)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options += ["--start-method=fork", "--run-path", Path(__file__).with_name("torchrun_ranks.py")]
    return launch(tmp_path_factory.mktemp("job"), "tests.trainers.torchrun", *options)


@pytest.fixture(scope="module")
def lightning_ranks(tmp_path_factory):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return launch(tmp_path_factory.mktemp("job"), "tests.trainers.lightning_ranks", **address)


def assert_whole_epochs(steps_by_rank, epochs):
    assert list(map(len, steps_by_rank)) == [epochs * STEPS] * 2
    orders = [
        tuple(row for steps in steps_by_rank for step in steps[at : at + STEPS] for row in step)
        for at in range(0, epochs * STEPS, STEPS)
    ]
    assert list(map(sorted, orders)) == [list(range(ROWS))] * epochs
    assert len(set(orders)) == epochs


def assert_resumed(runs_by_rank):
    for stopped, resumed in runs_by_rank:
        assert stopped[SAVED:] == resumed[:3]
    assert_whole_epochs([stopped[:SAVED] + resumed for stopped, resumed in runs_by_rank], 3)


@pytest.mark.parametrize("recipe", ["with_ddp", "with_accelerate", "with_trainer"])
def test_a_recipe_gives_each_row_once_an_epoch_across_a_restart(ranks, recipe):
    assert_resumed([rank[recipe] for rank in ranks])


def test_the_trainer_evaluates_each_whole_batch_once(ranks):
    rows = [row for rank in ranks for step in rank["evaluated"] for row in step]
    assert len(rows) == len(set(rows)) == 200


@pytest.mark.parametrize(
    ("case", "harm"),
    [
        ("shared", "lose the other rows"),
        ("shared, in workers", "lose the other rows"),
        ("shared, not dispatched", "lose the other rows"),
        ("odd rows", "repeat rows"),
        ("odd steps", "repeat rows"),
        ("budget", "cut the batches of max_tokens"),
        ("lists", "cut the lists of 'history'"),
    ],
)
def test_a_harmful_prepared_dataloader_is_refused_on_every_rank(ranks, case, harm):
    for rank in ranks:
        assert harm in rank["prepared"][case]
        assert "no prepare()" in rank["prepared"][case]


@pytest.mark.parametrize("case", ["even rows", "padded budget"])
def test_a_harmless_prepared_dataloader_gives_each_row_once(ranks, case):
    assert sorted(row for rank in ranks for row in rank["prepared"][case]) == [*range(202)]


def test_a_loader_without_a_global_size_is_refused(ranks):
    assert all("one of 2, according to torch.distributed" in rank["no size"] for rank in ranks)


def test_ranks_that_disagree_on_the_order_are_told_why(ranks):
    for case in ranks[0]["disagreements"]:
        told = "".join(rank["disagreements"][case] for rank in ranks)
        assert f"disagree on {case.partition(',')[0]}," in told, case


def test_a_rank_may_use_a_loader_alone(ranks):
    assert [rank["agreements"] for rank in ranks] == [[""] * 4] * 2


def test_torchrecs_pipeline_trains_a_sharded_dlrm_on_each_row_once(ranks):
    pytest.importorskip("fbgemm_gpu")
    assert_whole_epochs([[rows for rows, _ in rank["dlrm"]] for rank in ranks], 4)
    losses = [loss for _, loss in ranks[0]["dlrm"]]
    assert sum(losses[-STEPS:]) < sum(losses[:STEPS]) / 2


def test_lightnings_launcher_gives_each_row_once_an_epoch_across_a_restart(lightning_ranks):
    assert_resumed([rank["runs"] for rank in lightning_ranks])


def test_lightnings_ranks_share_the_cores(lightning_ranks):
    assert [rank["threads"] for rank in lightning_ranks] == [48, 48]
