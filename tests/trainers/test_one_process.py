"""A loader inside a `DataLoader`, by itself and under Lightning, Accelerate and `Trainer`."""

import copy
import os
import pickle
import tempfile

import pytest

from merlin.loader import Dataset
from merlin.loader.ops import EmbeddingOperator, Padding

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from merlin.loader.frameworks.torch import workers  # noqa: E402
from merlin.loader.torch import Loader  # noqa: E402
from tests.trainers.jobs import Recorder, make_loader, recipes  # noqa: E402

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::merlin.loader.errors.PerformanceWarning"),
]


def small(**options):
    return make_loader(rows=23, **options)


def ids(steps):
    return [features["id"].tolist() for features, _ in steps]


def in_workers(loader, count=2, **options):
    return DataLoader(loader, batch_size=None, num_workers=count, **options)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_each_pass_of_workers_is_the_next_epoch_whatever_pytorchs_seed(options):
    wrapped, reference = in_workers(small(drop_last=True), **options), small(drop_last=True)
    for _ in range(3):
        torch.manual_seed(0)
        assert ids(wrapped) == ids(reference)


def test_workers_that_get_a_pickled_loader_count_epochs_too():
    loader, reference = small(), small()
    assert ids(in_workers(loader)) == ids(reference)
    assert ids(in_workers(loader, 1, multiprocessing_context="spawn")) == ids(reference)


def test_passes_of_workers_may_overlap_and_differ_in_number():
    loader, reference = small(), small()
    passes = []
    for count in (2, 1, 2):
        steps = iter(in_workers(loader, count))
        passes.append(([next(steps)], steps))
    assert [ids([*first, *rest]) for first, rest in passes] == [ids(reference) for _ in range(3)]


def test_workers_go_on_from_where_the_loader_was_last_placed():
    loader, reference = small(), small()
    wrapped = in_workers(loader.epochs(2))
    first = ids(wrapped)
    loader.set_epoch(0)
    assert ids(wrapped) == first
    next(reference)
    loader.load_state_dict(reference.state_dict())
    assert ids(wrapped) + ids(wrapped) == ids(small().epochs(4))[1:]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_the_epoch_follows_the_workers_and_set_epoch_reaches_them(options):
    loader, reference = small(), small()
    wrapped = in_workers(loader, **options)
    for epoch in range(2):
        assert loader.epoch == epoch
        loader.set_epoch(loader.epoch)
        assert ids(wrapped) == ids(reference)
    for epoch in (0, 5, 0):
        loader.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert ids(wrapped) == ids(reference)
    assert [ids(each) for each in (loader, wrapped, loader)] == [ids(reference) for _ in range(3)]
    reference.set_epoch(7)
    next(reference)
    loader.load_state_dict(reference.state_dict())
    assert ids(wrapped) == ids(next(reference) for _ in range(5))
    assert loader.epoch == 8


def test_a_state_is_refused_while_the_workers_position_is_unknown():
    loader = small()
    wrapped = in_workers(loader, 1)
    steps = iter(wrapped)
    next(steps)
    with pytest.raises(ValueError, match="Iterate the loader directly"):
        loader.state_dict()
    assert loader.epoch == 0
    list(steps)
    loader.set_epoch(loader.epoch)
    assert [loader.state_dict()[name] for name in ("epoch", "stages")] == [1, []]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_counts_its_workers_passes_by_itself(duplicate):
    loader, reference = small(), small()
    first, second, before = ids(reference), ids(reference), duplicate(loader)
    assert ids(in_workers(loader, 1)) == first
    passes = [ids(in_workers(each, 1)) for each in (before, duplicate(loader), loader)]
    assert passes == [first, second, second]


def test_a_worker_that_peeks_stays_with_the_others():
    def peek(worker):
        if worker == 0:
            torch.utils.data.get_worker_info().dataset.peek()

    wrapped, reference = in_workers(small(), worker_init_fn=peek), small()
    assert [ids(wrapped), ids(wrapped)] == [ids(reference), ids(reference)]


