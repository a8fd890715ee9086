"""PyTorch's own controls reach the tables, as they reach a dense `torch.nn.Embedding`."""

import copy
import inspect
import io
import pickle

import numpy as np
import pytest

from merlin.loader.sharded import SGD
from tests.sharded.cases import VIDEO, assert_close, one_feature
from tests.sharded.torch_ranks import errors, in_threads

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.heavy

RATE = 0.01
clip_grad_norm_, clip_grad_value_ = torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_


class Model(torch.nn.Module):
    def __init__(self, tables=None):
        super().__init__()
        dense = torch.nn.Embedding.from_pretrained(torch.tensor(VIDEO), freeze=False)
        self.tables = dense if tables is None else tables
        self.head = torch.nn.Linear(4, 1)
        for parameter in self.head.parameters():
            torch.nn.init.constant_(parameter, 0.5)

    def forward(self, *ids):
        ids = torch.tensor(ids)
        is_dense = isinstance(self.tables, torch.nn.Embedding)
        return self.head(self.tables(ids) if is_dense else self.tables({"ids": ids})["ids"]).sum()

    def found(self):
        is_dense = isinstance(self.tables, torch.nn.Embedding)
        rows = self.tables.weight.detach().numpy() if is_dense else self.tables.weights("table")
        return {"rows": rows, "head": self.head.weight.detach().numpy()}


@pytest.fixture
def model(make):
    return Model(make(one_feature(), SGD(RATE)))


def plain(model, optimizer):
    for ids in [(1, 6, 1), (2,)]:
        optimizer.zero_grad()
        model(*ids).backward()
        optimizer.step()


def accumulated(model, optimizer):
    for step in range(120):
        (model(step % 8) / 120).backward()
    optimizer.step()


def with_closures(model, optimizer):
    def closure():
        optimizer.zero_grad()
        model(1).backward()

    model(0).backward()
    optimizer.step(closure)
    optimizer.zero_grad()
    model(2).backward()
    optimizer.step(closure=lambda: model(3).backward())


def cleared_by(clear):
    def loop(model, optimizer):
        model(0).backward()
        clear(model, optimizer)
        model(1).backward()
        optimizer.step()
        clear(model, optimizer)
        model(2).backward()
        clear(model, optimizer)
        optimizer.step()

    return loop


def changed_by(change):
    def loop(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            (1000 * model(1, 6, 1)).backward()
            model(1).backward()
            change(list(model.parameters()))
            optimizer.step()

    return loop


def halve(parameters):
    for each in parameters:
        each.grad.data.mul_(1e-3)
        each.grad = each.grad / 2


def replace_by_clamped(parameters):
    for each in parameters:
        each.grad = torch.clamp(each.grad, min=-700, max=700)


def assign_clamped(parameters):
    for each in parameters:
        each.grad.data = each.grad.data.clip(-700, 700)
        each.grad.data = each.grad.data / 1000


def replaced_by(change):
    def replace(parameters):
        for each in parameters:
            each.grad = change(each.grad)

    return replace


def round_in_one_buffer(parameters):
    gradients = [each.grad for each in parameters]
    buffer = (torch.cat([each.flatten() for each in gradients]) / 4).half()
    for each, part in zip(gradients, buffer.split([*map(torch.numel, gradients)]), strict=True):
        each.copy_(part.view_as(each))


def scale_what_was_kept(parameters):
    gradients = [each.grad for each in parameters]
    norm = torch.linalg.vector_norm(torch.stack([*map(torch.linalg.vector_norm, gradients)]))
    for each in gradients:
        each.detach().div_(norm)


def log_and_clip(parameters):
    assert all(each.grad.norm() > 0 for each in parameters)
    clip_grad_norm_(parameters, 1)
    assert all(each.grad.abs().max() > 0 for each in parameters)


def then_validated(model, optimizer):
    plain(model, optimizer)
    with torch.no_grad():
        model(1)


def frozen(model, optimizer):
    for parameter in model.parameters():
        parameter.requires_grad = False
    model.head.requires_grad_(True)
    model(0).backward()
    optimizer.step()
    model.tables.requires_grad_(False)
    model.requires_grad_(True)
    plain(model, optimizer)


def scaled(clips=False, fused=False):
    def loop(model, optimizer):
        optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True) if fused else optimizer
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for factor in [1, 2, np.inf, 3, 1, np.nan, 2]:
            optimizer.zero_grad()
            scaler.scale(factor * model(1, 6, 1)).backward()
            if clips:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2**16, 2**17, 2**16, 2**16, 2**17, 2**16, 2**16]

    return loop


