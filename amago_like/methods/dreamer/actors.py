"""Dreamer's action distributions. Actions are (..., A) in stored form."""

import math

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.errors import ConfigError
from amago_like.methods.dreamer.layers import draw_one_hot, unimix

__all__: list[str] = []


class Categoricals:
    """One categorical for each part of a Discrete or MultiDiscrete."""

    def __init__(self, counts: list[int]) -> None:
        self._counts, self.width = counts, sum(counts)

    def _parts(self, outputs: Tensor) -> list[Tensor]:
        return [unimix(part) for part in outputs.split(self._counts, -1)]

    def draw(self, outputs: Tensor) -> Tensor:
        return torch.cat([draw_one_hot(part) for part in self._parts(outputs)], -1)

    def mode(self, outputs: Tensor) -> Tensor:
        parts = outputs.split(self._counts, -1)
        return torch.cat([F.one_hot(part.argmax(-1), part.shape[-1]) for part in parts], -1).float()

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = torch.cat(self._parts(outputs), -1)
        logs = probabilities.log()
        return (actions * logs).sum(-1), -(probabilities * logs).sum(-1)

    def to_policy_form(self, actions: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in actions.split(self._counts, -1)], -1)


class BoundedNormal:
    """A Gaussian with a tanh-squashed mean. Samples are clipped only on their way to the env."""

    def __init__(self, dimensions: int) -> None:
        self.width = 2 * dimensions

    def _moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        raw_mean, raw_std = outputs.float().chunk(2, -1)
        return raw_mean.tanh(), 0.1 + 0.9 * (raw_std + 2).sigmoid()

    def draw(self, outputs: Tensor) -> Tensor:
        mean, std = self._moments(outputs)
        return mean + std * torch.randn_like(mean)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._moments(outputs)[0]

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self._moments(outputs)
        log_scale = std.log() + 0.5 * math.log(2 * math.pi)
        distance = ((actions - mean) / std).square() / 2
        return -(distance + log_scale).sum(-1), (log_scale + 0.5).sum(-1)

    def to_policy_form(self, actions: Tensor) -> Tensor:
        return actions.clamp(-1, 1)


def action_distribution(space: spaces.Space) -> Categoricals | BoundedNormal:
    if isinstance(space, spaces.Discrete):
        return Categoricals([int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return Categoricals(space.nvec.reshape(-1).tolist())
    if isinstance(space, spaces.Box):
        return BoundedNormal(space.shape[0])
    raise ConfigError(f"Dreamer acts in a Discrete, a MultiDiscrete or a Box, not in {space}.")
