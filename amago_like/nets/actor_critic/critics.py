"""Critic heads: ensembles of C action-value functions for each of the G discounts."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.actor_critic.action_table import add_queries
from amago_like.nets.capabilities import Capable
from amago_like.nets.layers.activations import Activation, LogDict, symexp, symlog
from amago_like.nets.layers.ensemble import EnsembleMLP
from amago_like.nets.layers.two_hot import two_hot
from amago_like.settings import Fraction, Positive, Size, configurable
from amago_like.spaces import action_codec
from amago_like.spaces.ranges import UNBOUNDED_NOISE_SCALE
from amago_like.system.overrides import overrides

__all__ = ["BaseCriticHead", "NCritics", "NCriticsTwoHot"]


def typical_returns(gammas: Tensor) -> Tensor:
    """For rewards of size 1. It grows more slowly than the horizon, as rewards cancel or end."""
    return (1 / (1 - gammas)).clamp(max=50) ** 0.75


class BaseCriticHead(Capable, ABC):
    """Subclasses supply `critic_network_forward`, and treat each timestep alone."""

    def __init__(
        self, state_dim: int, action_dim: int, discrete: bool, gammas: Tensor, num_critics: int
    ) -> None:
        super().__init__()
        self.state_dim, self.action_dim, self.discrete = state_dim, action_dim, discrete
        self.gammas, self.num_gammas, self.num_critics = gammas, len(gammas), num_critics

    def __len__(self) -> int:
        return self.num_critics

    @abstractmethod
    def critic_network_forward(
        self, state: Tensor, action: Tensor, log_dict: LogDict = None
    ) -> Tensor:
        """States (B, L, D) and K actions (K, B, L, G, A) to outputs (K, B, L, C, G, 1)."""

    def forward(self, state: Tensor, action: Tensor, log_dict: LogDict = None) -> Tensor:
        return self.critic_network_forward(state, action, log_dict=log_dict)

    def adapt_to(self, space: spaces.Space) -> None:
        """Take note of the agent's action space. The agent calls this once, before any use."""

    def action_values(self, state: Tensor, log_dict: LogDict = None) -> Tensor:
        """(B, L, C, G, A): the output for every discrete action."""
        one_hots = torch.eye(self.action_dim, device=state.device)[:, None, None, None]
        actions = one_hots.expand(-1, *state.shape[:2], self.num_gammas, -1)
        return self(state, actions, log_dict=log_dict).squeeze(-1).movedim(0, -1)

    def listed_values(self, state: Tensor, keys: Tensor | None, log_dict: LogDict = None) -> Tensor:
        """Return `action_values`, whose last outputs query the `keys` of an `ActionMemory`."""
        return add_queries(self.action_values(state, log_dict), keys)

    def judge(
        self, state: Tensor, taken: Tensor, proposed: Tensor, log_dict: LogDict = None
    ) -> tuple[Tensor, Tensor]:
        """Outputs for the replayed and the policy's actions. Of the second, only `proposed` trains.

        If the actor's loss reached the critic's weights or the state, it would inflate Q-values.
        """
        detached = {name: parameter.detach() for name, parameter in self.named_parameters()}
        of_proposed = torch.func.functional_call(self, detached, (state.detach(), proposed))
        return self(state, taken, log_dict=log_dict), of_proposed