LOOPS = {
    "plain": plain,
    "accumulated": accumulated,
    "closures": with_closures,
    "the optimizer clears": cleared_by(lambda _, optimizer: optimizer.zero_grad()),
    "the model clears": cleared_by(lambda model, _: model.zero_grad()),
    "cleared to zero": cleared_by(lambda model, _: model.zero_grad(set_to_none=False)),
    "norm": changed_by(lambda each: clip_grad_norm_(each, 1)),
    "norm, foreach": changed_by(lambda each: clip_grad_norm_(each, 1, foreach=True)),
    "norm of order 1": changed_by(lambda each: clip_grad_norm_(each, 1, 1)),
    "largest entry": changed_by(lambda each: clip_grad_norm_(each, 1, np.inf)),
    "value": changed_by(lambda each: clip_grad_value_(each, 700)),
    "value, foreach": changed_by(lambda each: clip_grad_value_(each, 700, foreach=True)),
    "clamped by hand": changed_by(lambda each: [one.grad.data.clamp_(-700, 700) for one in each]),
    "replaced by a clamped copy": changed_by(replace_by_clamped),
    "assigned a clamped copy": changed_by(assign_clamped),
    "copied from a clamped copy": changed_by(
        lambda each: [one.grad.copy_(one.grad.clamp(-700, 700)) for one in each]
    ),
    "scaled after the norm": changed_by(scale_what_was_kept),
    "logged": changed_by(log_and_clip),
    "multiplied by zero": cleared_by(
        lambda model, _: [one.grad.mul_(0) for one in model.parameters() if one.grad is not None]
    ),
    "then validated": then_validated,
    "scaled by hand": changed_by(halve),
    "frozen": frozen,
    "scaler": scaled(),
    "scaler and norm": scaled(clips=True),
    "scaler, fused": scaled(fused=True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps_too", [False, True])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_trains_the_tables_as_it_does_a_dense_embedding(model, loop, steps_too):
    dense = Model()
    loop(dense, torch.optim.SGD(dense.parameters(), RATE))
    loop(model, torch.optim.SGD(model.parameters(), RATE))
    if steps_too:
        steps = model.tables.steps
        model.tables.step()
        assert model.tables.steps == steps
    for name, expected in dense.found().items():
        np.testing.assert_allclose(model.found()[name], expected, rtol=1e-4, atol=1e-5)
    assert not np.array_equal(model.found()["rows"], VIDEO)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("holds_tables", [False, True])
def test_a_step_after_the_optimizer_has_cleared_its_gradients_still_trains(
    model, holds_tables, scales
):
    optimizer = torch.optim.SGD((model if holds_tables else model.head).parameters(), 0)
    scaler = torch.amp.GradScaler("cpu", enabled=scales)
    for _ in range(2):
        scaler.scale(model(1)).backward()
        scaler.step(optimizer)
        model.zero_grad()
        model.tables.step()
        scaler.update()
    assert model.tables.steps == 2
    assert_close(model.found()["rows"][1], VIDEO[1] - RATE)


def test_tables_in_no_optimizer_refuse_to_go_on_untrained(model):
    optimizer = torch.optim.SGD(model.head.parameters(), RATE)
    model(1).backward()
    optimizer.step()
    model.zero_grad()
    with pytest.raises(RuntimeError, match=r"call tables\.step\(\)"):
        model(1)
    model.tables.step()
    model.tables.requires_grad_(False)
    plain(model, optimizer)
    assert_close(model.found()["rows"], VIDEO - (np.arange(8) == 1)[:, None] * RATE / 2)


def test_a_loop_that_always_clears_before_the_tables_step_is_refused(model):
    for _ in range(10):
        model(1).backward()
        model.zero_grad()
        model.tables.step()
    with pytest.raises(RuntimeError, match=r"Call tables\.step\(\) before you clear"):
        model(1)
    model(1).backward()
    model.tables.step()
    model.zero_grad()
    assert_close(model.found()["rows"][1], VIDEO[1] - RATE / 2)


def test_a_compiled_optimizer_steps_the_tables(model):
    for each in (model, dense := Model()):
        optimizer = torch.optim.SGD(each.parameters(), RATE)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        plain(each, optimizer)
    assert_close(model.found(), dense.found())


def test_tables_wait_for_their_own_optimizer(model):
    own, other = (torch.optim.SGD(each.parameters(), 0) for each in (model.tables, model.head))
    for _ in range(2):
        model(1).backward()
        other.step()
    assert model.tables.steps == 0
    own.step()
    assert_close(model.found()["rows"][1], VIDEO[1] - RATE)


@pytest.mark.parametrize(
    "change",
    [
        replaced_by(lambda gradient: gradient.half().float()),
        replaced_by(lambda gradient: (gradient / 3).bfloat16().float()),
        lambda each: [one.grad.data.copy_(one.grad.to(torch.float16)) for one in each],
        round_in_one_buffer,
        replaced_by(lambda gradient: (gradient / 2).clamp(-30, 30).half().float() * 3),
        replaced_by(lambda gradient: gradient.clone().div_(2).clamp_(-30, 30)),
        lambda each: clip_grad_value_(each, 1e-4, foreach=True),
        lambda each: clip_grad_value_(each, 1e-4, foreach=False),
    ],
)
def test_rounded_and_tiny_gradients_train_the_tables(make, change):
    model = Model(make(one_feature(), SGD(1)))
    for each in (model, dense := Model()):
        (100 * each(1, 6, 1)).backward()
        change(list(each.parameters()))
        torch.optim.SGD(each.parameters(), 1).step()
    ours, expected = (each.found()["rows"] - VIDEO for each in (model, dense))
    np.testing.assert_allclose(ours, expected, rtol=0.02)


@pytest.mark.filterwarnings("ignore:Sharded tables and their activations stay float32")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision_trains_the_tables(model, dtype):
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 0)
    model.head(model.tables({"ids": [1]})["ids"].to(dtype)).sum().backward()
    model.to(dtype)
    optimizer.step()
    assert_close(model.tables.weights("table")[1], VIDEO[1] - RATE / 2)


@pytest.mark.parametrize("hook", ["fp16_compress_hook", "bf16_compress_hook"])
def test_compressing_the_dense_gradients_leaves_the_tables_exact(make, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def run(group):
        model = Model(make(one_feature(), SGD(RATE), group))
        parallel = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        compress = getattr(default_hooks, hook)
        # Under another name, since DDP allows bfloat16 by name only where there is NCCL.
        parallel.register_comm_hook(group, lambda state, bucket: compress(state, bucket))
        plain(parallel, torch.optim.SGD(parallel.parameters(), 0))
        return model.found()["rows"]

    counts = np.bincount([1, 6, 1, 2], minlength=8)[:, None]
    assert_close(in_threads(2, run)[0], VIDEO - counts * RATE / 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda gradient: gradient + 0.1,
        lambda gradient: gradient.sign(),
        lambda gradient: gradient.tanh(),
        lambda gradient: torch.minimum(gradient / 2, torch.tensor(0.1)),
        lambda gradient: (gradient / 1e3).half().float(),
        lambda gradient: (gradient / 1e6).half().float(),
        lambda gradient: gradient * (gradient.abs() > 0.01),
        lambda gradient: gradient / (gradient.norm() + 1e-6),
        lambda gradient: gradient / (gradient**2).sum().sqrt(),
    ],
)
def test_a_change_that_the_tables_cannot_repeat_is_refused(model, change):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    model(1).backward()
    replaced_by(change)(model.parameters())
    with pytest.raises(RuntimeError, match="leave that parameter out"):
        optimizer.step()
    assert_close(model.found(), Model().found(), 0)
    optimizer.zero_grad()
    model(1).backward()
    replaced_by(change)(one for name, one in model.named_parameters() if name[-6:] != "anchor")
    optimizer.step()
    assert_close(model.found()["rows"][1], VIDEO[1] - RATE / 2)


def test_a_gradient_that_was_kept_from_an_earlier_pass_is_refused(model):
    model(1).backward()
    kept = model.tables.anchor.grad.clone()
    model.zero_grad()
    model(2).backward()
    model.tables.anchor.grad += kept
    with pytest.raises(RuntimeError, match="putting an earlier one back"):
        model.tables.step()
    model.tables.zero_grad()
    model.tables.anchor.grad = kept
    with pytest.raises(RuntimeError, match="putting an earlier one back"):
        model.tables.step()


def test_averaging_tables_that_learn_is_refused(model):
    averaged = torch.optim.swa_utils.AveragedModel
    with pytest.raises(ValueError, match="only the dense part"):
        averaged(model)
    averaged(model.head).update_parameters(model.head)
    model.tables.requires_grad_(False)
    assert averaged(model)(1) == model(1)


def test_the_error_tells_how_to_step_the_tables_less_often(model):
    def loop(model, step):
        optimizer = torch.optim.SGD(model.head.parameters(), RATE)
        for row in range(4):
            optimizer.zero_grad()
            model(row).backward()
            optimizer.step()
            if row % 2:
                step()

    twin, dense = copy.deepcopy(model), Model()
    with pytest.raises(RuntimeError, match=r"own = torch.optim.SGD\(tables.parameters\(\)\)"):
        loop(twin, twin.tables.step)
    loop(model, torch.optim.SGD(model.tables.parameters()).step)
    second = torch.optim.SGD(dense.tables.parameters(), RATE)
    loop(dense, lambda: (second.step(), second.zero_grad()))
    assert model.tables.steps == 2
    assert_close(model.found(), dense.found())


@pytest.mark.usefixtures("model")
def test_pytorchs_methods_are_wrapped_once_and_look_the_same(make):
    in_threads(4, lambda group: make(one_feature(), SGD(), group))
    parallel = torch.nn.parallel.DistributedDataParallel
    for method in (torch.amp.GradScaler.scale, parallel.__init__):
        original = method.__wrapped__
        assert original.__code__.co_filename == inspect.getfile(inspect.getmodule(original))
        assert inspect.signature(method) == inspect.signature(original)
        assert method.__doc__ == original.__doc__
        assert pickle.loads(pickle.dumps(method)) is method


@pytest.mark.usefixtures("model")
@pytest.mark.filterwarnings("error:backward hook")
def test_a_model_without_tables_is_scaled_compiled_and_pickled_as_ever():
    weight, scaler = torch.nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 0.25)
    torch.save(loss := scaler.scale(outputs=2 * weight), io.BytesIO())
    loss.backward()
    torch.compile(lambda: scaler.scale(weight), backend="eager")().backward()
    scaler.unscale_(optimizer)
    torch.compile(optimizer.step, backend="eager")()
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["params"] == [0.25]


