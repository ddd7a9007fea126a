"""Turns losses into optimizer steps, with accumulation, clipping, warm-up and loss scaling."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.agent import BaseAgent
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.learning.optimizers import Optimizers
from amago_like.engine.run.schedule import Progress
from amago_like.errors import ConfigError, RunError, warn

MAX_SKIPS_IN_A_ROW = 50
_MOST_UNSETTLED = 64  # steps
# Torch's optimizers ask at each step whether a graph is being captured, which would start CUDA.
_CAPTURE_CHECKS = ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check")


@dataclass(frozen=True)
class RateSchedule:
    """The learning rate's factor: linear warm-up, then cosine or inverse square-root decay."""

    warmup_updates: int = 0
    decay_after: int | None = None
    cosine_until: int | None = None
    final_share: float = 0.0

    def __call__(self, updates_done: int) -> float:
        number, warmup = updates_done + 1, self.warmup_updates
        rise = min(1.0, number / max(1, warmup))
        if self.cosine_until is None:
            return min(rise, ((self.decay_after or number) / number) ** 0.5)
        progress = min(1.0, max(0, updates_done - warmup) / max(1, self.cosine_until - warmup))
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return rise * (self.final_share + (1 - self.final_share) * cosine)


class Learner:
    """Makes the update that one process would make on all ranks' and micro-batches' rows joined.

    Each loss is a mean over its own batch's real transitions, so it is weighted by their count.

    Args:
        prepared: The agent as Accelerate wrapped it, for DDP.
        skip_on_device: Let the optimizers skip a non-finite step themselves. The host learns of
            it at the next `settle`, and until then counts the step in the LR schedule.
    """

    def __init__(
        self,
        agent: BaseAgent,
        prepared: nn.Module,
        optimizers: Optimizers,
        progress: Progress,
        ranks: Ranks,
        batches_per_update: int = 1,
        rate_factor: Callable[[int], float] = lambda _: 1.0,
        grad_clip: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        skip_on_device: bool = False,
    ) -> None:
        self._agent, self._prepared, self.optimizers = agent, prepared, optimizers
        self._progress, self._ranks, self._scaler = progress, ranks, scaler
        self.batches_per_update, self._grad_clip = batches_per_update, grad_clip
        self._skip_on_device = skip_on_device and all(
            getattr(optimizer, "_step_supports_amp_scaling", False)
            for optimizer in optimizers.values()
        )
        self._parameters = [parameter for group in self.groups for parameter in group["params"]]
        if all(parameter.is_cpu for parameter in self._parameters):
            for optimizer in optimizers.values():
                vars(optimizer).update(dict.fromkeys(_CAPTURE_CHECKS, lambda: None))
        own = agent.make_schedules()
        if unknown := own.keys() - optimizers.keys():
            raise ConfigError(
                f"There is a schedule for {unknown.pop()!r}, but the optimizers are "
                f"{list(optimizers)}."
            )
        self.schedules = {
            name: torch.optim.lr_scheduler.LambdaLR(optimizer, own.get(name, rate_factor))
            for name, optimizer in optimizers.items()
        }
        self.close_update = False
        """Set it to make the next batch end an update, however few have been accumulated."""
        self._timesteps: list[int] = []  # of each batch in this update, over all ranks
        # For each step that the host has yet to hear of: whether it was taken, and its timesteps.
        self._outcomes: list[Tensor] = []
        self._skips_in_a_row = self.skipped = 0

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for one in self.optimizers.values() for group in one.param_groups]

    @property
    def mid_update(self) -> bool:
        return bool(self._timesteps)

    def learn_from(
        self,
        timesteps: int,
        compute: Callable[[], Tensor],
        grad_norms: Callable[[], dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """Backpropagate one batch's loss, and step if that ends an update.

        With `grad_norms`, a step also returns its learning rate and norms before clipping.
        """
        self._timesteps.append(self._ranks.sum(timesteps))
        steps_now = self.close_update or len(self._timesteps) >= self.batches_per_update
        # DDP averages over ranks. Dividing by the first batch's count keeps the weights near 1.
        weight = timesteps * self._ranks.count / self._timesteps[0]
        no_sync: Any = getattr(self._prepared, "no_sync", nullcontext)
        try:
            with nullcontext() if steps_now else no_sync():
                loss = compute()
                # A non-finite loss spoils the gradient even if it would not have, so that every
                # rank sees it and skips the step.
                weight_or_nan = loss.detach() * 0 + weight
                loss = loss * weight_or_nan
                (self._scaler.scale(loss) if self._scaler else loss).backward()
        except BaseException:
            self._clear()
            raise
        self._progress.trained_timesteps += self._timesteps[-1]
        return self._step(grad_norms) if steps_now else {}

    @torch.no_grad()
    def _step(self, grad_norms: Callable[[], dict[str, Any]] | None) -> dict[str, Any]:
        self._settle_if_due(logs=grad_norms is not None)
        self._agent.before_optimizer_step()
        if self._scaler:
            for optimizer in self.optimizers.values():
                self._scaler.unscale_(optimizer)
        if len(self._timesteps) > 1:
            torch._foreach_mul_(self._grads(), self._timesteps[0] / sum(self._timesteps))
        finite, metrics = self._clip(grad_norms)
        if self._skip_on_device:
            self._step_optimizers(finite.float())
            self._count_update()
            # It adds no timesteps, since `learn_from` has already counted them.
            self._outcomes.append(F.pad(finite.float()[None], (0, 1)))
        elif finite:
            self._step_optimizers(1.0)
            self._count_update()
            self._skips_in_a_row = 0
        if self._scaler:
            self._scaler.update()
        self._clear()
        if not (self._skip_on_device or finite):
            self._note_skip()
        return metrics

    def _grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _clip(
        self, grad_norms: Callable[[], dict[str, Any]] | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Clip the gradient. Return whether it is finite, and the metrics from before clipping."""
        grads, metrics = self._grads(), {}
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        if grad_norms is not None:
            metrics = {**self._learning_rates(), "Skipped Updates": self.skipped, **grad_norms()}
        if self._grad_clip:
            torch._foreach_mul_(grads, (self._grad_clip / (norm + 1e-6)).clamp(max=1))
        return norm.isfinite(), metrics

    def _learning_rates(self) -> dict[str, Any]:
        rates = {name: one.param_groups[0]["lr"] for name, one in self.optimizers.items()}
        first, *others = rates
        if rates[first] == 0 and self.schedules[first].base_lrs[0] > 0:
            warn("The learning rate has fallen to 0, so updates change nothing.")
        further = {f"Learning Rate of {name}": rates[name] for name in others}
        return {"Learning Rate": rates[first], **further}

    def _step_optimizers(self, applied: Tensor | float) -> None:
        """Step the optimizers. A tensor of 0 for `applied` has them skip it on the device."""
        for optimizer in self.optimizers.values():
            if isinstance(applied, Tensor):
                vars(optimizer).update(found_inf=1 - applied, grad_scale=None)
            optimizer.step()
        self._agent.after_optimizer_step(applied)

    def _count_update(self) -> None:
        self._progress.updates += 1
        for schedule in self.schedules.values():
            schedule.step()

    def _clear(self) -> None:
        self._timesteps.clear()
        self.close_update = False
        for parameter in self._parameters:
            parameter.grad = None

    def _settle_if_due(self, logs: bool = False) -> None:
        if logs or len(self._outcomes) >= _MOST_UNSETTLED:
            self.settle()

    def settle(self) -> None:
        """Wait for the device, and take the steps that it skipped out of the counters and rates."""
        if not self._outcomes:
            return
        outcomes = torch.stack(self._outcomes).tolist()
        self._outcomes.clear()
        self._progress.updates -= len(outcomes)
        for was_taken, timesteps in outcomes:
            self._progress.trained_timesteps += int(timesteps)
            if was_taken:
                self._progress.updates += 1
                self._skips_in_a_row = 0
            else:
                self._note_skip()
        self._rewind_schedules()

    def _note_skip(self) -> None:
        self.skipped += 1
        self._skips_in_a_row += 1
        problem = f"The loss or its gradient was NaN or infinite at update {self._progress.updates}"
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"{problem}, {MAX_SKIPS_IN_A_ROW} times in a row. Weights are intact.")
        if not self._scaler:  # loss scaling finds its scale by overflowing now and then
            warn(f"{problem}, so that step was skipped.")

    def _rewind_schedules(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for schedule in self.schedules.values():
                schedule.last_epoch = self._progress.updates - 1
                schedule.step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": {name: opt.state_dict() for name, opt in self.optimizers.items()},
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "skipped": self.skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the moments, but keep the present rates. `Progress` must be restored first."""
        if state["optimizers"].keys() != self.optimizers.keys():
            saved = list(state["optimizers"])
            raise ConfigError(f"it has the optimizers {saved}, not {list(self.optimizers)}")
        for name, optimizer in self.optimizers.items():
            settings = [*optimizer.defaults, "initial_lr"]
            saved_groups = state["optimizers"][name]["param_groups"]
            saved_sizes = [len(group["params"]) for group in saved_groups]
            if saved_sizes != [len(group["params"]) for group in optimizer.param_groups]:
                raise ConfigError(f"its optimizer '{name}' trains other parameters")
            for saved_group, group in zip(saved_groups, optimizer.param_groups, strict=True):
                saved_group.update({key: group[key] for key in settings if key in group})
            optimizer.load_state_dict(state["optimizers"][name])
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.skipped = state["skipped"]
        self._outcomes.clear()
        self._rewind_schedules()