class _EnsembleCritics(BaseCriticHead):
    """An ensemble of MLPs over (state, discount, action), unless a subclass says otherwise.

    Args:
        num_critics: Size of the ensemble. `Agent.num_critics` sets it.
    """

    net: EnsembleMLP
    discount_features: Tensor
    open_ends: Tensor | None

    def __init__(
        self, state_dim: int, action_dim: int, discrete: bool, gammas: Tensor, num_critics: int
    ) -> None:
        super().__init__(state_dim, action_dim, discrete, gammas, num_critics)
        horizons = 1 / (1 - torch.as_tensor(gammas).float()).clamp(min=1e-6)
        self.register_buffer("discount_features", horizons.log1p()[:, None], persistent=False)
        self.register_buffer("open_ends", None, persistent=False)

    def adapt_to(self, space: spaces.Space) -> None:
        open_ends = action_codec(space).open_ends
        if open_ends.any():
            self.open_ends = torch.tensor(open_ends)

    def _action_features(self, action: Tensor) -> Tensor:
        """Read an unbounded action as linear in everyday amounts, and logarithmic in large ones.

        Stored, the former fill little of [-1, 1], and those beside a bound fill half of it.
        """
        if self.open_ends is None:
            return action
        below, above = self.open_ends
        magnified = action / UNBOUNDED_NOISE_SCALE
        features = above * F.softplus(magnified, beta=2) - below * F.softplus(-magnified, beta=2)
        return torch.where(below | above, features, action)

    @property
    def _is_customised(self) -> bool:
        """Then a shortcut that goes straight to `net` would skip a subclass's forward pass."""
        built_in = NCritics if isinstance(self, NCritics) else NCriticsTwoHot
        return bool(overrides(self, built_in, "forward", "critic_network_forward"))

    def _outputs(self, projected: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        samples, rows, steps, discounts, _ = action.shape
        if not self.discrete:
            # A straight-through clamp, so that saturated actions still get a gradient.
            action = action + (action.clamp(-0.999, 0.999) - action).detach()
            action = self._action_features(action)
        extras = torch.cat([self.discount_features.expand(*action.shape[:-1], 1), action], -1)
        extras = extras.permute(0, 3, 1, 2, 4).reshape(samples * discounts, rows * steps, -1)
        outputs = self.net(projected, extras, frozen)
        outputs = outputs.view(self.num_critics, samples, discounts, rows, steps, -1)
        return outputs.permute(1, 3, 4, 0, 2, 5)

    def critic_network_forward(
        self, state: Tensor, action: Tensor, log_dict: LogDict = None
    ) -> Tensor:
        return self._outputs(self.net.project(state.flatten(0, 1)), action)

    def judge(
        self, state: Tensor, taken: Tensor, proposed: Tensor, log_dict: LogDict = None
    ) -> tuple[Tensor, Tensor]:
        if self._is_customised or self.net.extra_weight is None:
            return super().judge(state, taken, proposed, log_dict)
        projected = self.net.project(state.flatten(0, 1))
        return self._outputs(projected, taken), self._outputs(projected, proposed, frozen=True)


@configurable("nets.actor_critic")
class NCritics(_EnsembleCritics):
    """Scalar Q-values. For discrete actions, one pass gives those of all actions and discounts.

    Args:
        n_layers: Hidden layers of each critic. None is one for a table of discrete actions, and
            two where the action is an input.
        d_hidden: Width of those layers.
        dropout_p: Dropout probability after each hidden layer.
        activation: Activation function of the hidden layers.
        layer_norm: Apply LayerNorm, with no learned scale, before each activation.
        zero_output: Initialise the output layer to zero, so that all Q-values start at 0.
        dueling: Dueling architecture for discrete actions: a state value plus advantages (Wang et
            al., 2016). Advantages are scaled down for long horizons.
    """

    pure = fixed_shapes = True

    advantage_scales: Tensor | None

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        discrete: bool,
        gammas: Tensor,
        num_critics: Size = 4,
        d_hidden: Size = 256,
        n_layers: Size | None = 2,
        dropout_p: Fraction = 0.0,
        activation: Activation = "leaky_relu",
        layer_norm: bool = False,
        zero_output: bool = False,
        dueling: bool = False,
    ) -> None:
        super().__init__(state_dim, action_dim, discrete, gammas, num_critics)
        scales = 1 / typical_returns(torch.as_tensor(gammas))[:, None] if dueling else None
        self.register_buffer("advantage_scales", scales, persistent=False)
        table_size = self.num_gammas * (action_dim + dueling)
        extras, outputs = (0, table_size) if discrete else (1 + action_dim, 1)
        n_layers = n_layers or (1 if discrete else 2)
        sizes = (num_critics, state_dim, extras, d_hidden, n_layers, outputs)
        self.net = EnsembleMLP(*sizes, activation, dropout_p, layer_norm)
        for parameter in (self.net.weights[-1], self.net.biases[-1]) if zero_output else ():
            nn.init.zeros_(parameter)

    def _table(self, state: Tensor, keys: Tensor | None = None) -> Tensor:
        outputs = self.net(self.net.project(state.flatten(0, 1)))
        table = outputs.view(self.num_critics, *state.shape[:2], self.num_gammas, -1).movedim(0, 2)
        if self.advantage_scales is None:
            return add_queries(table, keys)
        shared, advantages = table.split([1, self.action_dim], dim=-1)
        advantages = add_queries(advantages, keys) * self.advantage_scales
        return advantages + (shared - advantages.mean(-1, keepdim=True))

    def listed_values(self, state: Tensor, keys: Tensor | None, log_dict: LogDict = None) -> Tensor:
        if keys is None or self._is_customised:
            return super().listed_values(state, keys, log_dict)
        return self._table(state, keys)  # the advantages are centred only once they are whole

    def action_values(self, state: Tensor, log_dict: LogDict = None) -> Tensor:
        return super().action_values(state, log_dict) if self._is_customised else self._table(state)

    def critic_network_forward(
        self, state: Tensor, action: Tensor, log_dict: LogDict = None
    ) -> Tensor:
        if not self.discrete:
            return super().critic_network_forward(state, action, log_dict)
        return (self._table(state) * action.unsqueeze(3)).sum(-1, keepdim=True)


