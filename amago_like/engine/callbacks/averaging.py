"""Callbacks that follow the weights as they change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from amago_like.engine.callbacks.base import Callback
from amago_like.settings import Fraction, configurable

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


class _WeightCopy(Callback):
    """Keeps a copy of the trainable weights, and copies them again when others are loaded."""

    def prepare(self, experiment: "Experiment") -> None:
        self.on_new_weights(experiment)

    def on_new_weights(self, experiment: "Experiment") -> None:
        self._weights: list[Tensor] = list(experiment.policy.trainable_params)
        self._copy = [weight.detach().clone() for weight in self._weights]

    def state_dict(self) -> dict[str, Any]:
        return {"copy": self._copy}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._copy, state["copy"], strict=True):
            own.copy_(saved)


@configurable("engine")
class EMA(_WeightCopy):
    """Acts, evaluates and saves policies with an exponential moving average of the weights.

    The agent holds the average at all times except while it is being updated. At update n the
    decay is at most (1 + n) / (10 + n), so that a short run soon forgets its random start.

    Args:
        decay: Weight of the old average at each update.
    """

    only_observes = True

    def __init__(self, decay: Fraction = 0.999) -> None:
        super().__init__(every=0)
        self.decay = decay

    @contextmanager
    def while_training(self, experiment: "Experiment") -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        """Exchange the live weights and the average, in place."""
        held = [weight.clone() for weight in self._weights]
        torch._foreach_copy_(self._weights, self._copy)
        self._copy = held

    @torch.no_grad()
    def after_update(self, experiment: "Experiment") -> None:
        done = experiment.progress.updates
        decay = min(self.decay, (1 + done) / (10 + done))
        torch._foreach_lerp_(self._copy, self._weights, 1 - decay)


@configurable("engine")
class ParameterDrift(_WeightCopy):
    """Logs the norm of the trainable weights, and their distance from where they started."""

    only_observes = True

    def __init__(self, every: int | str = 10) -> None:
        super().__init__(every)

    @torch.no_grad()
    def __call__(self, experiment: "Experiment") -> None:
        moves = torch._foreach_sub(self._weights, self._copy)
        norm, drift = map(nn.utils.get_total_norm, (self._weights, moves))
        experiment.log({"Norm": norm, "Drift": drift}, key="parameters")
