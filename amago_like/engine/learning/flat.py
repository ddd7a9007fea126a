"""A learner whose step is the same kernels every time, so that it can be recorded."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from amago_like.engine.learning.learner import Learner
from amago_like.nets.layers.calibration import merging_later
from amago_like.nets.layers.tracing import is_tracing

T = TypeVar("T")


class FlatLearner(Learner):
    """Sums gradients in one buffer, and never waits for the device within an update.

    That buffer also has the count of transitions, and a place for each rank's running statistics,
    so one all-reduce carries them all. It takes the place of DDP, and needs a `pure` agent.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shared = self._agent.modules() if self._ranks.count > 1 else ()
        self._statistics = [
            (module.get_buffer(name), merge)
            for module in shared
            for kind, merge in (("averaged", torch.mean), ("greatest", torch.amax))
            for name in getattr(module, f"{kind}_over_ranks", ())
        ]
        sizes = [parameter.numel() for parameter in self._parameters] + [1]
        sizes += [self._ranks.count * buffer.numel() for buffer, _ in self._statistics]
        self._flat = self._parameters[0].new_zeros(sum(sizes))
        parts = iter(self._flat.split(sizes))
        self._gradients = {p: next(parts).as_strided(p.shape, p.stride()) for p in self._parameters}
        self._all_gradients = self._flat[: sum(sizes[: len(self._parameters)])]
        self._count = next(parts)
        self._by_rank = [next(parts).view(-1, *buffer.shape) for buffer, _ in self._statistics]
        self._rates = self._flat.new_zeros(len(self.groups))
        self._outcome = self._flat.new_zeros(2)  # whether the step was taken, and its transitions
        if self._ranks.count > 1:  # as DDP does, since a user's module may draw its own weights
            for weight in self._agent.parameters():
                of_main_rank = weight.detach().contiguous()
                dist.broadcast(of_main_rank, src=0)
                weight.detach().copy_(of_main_rank)

    # The host's part

    def learn_from(
        self,
        timesteps: int,
        compute: Callable[[], Tensor],
        grad_norms: Callable[[], dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        self._settle_if_due(logs=grad_norms is not None)
        metrics: dict[str, Any] = {}
        self.advance(
            lambda: self.add_gradient(compute, timesteps),
            lambda: metrics.update(self.step(grad_norms)),
        )
        return metrics

    @property
    def steps_after_every_batch(self) -> bool:
        """Whether no all-reduce or other batch comes before a step, so one graph can hold both."""
        return self._ranks.count == self.batches_per_update == 1

    def advance(self, add_gradient: Callable[[], T], step: Callable[[], object]) -> T:
        """Learn from one batch, with the two methods of these names or recordings of them."""
        self._timesteps.append(0)  # only the device knows how many all ranks have
        steps_now = self.close_update or len(self._timesteps) >= self.batches_per_update
        try:
            if steps_now:
                self.send_rates()
            result = add_gradient()
            if steps_now:
                if self._ranks.count > 1:
                    dist.all_reduce(self._flat)
                step()
                self._outcomes.append(self._outcome.clone())
                self._count_update()
                self._timesteps.clear()
                self.close_update = False
        except BaseException:
            self._clear()
            self._flat.zero_()
            raise
        return result

    def send_rates(self) -> None:
        self._settle_if_due()
        rates = torch.tensor([group["lr"] for group in self.groups])
        self._rates.copy_(rates, non_blocking=True)

    # The device's part

    def add_gradient(self, compute: Callable[[], Tensor], transitions: int | Tensor) -> None:
        with merging_later():
            loss = compute()
        learning = [parameter for parameter in self._parameters if parameter.requires_grad]
        # A non-finite loss spoils the gradient even if it would not have.
        weighted = loss * (loss.detach() * 0 + transitions)
        found = torch.autograd.grad(weighted, learning, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_([self._gradients[parameter] for parameter in learning], found)
            self._count.add_(transitions)
            for (buffer, _), by_rank in zip(self._statistics, self._by_rank, strict=True):
                by_rank[self._ranks.rank].copy_(buffer)

    @torch.no_grad()
    def step(self, grad_norms: Callable[[], dict[str, Any]] | None = None) -> dict[str, Any]:
        for (buffer, merge), by_rank in zip(self._statistics, self._by_rank, strict=True):
            buffer.copy_(merge(by_rank, 0))
        self._all_gradients.div_(self._count)
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient if parameter.requires_grad else None
        before = [dict(group) for group in self.groups]
        try:
            self._agent.before_optimizer_step()
            finite, metrics = self._clip(grad_norms)
            for group, rate in zip(self.groups, self._rates, strict=True):
                group["lr"] = rate
                if "capturable" in group:  # torch wants it in a capture, and warns of it outside
                    group["capturable"] = is_tracing()
            applied = finite.float()
            self._step_optimizers(applied)
        finally:
            for group, settings in zip(self.groups, before, strict=True):
                group.update(settings)
            for parameter in self._parameters:
                parameter.grad = None
        self._outcome.copy_(torch.stack([applied, self._count[0]]))
        self._flat.zero_()
        return metrics

    def tensors(self) -> dict[str, list[Tensor]]:
        """Return every tensor that an update changes."""
        states = (state for one in self.optimizers.values() for state in one.state.values())
        moments = itertools.chain.from_iterable(state.values() for state in states)
        return {
            "weights": list(self._agent.parameters()),
            "statistics": list(self._agent.buffers()),
            "moments": [self._flat, *(one for one in moments if isinstance(one, Tensor))],
        }