def test_a_copy_takes_the_gradients_along_and_has_an_anchor_of_its_own(model):
    model(1).backward()
    twin = copy.deepcopy(model)
    model.zero_grad()
    for each in (model, twin):
        torch.optim.SGD(each.parameters(), 0).step()
    assert_close(model.found()["rows"], VIDEO, 0)
    assert_close(twin.found()["rows"][1], VIDEO[1] - RATE / 2)


@pytest.mark.parametrize("model_parallel_size", [4, 2])
def test_every_rank_clips_by_the_norm_of_the_mean_gradient(make, model_parallel_size):
    batches, dense = [(1, 6), (1,), (2, 3, 1), (6,)], Model()
    sum(dense(*ids) / 4 for ids in batches).backward()
    expected = float(clip_grad_norm_(dense.tables.parameters(), 0.1))
    torch.optim.SGD(dense.tables.parameters(), RATE).step()

    def run(group):
        model = Model(make(one_feature(), SGD(RATE), group, model_parallel_size))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        model(*batches[group.rank()]).backward()
        norm = clip_grad_norm_(model.tables.parameters(), 0.1)
        optimizer.step()
        return float(norm), model.found()["rows"]

    norms, rows = zip(*in_threads(4, run), strict=True)
    assert norms == (norms[0],) * 4 == pytest.approx([expected] * 4)
    assert_close(rows[0], dense.found()["rows"])


