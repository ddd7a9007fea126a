"""Directed exploration: a second policy, which seeks novel observations and nothing else.

Shapes: T real timesteps, D features, A the action's stored width.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.agent.steps import Steps
from amago_like.nets.ff import MLP
from amago_like.nets.layers.statistics import RunningMoments
from amago_like.nets.policy_dists.base import MASKED_LOGIT, one_hots_of
from amago_like.nets.visit_counts import VisitCounts
from amago_like.settings import Fraction, NonNegative, Size, configurable
from amago_like.spaces import action_codec
from amago_like.spaces.ranges import UNBOUNDED_NOISE_SCALE

__all__ = ["Explorer"]

_SLOPE_SCALE = 0.2  # since one action changes a value far less than the state does


@configurable("agent")
class Explorer(nn.Module):
    """Q-learning on a count-based bonus alone. The task's critics and policy never see the bonus.

    Its advantage is linear in the stored action, so the best action of any space is found without
    an actor, as in decoupled Q-networks (Seyde et al., 2023).

    Args:
        obs_space, action_space, state_dim: The agent passes these.
        gamma, td_lambda: The discount and the λ of its Q(λ) targets.
        d_hidden: Width of its hidden layer.
        loss_weight: Weight of its TD loss, which trains the encoders too.
    """

    pure = fixed_shapes = True
    gammas: Tensor
    reach: Tensor

    def __init__(
        self,
        obs_space: spaces.Dict,
        action_space: spaces.Space,
        state_dim: int,
        gamma: Fraction = 0.95,
        td_lambda: Fraction = 0.6,
        d_hidden: Size = 64,
        loss_weight: NonNegative = 0.3,
    ) -> None:
        super().__init__()
        self.td_lambda, self.loss_weight = td_lambda, loss_weight
        self._parts = list(_parts_of(action_space))
        unbounded = torch.tensor(action_codec(action_space).unbounded)
        reach = torch.where(unbounded, UNBOUNDED_NOISE_SCALE, 1.0)
        self.register_buffer("reach", reach, persistent=False)
        self.register_buffer("gammas", torch.tensor([float(gamma)]), persistent=False)
        self.visits = VisitCounts(obs_space)
        self.bonus_moments = RunningMoments(torch.zeros(()), beta=0.05)
        self.net = MLP(state_dim, d_hidden, 1, 1 + len(reach), "relu", "layer")
        for parameter in self.net.output.parameters():
            nn.init.zeros_(parameter)

    def act(self, states: Tensor, legal: Tensor | None) -> Tensor:
        """Map (..., D) states to its best legal (..., A) actions, in stored form."""
        return self._best_actions(self.net(states)[..., 1:].float(), legal)

    def _best_actions(self, slopes: Tensor, legal: Tensor | None) -> Tensor:
        """Return the actions that maximise their product with `slopes`."""
        best, mask_start = [], 0
        sizes = [size for _, size in self._parts]
        for (kind, size), own in zip(self._parts, slopes.split(sizes, -1), strict=True):
            if kind == "amounts":
                best.append(own.sign())
                continue
            # A bit is a choice between 0, which gains nothing, and 1.
            gains = F.pad(own[..., None], (1, 0)) if kind == "bits" else own[..., None, :]
            mask_stop = mask_start + gains.shape[-2:].numel()
            if legal is not None:
                forbidden = legal[..., mask_start:mask_stop].reshape(gains.shape) == 0
                gains = gains.masked_fill(forbidden, MASKED_LOGIT)
            chosen, mask_start = gains.argmax(-1), mask_stop
            best.append(chosen.float() if kind == "bits" else one_hots_of(chosen, [size]))
        return torch.cat(best, dim=-1) * self.reach

    def loss(self, steps: Steps, states: Tensor, legal: Tensor | None) -> Tensor:
        """Return its TD loss on (1, T, D) states. `legal` is their mask of actions, if any."""
        obs = {key: steps.packing.pack(values) for key, values in steps.batch.obs.items()}
        acted = steps.acted.flatten()
        bonus = self.visits(obs, acted.roll(1)).roll(-1)  # a step earns that of where it leads
        if self.training:
            self.bonus_moments.observe(bonus, acted)
        # Values are then near 1, however large the counts have grown.
        bonus = bonus * (1 - self.gammas).clamp(min=1e-3) * (self.bonus_moments.nu + 1e-12).rsqrt()

        outputs = self.net(states).float()
        value, slopes = outputs[..., :1], _SLOPE_SCALE * outputs[..., 1:]
        best = self._best_actions(slopes.detach(), legal)
        q = value + (slopes * (steps.actions - best)).sum(-1, keepdim=True)
        with torch.no_grad():
            rewards = bonus.view(1, -1, 1, 1)
            targets = steps.targets(rewards, value[..., None], self.gammas, None, self.td_lambda)
        return self.loss_weight * steps.mean((q - targets[..., 0]).square())


def _parts_of(space: spaces.Space) -> Iterator[tuple[str, int]]:
    """Yield the kind and the stored width of each part of an action that is chosen on its own."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _parts_of(child)
    elif isinstance(space, spaces.Discrete):
        yield "choice", int(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        yield from (("choice", count) for count in space.nvec.ravel().tolist())
    else:
        kind = "bits" if isinstance(space, spaces.MultiBinary) else "amounts"
        yield kind, action_codec(space).size
