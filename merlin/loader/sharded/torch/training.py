"""The gradients that a rank holds between `backward` and the step, and the step itself."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from merlin.loader.sharded.engine import SkippedRun
from merlin.loader.sharded.placement import PlacedTable
from merlin.loader.sharded.torch import hooks
from merlin.loader.sharded.torch.anchor import Probe, check_unset, limit_in, new_anchor
from merlin.loader.sharded.torch.gradients import OverflowReport, Pending, by_shard, is_finite
from merlin.loader.sharded.torch.group import ShardGroup
from merlin.loader.sharded.torch.requests import Runs, ShardRuns, sum_by_row, update

_NOT_STEPPED = (
    "An optimizer has stepped, but the gradients of the sharded tables are unused, so they would "
    "never learn. Give the optimizer tables.parameters() too, call tables.step() after its step, "
    "or freeze the tables with tables.requires_grad_(False). To step them less often, keep an "
    "optimizer for them alone, own = torch.optim.SGD(tables.parameters()), call own.step() in "
    "place of tables.step(), and clear the rest with optimizer.zero_grad(), not model.zero_grad()."
)
_MOST_CLEARED = 10
_CLEARED = (
    f"The gradients of the sharded tables were cleared before tables.step() {_MOST_CLEARED} times "
    "in a row, so they learn nothing. Call tables.step() before you clear the model's gradients."
)


class Training:
    """Is the `Owner` of the anchor's probe, and the `Tables` that `hooks` tells of steps."""

    def __init__(self, group: ShardGroup) -> None:
        self._group, self.anchor = group, new_anchor(group.shard.device)
        self.steps = self.skipped_steps = 0
        self._skipped_run, self._overflow_report = SkippedRun(), OverflowReport()
        self._pending: dict[str, Pending] = defaultdict(list)
        self._is_due = False  # Only what all ranks do makes a step due, or done.
        self._is_done = False  # By an optimizer, which leaves nothing for `step` to do.
        self._cleared_steps = 0  # In a row, that found their gradients cleared.
        self._passes = 0  # Backward ones.
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.drop()
        hooks.follow(self)

    def drop(self) -> None:
        """Forget the gradients, and all that was known of them."""
        self._pending.clear()
        self._limit, self._scale, self._backward = math.inf, 1.0, -1
        self._scaler: GradScaler | None = None
        self._probe: Probe | None = None
        self._is_probed = self._is_unscaled = self._is_passed_over = False
        self.anchor.grad = None

    def refusal(self) -> Exception | None:
        """Why there must be no further lookup."""
        if self._cleared_steps >= _MOST_CLEARED:
            self._cleared_steps = 0
            return RuntimeError(_CLEARED)
        return RuntimeError(_NOT_STEPPED) if self._is_passed_over else None

    def watched(self, table: PlacedTable, runs: ShardRuns, sums: Tensor) -> Tensor:
        """The result of a lookup, whose gradient autograd will leave here."""

        def keep(leaf: Tensor) -> None:
            assert leaf.grad is not None
            if self._backward != (backward := hooks.current_backward()):
                self._begin(backward)
            self._pending[table.name].append((runs, leaf.grad.detach()))
            leaf.grad = None

        self._is_due = True
        if table.optimizer and self.anchor.requires_grad and torch.is_grad_enabled():
            sums = sums.detach().requires_grad_()
            sums.register_post_accumulate_grad_hook(keep)  # type: ignore[no-untyped-call]
        return sums

    def step(self, scaler: GradScaler | None) -> None:
        """The step that the user asks for."""
        if self._is_done and not self._is_due:
            return
        had_gradients = bool(self._pending)
        self.withdraw()
        self._cleared_steps = self._cleared_steps + 1 if had_gradients and not self._pending else 0
        scaler = scaler if scaler is not None and scaler.is_enabled() else self._scaler
        if scaler is not None and not self._is_unscaled:
            self._multiply(1 / (self._scale if scaler is self._scaler else scaler.get_scale()))
        was_done, self._is_done = self._is_done, False
        self._update(scaler, counts_empty=not was_done)

    def step_with(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that holds the anchor."""
        if not self._is_due:
            return
        self._is_done = True
        # A scaler leaves it to a fused optimizer to unscale, and to skip.
        if getattr(optimizer, "found_inf", False):
            self._skip(expected=True)
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            self._multiply(1 / float(scale))
        self._update(None, counts_empty=False)

    def pass_over(self) -> None:
        """An optimizer without the anchor has stepped, so the next `zero_grad` is not for us."""
        if not self.optimizers and self._is_probed:
            self.withdraw()
            self._is_passed_over = bool(self._pending)

    def offer(self) -> None:
        """Give the anchor a fresh probe, if there are gradients for it to stand for."""
        if self._pending:
            self._plant()

    def withdraw(self) -> None:
        """Take the probe away, and do to the gradients what has been done to it."""
        if self._probe is not None and self._is_probed:
            self._multiply(self._probe.factor_in(self.anchor.grad))
            self._limit = min(self._limit, limit_in(self.anchor.grad))
        else:
            check_unset(self.anchor.grad)
        self.anchor.grad, self._is_probed, self._backward = None, False, -1

    def norm(self, order: float) -> float:
        """Of the gradient that `step` would apply. Dense replicas stay equal only if all agree."""
        self.withdraw()
        parts = [torch.zeros(1, dtype=torch.float64, device=self._group.shard.device)]
        for _, runs, gradients in self._send("clipping gradients")[0]:
            if len(gradients):
                totals = sum_by_row(runs, gradients)[1]
                parts.append(torch.linalg.vector_norm(totals, order, dtype=torch.float64)[None])
        own = torch.linalg.vector_norm(torch.cat(parts), order)[None]
        with self._group.exchange("clipping's reply") as shared:
            shared.fields.append(dict.fromkeys(self._group.peers, own))
        norm = float(torch.linalg.vector_norm(shared.received[0].values, order))
        if math.isfinite(norm):
            self._plant()
        else:
            self._is_done = True
            self._skip(expected=False)
        return norm

    def clip(self, limit: float) -> None:
        self.withdraw()
        self._limit = min(self._limit, limit)
        self.offer()

    def check_overflow(self) -> bool:
        """Whether a gradient is not finite on any rank. All ranks' scalers must skip alike."""
        self.withdraw()
        with self._group.exchange("unscaling gradients") as shared:
            everyone = range(self._group.ranks.size)
            shared.fields.append(dict.fromkeys(everyone, self._are_finite()[None]))
        if shared.received[0].values.all():
            self._is_unscaled = True
            self.offer()
            return False
        self._is_done = True
        self._skip(expected=True)
        return True

    def adopt(self, pending: dict[str, Pending]) -> None:
        self._pending.update({name: own for name, own in pending.items() if own})
        self._is_due |= bool(self._pending)
        self.offer()

    def __getstate__(self) -> dict[str, Any]:
        self.withdraw()
        state = vars(self) | {"optimizers": None, "_scaler": None, "_probe": None}
        self.offer()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, optimizers=WeakSet())
        if not self._is_unscaled:  # The scaler has stayed behind.
            self._multiply(1 / self._scale)
        self._scale = 1.0
        self.offer()
        hooks.follow(self)

    def _begin(self, backward: int) -> None:
        """A backward pass has come to its first lookup."""
        self.withdraw()
        if (scaler := hooks.scaler_of(backward)) is not None:
            self._scaler, self._scale = scaler, scaler.get_scale()
        self._passes += 1
        self._plant()
        self._backward, self._is_due = backward, True

    def _plant(self) -> None:
        """The same probe until the gradients are dropped, since the user may have kept it."""
        if self._probe is None:
            self._probe = Probe.of(self, self.anchor)
        self._probe.reset(self._passes)
        self.anchor.grad, self._is_probed = self._probe, True

    def _multiply(self, factor: float) -> None:
        if factor == 0:
            self.drop()
        elif factor != 1:
            self._limit *= abs(factor)
            for pending in self._pending.values():
                pending[:] = [(runs, gradient * factor) for runs, gradient in pending]

    def _are_finite(self) -> Tensor:
        finite = torch.ones((), dtype=torch.bool, device=self._group.shard.device)
        for pending in self._pending.values():
            for _, gradient in pending:
                finite &= is_finite(gradient)
        return finite

    def _send(self, operation: str) -> tuple[list[tuple[PlacedTable, Runs, Tensor]], bool, bool]:
        """All ranks' gradients for this shard, whether all are finite, and if there are any."""
        tables, size = self._group.placement.trained_tables(), self._group.ranks.size
        with self._group.exchange(operation) as sent:
            for table in tables:
                assert table.optimizer
                table.optimizer.formula(self.steps)  # A bad rate stops all ranks before a change.
                pending = self._pending.get(table.name, [])
                fields = by_shard(table, pending, self._group.shard.device)
                # Every rank that holds a replica of a shard gets its gradients.
                sent.fields.extend({rank: f[rank % len(f)] for rank in range(size)} for f in fields)
            finite = self._are_finite()
            flags = torch.stack([finite, torch.full_like(finite, not self._pending)])[None]
            sent.fields.append(dict.fromkeys(range(size), flags))
        *parts, flags = (each.values for each in sent.received)
        are_finite, are_none = flags.all(0).tolist()
        runs = zip(
            parts[::4], (weights / size for weights in parts[1::4]), parts[2::4], strict=True
        )
        return list(zip(tables, runs, parts[3::4], strict=True)), are_finite, not are_none

    def _update(self, scaler: GradScaler | None, counts_empty: bool) -> None:
        # With its number, so that ranks which have taken different steps are an error.
        received, are_finite, are_any = self._send(f"step {self.steps}")
        if scaler is not None:
            self._overflow_report.send(scaler, not are_finite, self._group.shard.device)
        if not are_finite:
            self._skip(expected=scaler is not None)
            return
        for table, runs, gradients in received:
            optimizer = table.optimizer
            assert optimizer
            if self._limit < (optimizer.clipvalue or math.inf):
                optimizer = replace(optimizer, clipvalue=self._limit)
            arrays = list(self._group.shard.arrays[table.name].values())
            update(arrays, optimizer, self.steps, runs, gradients)
        self.steps += are_any or counts_empty
        self._is_due = False
        self.drop()

    def _skip(self, expected: bool) -> None:
        """A scaler is `expected` to overflow now and then, to find its scale."""
        self.drop()
        self._is_due = False
        self.skipped_steps += 1
        self._skipped_run = self._skipped_run.after(self.steps, expected)
        self._skipped_run.report()
