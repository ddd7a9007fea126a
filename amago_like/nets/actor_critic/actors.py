"""Actor heads: a state to one action distribution for each of the G discounts."""

from abc import ABC, abstractmethod

import torch.distributions as D
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import Capable
from amago_like.nets.ff import MLP, Norm, make_norm
from amago_like.nets.layers.activations import Activation, LogDict
from amago_like.nets.policy_dists import GMM, Discrete, PolicyOutput, TanhGaussian
from amago_like.settings import Count, Fraction, Size, configurable
from amago_like.system.overrides import overrides

__all__ = ["Actor", "BaseActorHead", "ResidualActor"]

ObsForActor = dict[str, Tensor] | None
LEGAL_ACTIONS = "legal actions"  # the entry of `straight_from_obs` that masks the outputs


class BaseActorHead(Capable, ABC):
    """Subclasses supply `actor_network_forward`, and treat each timestep alone.

    Args:
        continuous_dist_type, discrete_dist_type: The policy's family of distributions for Box
            actions, and for Discrete ones.
    """

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        discrete: bool,
        gammas: Tensor,
        continuous_dist_type: type[PolicyOutput] = TanhGaussian,
        discrete_dist_type: type[PolicyOutput] = Discrete,
    ) -> None:
        super().__init__()
        self.state_dim, self.action_dim, self.discrete = state_dim, action_dim, discrete
        self.gammas, self.num_gammas = gammas, len(gammas)
        self.policy_dist = (discrete_dist_type if discrete else continuous_dist_type)(action_dim)
        if self.policy_dist.is_discrete != discrete:
            kind = "discrete" if discrete else "continuous"
            raise ConfigError(f"{type(self.policy_dist).__name__} cannot be a {kind}_dist_type.")
        self.actions_differentiable = self.policy_dist.actions_differentiable

    @abstractmethod
    def actor_network_forward(
        self, state: Tensor, log_dict: LogDict = None, straight_from_obs: ObsForActor = None
    ) -> Tensor:
        """(B, L, D) to (B, L, G, `policy_dist.input_dimension`).

        `straight_from_obs` holds the keys named in the agent's `pass_obs_keys_to_actor`.
        """

    def forward(
        self, state: Tensor, log_dict: LogDict = None, straight_from_obs: ObsForActor = None
    ) -> D.Distribution:
        return self.policy_dist(self.outputs(state, straight_from_obs, log_dict), log_dict=log_dict)

    def outputs(self, state: Tensor, from_obs: ObsForActor, log_dict: LogDict = None) -> Tensor:
        """What `policy_dist` takes, with illegal actions masked."""
        from_obs = dict(from_obs or {})
        legal = from_obs.pop(LEGAL_ACTIONS, None)
        vec = self.actor_network_forward(state, log_dict=log_dict, straight_from_obs=from_obs)
        if legal is None:
            return vec
        return self.policy_dist.masked(vec.float(), legal.unsqueeze(-2))

    def act(self, state: Tensor, straight_from_obs: ObsForActor, sample: bool) -> Tensor:
        """(B, L, width) actions in policy form, from the last discount's policy."""
        if overrides(self, BaseActorHead, "forward"):
            dist = self(state, straight_from_obs=straight_from_obs)
            return self.policy_dist.choose(dist, sample)[..., -1, :]
        vec = self.outputs(state, straight_from_obs)
        return self.policy_dist.choose(self.policy_dist(vec[..., -1, :]), sample)


@configurable("nets.actor_critic")
class Actor(BaseActorHead):
    """One MLP, with an output head for each discount factor.

    Args:
        n_layers, d_hidden: Number and width of the hidden layers.
        activation: Activation function of the hidden layers.
        dropout_p: Dropout probability after each hidden layer.
        normalization: Normalisation of each hidden layer, before its activation.
        zero_output: Initialise the output layer to zero, unless the policy is a `GMM`.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        discrete: bool,
        gammas: Tensor,
        n_layers: Count = 2,
        d_hidden: Size = 256,
        activation: Activation = "leaky_relu",
        dropout_p: Fraction = 0.0,
        continuous_dist_type: type[PolicyOutput] = TanhGaussian,
        discrete_dist_type: type[PolicyOutput] = Discrete,
        normalization: Norm = None,
        zero_output: bool = False,
    ) -> None:
        super().__init__(
            state_dim, action_dim, discrete, gammas, continuous_dist_type, discrete_dist_type
        )
        outputs = self.num_gammas * self.policy_dist.input_dimension
        self.mlp = MLP(state_dim, d_hidden, n_layers, outputs, activation, normalization, dropout_p)
        zero_output &= not isinstance(
            self.policy_dist, GMM
        )  # identical components would never separate
        for parameter in self.mlp.output.parameters() if zero_output else ():
            nn.init.zeros_(parameter)

    def actor_network_forward(
        self, state: Tensor, log_dict: LogDict = None, straight_from_obs: ObsForActor = None
    ) -> Tensor:
        return self.mlp(state).unflatten(-1, (self.num_gammas, -1))


@configurable("nets.actor_critic")
class ResidualActor(BaseActorHead):
    """A deeper actor, of residual blocks x + norm(W2 act(norm(W1 x))).

    Args:
        feature_dim: Width of the residual stream.
        residual_blocks, residual_ff_dim: Number of residual blocks, and the hidden width of each.
        activation: Activation function of the hidden layers.
        normalization: Normalisation after each of a block's two linear layers.
        dropout_p: Dropout probability in the input MLP and on each block's output.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        state_dim: int,
        action_dim: int,
        discrete: bool,
        gammas: Tensor,
        feature_dim: Size = 256,
        residual_ff_dim: Size = 512,
        residual_blocks: Count = 2,
        activation: Activation = "leaky_relu",
        normalization: Norm = "layer",
        dropout_p: Fraction = 0.0,
        continuous_dist_type: type[PolicyOutput] = TanhGaussian,
        discrete_dist_type: type[PolicyOutput] = Discrete,
    ) -> None:
        super().__init__(
            state_dim, action_dim, discrete, gammas, continuous_dist_type, discrete_dist_type
        )
        self.input = MLP(state_dim, feature_dim, 1, feature_dim, activation, None, dropout_p)
        self.layers = nn.ModuleList(
            nn.Sequential(
                MLP(feature_dim, residual_ff_dim, 1, feature_dim, activation, normalization),
                make_norm(normalization, feature_dim),
                nn.Dropout(dropout_p),
            )
            for _ in range(residual_blocks)
        )
        self.output = nn.Linear(feature_dim, self.num_gammas * self.policy_dist.input_dimension)

    def actor_network_forward(
        self, state: Tensor, log_dict: LogDict = None, straight_from_obs: ObsForActor = None
    ) -> Tensor:
        hidden = self.input(state)
        for block in self.layers:
            hidden = hidden + block(hidden)
        return self.output(hidden).unflatten(-1, (self.num_gammas, -1))
