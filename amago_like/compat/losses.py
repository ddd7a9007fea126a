"""AMAGO 3.1's `compute_loss`, whose overrides edit the actor's and the critic's loss."""

from typing import Any

from torch import Tensor, nn

from amago_like.contract import LossOutput
from amago_like.errors import ConfigError


class LossParts:
    """Hands out one batch's losses, and sums them again with whatever was changed."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent_name = type(agent).__name__
        self._weights = {"Actor Loss": 1.0, "Critic Loss": getattr(agent, "critic_loss_weight", 1)}
        self._originals: dict[str, Any] = {}
        self._handed_out: dict[str, Any] = {}

    def hand_out(self, output: LossOutput) -> dict[str, Any]:
        if not (isinstance(output.loss, Tensor) and output.loss.numel() == 1):
            raise ConfigError(f"{self._agent_name}.forward must return one scalar loss.")
        self._originals = {"Loss": output.loss, **output.metrics}
        names = ("Loss", *self._weights)
        # They are copied, so that an edit in place shows in their version counters.
        self._handed_out = {
            name: value.clone() if name in names and isinstance(value, Tensor) else value
            for name, value in self._originals.items()
        }
        return dict(self._handed_out)

    def _edited(self, losses: dict[str, Any], name: str) -> bool:
        value = losses.get(name)
        return value is not self._handed_out.get(name) or getattr(value, "_version", 0) > 0

    def total(self, losses: dict[str, Any]) -> Tensor:
        """Return the loss to train on, given what `compute_loss` returned."""
        if "Loss" in losses and self._edited(losses, "Loss"):
            return losses["Loss"]
        if not self._originals:  # the override never called its parent
            return losses["Actor Loss"] + self._weights["Critic Loss"] * losses["Critic Loss"]
        total = self._originals["Loss"]
        for name, weight in self._weights.items():
            if self._edited(losses, name):
                total = total + weight * (losses.get(name, 0) - self._originals.get(name, 0))
        return total
