"""For heads that score every action: the list of actions, and a memory for each of them.

Shapes: A listed actions, K the width of an action's memory, D features.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.nets.layers.activations import short_softmax
from amago_like.nets.layers.packing import Packing
from amago_like.nets.policy_dists.base import MASKED_LOGIT
from amago_like.spaces import action_codec

_MOST_COMBINATIONS = 1024


class ActionTable(nn.Module):
    """Lists a Discrete space's actions, or every combination of a MultiDiscrete's parts."""

    chosen: Tensor
    stored: Tensor | None

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        combinations = torch.tensor(list(itertools.product(*map(range, _counts(space)))))
        self.size, self._parts = combinations.shape
        self.register_buffer("chosen", combinations, persistent=False)  # in policy form
        stored = None
        if self._parts > 1:
            stored = torch.from_numpy(action_codec(space).to_stored(combinations.numpy()))
        self.register_buffer("stored", stored, persistent=False)

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        few = (
            isinstance(space, spaces.MultiDiscrete)
            and math.prod(_counts(space)) <= _MOST_COMBINATIONS
        )
        return few or isinstance(space, spaces.Discrete)

    def forward(self, marks: Tensor) -> Tensor:
        """Actions in stored form, or a mask of legal ones, to (..., A) bool."""
        return (
            marks != 0
            if self.stored is None
            else (marks != 0).float() @ self.stored.T == self._parts
        )


def _counts(space: spaces.Discrete | spaces.MultiDiscrete) -> list[int]:
    return [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.ravel().tolist()


class ActionMemory(nn.Module):
    """For each action, what followed the last time that it was taken; zeros if it never was.

    A head scores the actions by a query against these keys, as in a pointer network (Vinyals et
    al., 2015). One rule then serves them all, such as "not that square again". Half of a key comes
    from the timestep that the action led to, and half from the one after.
    """

    def __init__(self, state_dim: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(state_dim, 2 * math.ceil(width / 2))
        self.width = self.key.out_features
        # At first, a key says only that its action was taken.
        nn.init.ones_(self.key.bias)
        nn.init.zeros_(self.key.weight)

    def forward(self, features: Tensor, led_here: Tensor, packing: Packing) -> Tensor:
        """(T, D) features and (B, L, A) marks of each timestep's previous action, to (T, A, K)."""
        first, second = F.pad(self.key(features), (0, 0, 1, 0)).chunk(2, dim=-1)  # row 0 is "never"
        rows = packing.unpack(torch.arange(1, len(features) + 1, device=features.device))
        latest = (led_here * rows[..., None]).cummax(1).values
        before = F.pad(latest[:, :-1], (0, 0, 1, 0))
        pairs = (first, latest), (second, before + (before > 0))
        halves = [keys.index_select(0, packing.pack(index).flatten()) for keys, index in pairs]
        return torch.cat(halves, dim=-1).view(len(features), -1, self.width)

    def init_state(self, batch_size: int, actions: int, device: torch.device) -> Tensor:
        """(N, A, K+1): the keys, and a mark on the previous timestep's previous action."""
        return torch.zeros(batch_size, actions, self.width + 1, device=device)

    def step(self, features: Tensor, led_here: Tensor, state: Tensor) -> Tensor:
        """(N, D) features and (N, A) marks, to the next state."""
        first, second = self.key(features).float()[:, None].chunk(2, dim=-1)
        old_first, old_second, pending = state.split([self.width // 2, self.width // 2, 1], dim=-1)
        marks = led_here[..., None]
        halves = torch.where(marks, first, old_first), torch.where(pending > 0, second, old_second)
        return torch.cat([*halves, marks], dim=-1)


def add_queries(outputs: Tensor, keys: Tensor | None) -> Tensor:
    """Map (B, L, ..., A+K) to (B, L, ..., A): an action's own output, plus a query of its key."""
    if keys is None:
        return outputs.float()
    timesteps, actions, width = keys.shape
    flat = outputs.float().reshape(timesteps, -1, actions + width)
    own, query = flat.split([actions, width], dim=-1)
    return torch.baddbmm(own, query, keys.float().mT).float().view(*outputs.shape[:-1], actions)


def greedy_target(values: Tensor, legal: Tensor | None, temperature: float) -> Tensor:
    """Return the softmax of (..., A) values over the legal actions.

    Action gaps can be a thousandth of a value, so `temperature` is in units of their own spread.
    """
    allowed = torch.ones_like(values) if legal is None else legal.float()
    share = allowed / allowed.sum(-1, keepdim=True).clamp(min=1)
    gaps = values - (share * values).sum(-1, keepdim=True)
    spread = (share * gaps.square()).sum(-1, keepdim=True).sqrt()
    logits = gaps / (temperature * spread + 1e-8)
    return short_softmax(logits.masked_fill(allowed == 0, MASKED_LOGIT))