def test_an_overflow_in_one_ranks_tables_makes_every_scaler_skip(make):
    def run(group):
        tables, scaler = make(one_feature(), SGD(1), group), torch.amp.GradScaler("cpu", 8.0)
        optimizer = torch.optim.SGD(tables.parameters(), 0)
        for factor in (np.inf if group.rank() else 1, 1):
            scaler.scale(tables({"ids": [1]})["ids"].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), tables.steps, tables.skipped_steps, tables.weights("table")[1]

    for *numbers, row in in_threads(2, run):
        assert numbers == [4, 1, 1]
        assert_close(row, VIDEO[1] - 1)


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "SGD"])
def test_an_optimizers_state_loads_with_or_without_an_anchor(make, model, kind):
    old = getattr(torch.optim, kind)(model.head.named_parameters(), RATE)
    model(1).backward()
    old.step()
    model.tables.step()
    stored, twin = copy.deepcopy(old.state_dict()), copy.deepcopy(model)
    for _ in range(2):
        new = getattr(torch.optim, kind)(twin.named_parameters(), 5.0)
        new.load_state_dict(stored)
        stored = copy.deepcopy(new.state_dict())
    for each, optimizer in [(model, old), (twin, new)]:
        optimizer.zero_grad()
        each(2).backward()
        optimizer.step()
    model.tables.step()
    assert_close(twin.found(), model.found(), 0)


