import threading
import time

import pytest

from merlin.loader import LoaderBase
from tests.pipeline.support import batches, grouped, on_ranks, stored


def test_stats_count_only_real_rows_that_were_handed_over():
    loader = LoaderBase(grouped([9, 14]), 4, pad_last=True)
    loader.peek()
    assert (loader.stats()["rows"], loader.stats()["batches"]) == (0, 0)
    batches(loader, 2)
    batches(loader)
    assert (loader.stats()["rows"], loader.stats()["batches"]) == (8 + 23, 2 + 6)


def test_stats_say_where_the_time_went():
    def dawdle(batch):
        time.sleep(0.002)
        return batch

    loader = LoaderBase(grouped([9, 14], lambda _: time.sleep(0.01)), 4, transforms=[dawdle])
    batches(loader)
    stats = loader.stats()
    assert stats["read_seconds"] >= 2 * 0.01
    assert stats["operator_seconds"]["dawdle"] >= 6 * 0.002
    assert min(stats["wait_seconds"], stats["mix_seconds"]) > 0


def test_progress_shows_each_epochs_batches_and_rate(capsys):
    threads = set(threading.enumerate())
    batches(LoaderBase(grouped([23]), 4, progress=True).epochs(2))
    shown = capsys.readouterr().err
    for text in ("epoch 0: 100%", "epoch 1: 100%", "6/6", "rows/s"):
        assert text in shown
    assert set(threading.enumerate()) <= threads


def test_progress_starts_at_a_restored_step(capsys):
    loader, other = (LoaderBase(grouped([23]), 4, progress=shown) for shown in (False, True))
    batches(loader, 4)
    other.load_state_dict(stored(loader))
    batches(other)
    shown = capsys.readouterr().err
    assert ("0/6" in shown, "4/6" in shown, "6/6" in shown) == (False, True, True)


@pytest.mark.parametrize(("rank", "use"), [(1, batches), (0, LoaderBase.peek)])
def test_other_ranks_and_peeking_show_nothing(capsys, rank, use):
    with on_ranks(grouped([23]), 2, 4, progress=True)[rank] as loader:
        use(loader)
    assert capsys.readouterr() == ("", "")