def test_a_table_that_is_being_trained_is_refused_in_a_worker():
    loader = small(transforms=[EmbeddingOperator(torch.nn.Embedding(23, 2), "id")])
    with pytest.raises(ValueError, match=r"being trained.*num_workers=0"):
        list(in_workers(loader, 1))


def test_the_file_that_workers_sign_is_removed_at_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    list(in_workers(small()))
    assert len(list(tmp_path.glob(f"*-{os.getpid()}-*"))) == 1
    workers._remove_files()
    assert list(tmp_path.glob("merlin-*")) == []


@pytest.fixture
def prepare():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    return lambda loader: accelerator.prepare(DataLoader(loader, batch_size=None))


@pytest.mark.parametrize("lists", ["flat", "columns", "native"])
@pytest.mark.parametrize("columns", [None, ["history", "label"]])
def test_accelerate_may_not_cut_lists(prepare, lists, columns):
    with pytest.raises(ValueError, match=r"cut the lists of 'history'.*no prepare\(\)"):
        list(prepare(small(lists=lists, columns=columns)))


def test_accelerate_may_take_dense_steps_in_one_process(prepare):
    padded, reference = prepare(small(transforms=[Padding(3)])), small()
    assert [ids(padded), ids(padded)] == [ids(reference), ids(reference)]
    mapped = small().map(lambda features, label: ({"id": features["id"]}, label))
    assert ids(prepare(mapped)) == ids(small())


def test_accelerate_goes_on_from_a_restored_position_but_gives_no_state_within_a_pass(prepare):
    loader, reference = small(columns=["id", "label"]), small(columns=["id", "label"])
    reference.set_epoch(2)
    next(reference)
    loader.load_state_dict(reference.state_dict())
    wrapped = prepare(loader)
    assert ids(wrapped) == ids(next(reference) for _ in range(5))
    assert loader.state_dict() == reference.state_dict()
    steps = iter(wrapped)
    assert ids(next(steps) for _ in range(5)) == ids(reference)[:5]
    with pytest.raises(ValueError, match=r"reads ahead.*no prepare\(\)"):
        loader.state_dict()
    wrapped.set_epoch(0)
    assert ids(wrapped) == ids(small(columns=["id", "label"]))


def test_a_plain_trainer_says_what_to_override(tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    with pytest.raises(ValueError, match=r"batches for one row.*get_train_dataloader"):
        transformers.Trainer(Recorder(), arguments, train_dataset=small()).train()


@pytest.mark.parametrize(
    ("batch_size", "together", "saved", "is_refused"),
    [(2, 1, 8, True), (8, 1, 4, True), (8, 1, 6, True), (2, 2, 8, False), (4, 1, 6, False)],
)
def test_a_resized_trainer_gives_the_unseen_rows_or_raises(
    tmp_path, batch_size, together, saved, is_refused
):
    transformers = pytest.importorskip("transformers")

    class Model(Recorder):
        def forward(self, id, labels):
            return {"loss": super().forward({"id": id}, labels)}

    def train(batch_size, together, checkpoint=None):
        options = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": saved}
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, gradient_accumulation_steps=together, **options
        )
        rows = Dataset({"id": range(24), "label": [1.0] * 24}, targets="label")
        recipes()["train_with_trainer"](
            model := Model(), arguments, Loader(rows, batch_size, shuffle=True), checkpoint
        )
        return [row for batch in model.seen for row in batch]

    whole, checkpoint = train(4, 1), tmp_path / f"checkpoint-{saved}"
    if is_refused:
        with pytest.raises(ValueError, match=r"repeat or skip rows.*earlier ranks, batch_size"):
            train(batch_size, together, checkpoint)
    else:
        assert sorted(train(batch_size, together, checkpoint)) == sorted(whole[4 * saved :])