def test_lightning_steps_and_clips_the_tables(model):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return 100 * self.model(int(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    for each in (model, dense := Model()):
        lightning.Trainer(accelerator="cpu", **options, **quiet).fit(Module(each), range(4))
    assert model.tables.steps == 2
    assert_close(model.found(), dense.found())


@pytest.mark.parametrize("saved", [lambda model: model.state_dict(), lambda model: model])
def test_a_rank_that_lacks_rows_cannot_be_pickled(make, saved):
    def model_of(**options):
        return in_threads(2, lambda group: Model(make(one_feature(), SGD(), group, **options)))[0]

    with pytest.raises(RuntimeError, match=r"tables\.save\(folder\)"):
        torch.save(saved(model_of()), io.BytesIO())
    with pytest.raises(RuntimeError, match="file_per_rank=True"):
        torch.save(copy.deepcopy(model_of().state_dict()), io.BytesIO())
    for options in ({"model_parallel_size": 1}, {"file_per_rank": True}):
        torch.save(model_of(**options).state_dict(), file := io.BytesIO())
        model_of(**options).load_state_dict(torch.load(io.BytesIO(file.getvalue())))


@pytest.mark.parametrize("model_parallel_size", [2, 1])
def test_ranks_that_were_not_all_restored_are_refused(make, tmp_path, model_parallel_size):
    make(one_feature(VIDEO + 1), SGD()).save(tmp_path)
    ranks = in_threads(2, lambda group: make(one_feature(), SGD(), group, model_parallel_size))

    def restore(rank):
        ranks[rank].load_state_dict(ranks[rank].state_dict())

    def look_up(group):
        return ranks[group.rank()]({"ids": [1]})["ids"].detach()

    restore(0)
    for call in (look_up, lambda group: ranks[group.rank()].save(tmp_path)):
        assert all("must restore a ShardedEmbedding alike" in each for each in errors(2, call))
    restore(1)
    assert_close(in_threads(2, look_up), [VIDEO[1:2]] * 2)
    restore(0)
    in_threads(2, lambda group: ranks[group.rank()].load(tmp_path))
    assert_close(in_threads(2, look_up), [VIDEO[1:2] + 1] * 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch has removed it")
def test_tracing_is_refused(model):
    with pytest.raises(RuntimeError, match="outside the traced model"):
        torch.jit.trace(lambda ids: model.tables({"ids": ids})["ids"], torch.tensor([1]))