@configurable("nets.actor_critic")
class NCriticsTwoHot(_EnsembleCritics):
    """Q-values as classification over return bins, so that the loss ignores the reward's scale.

    Args:
        n_layers, d_hidden: Number and width of each critic's hidden layers.
        dropout_p: Dropout probability after each hidden layer.
        activation: Activation function of the hidden layers.
        layer_norm: Apply LayerNorm, with no learned scale, before each activation.
        min_return, max_return: Ends of the support, after the reward multiplier. None is -1e5 or
            1e5; tighter bounds give finer bins.
        output_bins: Number of bins in the support.
        use_symlog: Space the bins evenly in symlog space, not in returns.
        label_type: Two-hot (Hafner et al., 2023) or HL-Gauss (Farebrother et al., 2024) targets.
        sigma: Standard deviation of the HL-Gauss targets, in bin widths.
        init_value: The Q-value predicted before training. None initialises the output at random.
        head_per_action: Give each discrete action its own logits, in place of reading the action
            as an input. With few actions this learns much sooner.
    """

    pure = fixed_shapes = True

    centres: Tensor

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        discrete: bool,
        gammas: Tensor,
        num_critics: Size = 4,
        d_hidden: Size = 256,
        n_layers: Size = 2,
        dropout_p: Fraction = 0.0,
        activation: Activation = "leaky_relu",
        min_return: float | None = None,
        max_return: float | None = None,
        output_bins: Size = 128,
        use_symlog: bool = True,
        label_type: Literal["twohot", "hlgauss"] = "twohot",
        sigma: Positive = 0.75,
        init_value: float | None = None,
        layer_norm: bool = False,
        head_per_action: bool = False,
    ) -> None:
        super().__init__(state_dim, action_dim, discrete, gammas, num_critics)
        self.has_own_bounds = min_return is not None or max_return is not None
        self.min_return = -1e5 if min_return is None else float(min_return)
        self.max_return = 1e5 if max_return is None else float(max_return)
        if not -math.inf < self.min_return < self.max_return < math.inf or output_bins < 2:
            raise ConfigError("NCriticsTwoHot needs min_return < max_return, and 2 or more bins.")
        self.use_symlog, self.label_type, self.sigma = use_symlog, label_type, sigma
        ends = self._compress(torch.tensor([self.min_return, self.max_return])).tolist()
        self.register_buffer("centres", torch.linspace(ends[0], ends[1], output_bins), False)
        self._bin_width = (ends[1] - ends[0]) / (output_bins - 1)
        self.head_per_action = head_per_action and discrete
        self._heads = self.num_gammas * action_dim if self.head_per_action else 1
        extras = 0 if self.head_per_action else 1 + action_dim
        sizes = (num_critics, state_dim, extras, d_hidden, n_layers, self._heads * output_bins)
        self.net = EnsembleMLP(*sizes, activation, dropout_p, layer_norm)
        if init_value is not None:
            self._start_at(init_value)

    @torch.no_grad()
    def _start_at(self, value: float) -> None:
        if not self.min_return <= value <= self.max_return:
            raise ConfigError(f"NCriticsTwoHot.init_value {value} is outside the return bounds.")
        labels = self.raw_vals_to_labels(torch.tensor([float(value)]))
        self.net.weights[-1].zero_()
        self.net.biases[-1].copy_((labels + 1e-6).log().repeat(self._heads))

    def critic_network_forward(
        self, state: Tensor, action: Tensor, log_dict: LogDict = None
    ) -> Tensor:
        if not self.head_per_action:
            return super().critic_network_forward(state, action, log_dict)
        outputs = self.net(self.net.project(state.flatten(0, 1)))
        table = outputs.view(self.num_critics, *action.shape[1:], -1)
        return torch.einsum("cblgan,kblga->kblcgn", table, action.to(table.dtype))

    def _compress(self, returns: Tensor) -> Tensor:
        return symlog(returns) if self.use_symlog else returns

    def bin_dist_to_raw_vals(self, logits: Tensor) -> Tensor:
        """(..., bins) logits to (..., 1) returns. The mean is taken in symlog space."""
        mean = (logits.float().softmax(-1) * self.centres).sum(-1, keepdim=True)
        return symexp(mean) if self.use_symlog else mean

    def raw_vals_to_labels(self, returns: Tensor) -> Tensor:
        """(..., 1) returns to (..., bins) probabilities. Returns out of range go to the ends."""
        inside = self._compress(returns.float().clamp(self.min_return, self.max_return))
        if self.label_type == "twohot":
            indices, weight = two_hot(inside, self.centres)
            labels = inside.new_zeros(*inside.shape[:-1], len(self.centres))
            return labels.scatter_(-1, indices, torch.cat([1 - weight, weight], -1))
        offsets, scale = (self.centres - inside) / self._bin_width, self.sigma * math.sqrt(2)
        mass = ((offsets + 0.5) / scale).erf() - ((offsets - 0.5) / scale).erf()
        return mass / mass.sum(-1, keepdim=True)
