"""Dreamer's replay, actor, critic and loss. Shapes: n real timesteps, H imagined steps."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent, grad_norm
from amago_like.contract import ActOutput, LossOutput, State, StepInput
from amago_like.errors import ConfigError
from amago_like.hindsight import NoOpRelabeler
from amago_like.loading import Batch, BatchSize, DiskTrajDataset
from amago_like.loading.replay.states import MEMORY, state_updates
from amago_like.methods.dreamer.actors import action_distribution
from amago_like.methods.dreamer.layers import TwoHot, deterministic_draws, draw_one_hot, head
from amago_like.methods.dreamer.returns import ReturnScale, lambda_returns
from amago_like.methods.dreamer.rssm import join_features
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.methods.dreamer.world_model import Filtered, WorldModel
from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import TstepEncoder
from amago_like.registry import register_agent
from amago_like.settings import Fraction, NonNegative, Rate, Size, configurable
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.system.files import PathLike


@configurable("methods.dreamer")
class LatentReplay(DiskTrajDataset):
    """A `DiskTrajDataset`, with its settings, that stores the deterministic state h_t of each step.

    The stochastic state z_t is not stored: a window's first one is inferred again.
    """

    def __init__(self, dset_root: PathLike, dset_name: str) -> None:
        super().__init__(dset_root, dset_name)
        if type(self.relabeler) is not NoOpRelabeler:
            raise ConfigError("Dreamer takes no relabeler: its stored memories would not match.")
        self._keep_states(DreamerSize().memory)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        return self._gather_batch(size, seed)


@register_agent("dreamer")
@configurable("methods.dreamer")
class DreamerAgent(BaseAgent):
    """Learns a `WorldModel`, and an actor and a critic from rollouts in that model.

    It has networks of its own, which `DreamerSize` sets, so the two encoder types are not used.
    With action masks, it learns to predict them, and imagines only actions that it takes for legal.

    Args:
        gamma: Discount factor.
        return_lambda: The lambda of the TD(lambda) returns.
        horizon: Imagination horizon: steps rolled out in the model from each replayed timestep.
        entropy_coeff: Coefficient of the actor's entropy bonus.
        critic_loss_weight: Weight of the critic's loss on imagined rollouts.
        replay_value_weight: Weight of the critic's loss on replayed rewards, which also trains the
            world model.
        tau: Polyak averaging coefficient for the slow critic, which only regularises.
        bins: Two-hot bins of the reward head and the critic. It must be odd.
    """

    dataset_type = LatentReplay
    pure = fixed_shapes = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        gamma: Fraction = 1 - 1 / 333,
        return_lambda: Fraction = 0.95,
        horizon: Size = 15,
        entropy_coeff: NonNegative = 3e-4,
        critic_loss_weight: NonNegative = 1.0,
        replay_value_weight: NonNegative = 0.3,
        tau: Rate = 0.02,
        bins: Size = 255,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        if bins % 2 == 0 or bins < 3:
            raise ConfigError(f"DreamerAgent.bins ({bins}) must be odd, and 3 or more.")
        self.gamma, self.return_lambda, self.horizon = gamma, return_lambda, horizon
        self.entropy_coeff, self.tau = entropy_coeff, tau
        self.critic_loss_weight, self.replay_value_weight = critic_loss_weight, replay_value_weight
        self.size = size = DreamerSize()
        self.distribution, self.two_hot = action_distribution(action_space), TwoHot(bins)
        self.world = WorldModel(obs_space, self.action_dim, size, self.two_hot)
        self.actor = head(size.features, size.units, size.layers, self.distribution.width, 0.01)
        self.critic = head(size.features, size.units, size.layers, bins, scale=0)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.return_scale = ReturnScale()
        self.mask_head = None
        codec = action_codec(action_space)
        if codec.is_masked_in(obs_space):
            self.mask_head = head(size.features, size.units, 1, codec.mask_size)

    def init_encoders(self) -> None:
        """Build nothing, since the world model has its own encoder and sequence model."""

    def describe(self) -> str:
        return f"DreamerAgent {'without' if self.world.decoder is None else 'with'} a decoder"

    # Acting

    def init_hidden_state(self, batch_size: int, device: torch.device) -> Tensor:
        """Return zeros. The recurrent state is the last timestep's features, (z_t, h_t)."""
        return torch.zeros(batch_size, self.size.features, device=device)

    def reset_state(self, state: State, is_first: Tensor) -> State:
        return None if state is None else state.masked_fill(is_first[:, None], 0)

    def act(
        self, observation: StepInput, state: State, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        state = self.reset_state(state, is_first)
        rssm = self.world.rssm
        obs, rl2s, time_idxs = observation
        if state is None:
            state = self.init_hidden_state(len(rl2s), rl2s.device)
        latent, memory = state.split([self.size.latent, self.size.memory], -1)
        memory = rssm.advance(memory, latent, rssm.encode_actions(rl2s[:, 0, 1:]))
        embedding = self.world.encoder({key: values[:, 0] for key, values in obs.items()})
        posterior = rssm.posterior(memory, rssm.evidence(embedding))
        draws = None
        if not sample:
            draws = deterministic_draws(time_idxs.reshape(-1, 1), self.size.variables)
        latent = draw_one_hot(posterior, draws).flatten(1)
        features = join_features(latent, memory)
        legal = None if self.mask_head is None else obs[ACTION_MASK][:, 0]
        chosen = self.distribution.choose(self.actor(features), legal, sample)
        action = self.distribution.to_policy_form(chosen)[:, None]
        return ActOutput(action, features, {MEMORY: memory.half()})

    # Learning

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        metrics: dict[str, Any] = {}
        batch = self.reward_guard(batch)
        filtered = self.world.filter(batch)
        rewards = filtered.packing.pack(batch.rl2s[..., 0])
        terminal = filtered.packing.pack(F.pad(batch.dones[..., 0].float(), (1, 0)))
        losses, priors = self.world.losses(filtered, rewards, terminal)
        legal = None
        if self.mask_head is not None:
            legal = filtered.obs[ACTION_MASK] != 0
            logits = self.mask_head(filtered.features).float()
            errors = F.binary_cross_entropy_with_logits(logits, legal.float(), reduction="none")
            # Nothing is chosen in a terminal state, so its mask may be anything.
            losses["Mask Loss"] = filtered.packing.mean(errors.sum(-1) * (1 - terminal))
        actor_critic_losses, returns, slow_values = self._imagined_losses(
            filtered.features, terminal, filtered.packing, metrics if log_step else None, legal
        )
        losses |= actor_critic_losses
        losses["Replay Value Loss"] = self._replay_value_loss(batch, filtered, returns, slow_values)

        if log_step:
            for name, probabilities in ("Prior", priors), ("Posterior", filtered.posteriors):
                nats = torch.special.entr(probabilities.detach()).sum((-2, -1))
                metrics[f"{name} Entropy"] = nats.mean()
        weights = self.world.loss_weights | {
            "Critic Loss": self.critic_loss_weight,
            "Replay Value Loss": self.replay_value_weight,
        }
        total = torch.stack([weights.get(name, 1) * loss for name, loss in losses.items()]).sum()
        # A window's first state was only read, and another window may have refreshed it.
        memories = filtered.packing.unpack(filtered.memories.detach())[:, 1:]
        updates = state_updates(memories, range(1, filtered.packing.width))
        return LossOutput(total, metrics | losses, updates)

    @torch.no_grad()
    def _imagine(self, start: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Roll the actor out in the model, from (n, features) states whose real mask is `legal`.

        Return (H+1, n, features), the (H, n, A) actions between them, and their predicted masks.
        """
        features = [start]
        actions = []
        masks = [] if legal is None else [legal]
        for step in range(self.horizon):
            if step and self.mask_head is not None:
                legal = self.mask_head(features[-1]) > 0
                masks.append(legal)
            actions.append(self.distribution.choose(self.actor(features[-1]), legal))
            features.append(self.world.rssm.imagine(features[-1], actions[-1]))
        return torch.stack(features), torch.stack(actions), torch.stack(masks) if masks else None

    def _imagined_losses(
        self,
        start: Tensor,
        terminal: Tensor,
        packing: Packing,
        log: dict[str, Any] | None,
        legal: Tensor | None = None,
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the actor's and critic's losses, and the returns and slow values of `start`."""
        features, actions, masks = self._imagine(start.detach(), legal)
        torch.clear_autocast_cache()  # some versions would reuse weights cast with no gradient
        logits = self.critic(features[:-1])
        with torch.no_grad():
            rewards, continues = self.world.predict(features[1:])
            last_values = self.two_hot.mean(self.critic(features[-1:]))
            values = torch.cat([self.two_hot.mean(logits), last_values])
            slow_values = self.two_hot.mean(self.slow_critic(features[:-1]))
            returns = lambda_returns(
                rewards, self.gamma * continues, values[1:], self.return_lambda
            )
            # Whether a real state is terminal is known, so the model is not asked.
            weights = (self.gamma * torch.cat([1 - terminal[None], continues[:-1]])).cumprod(0)
            unpadded = returns if packing.real is None else returns.where(packing.real, torch.nan)
            scale = self.return_scale.update(unpadded)
            advantages = (returns - values[:-1]) / scale
        outputs = self.actor(features[:-1])
        log_probs, entropies = self.distribution.log_prob_and_entropy(outputs, actions, masks)
        gains = advantages * log_probs + self.entropy_coeff * entropies
        errors = self.two_hot.loss(logits, torch.stack([returns, slow_values], -1)).sum(-1)
        if log is not None:
            log |= {
                "Policy Entropy": entropies.detach().mean(),
                "Imagined Reward": rewards.mean(),
                "Imagined Continue": continues.mean(),
                "Imagined Weight": weights.mean(),
                "Imagined Return": returns.mean(),
                "Value": values.mean(),
                "Slow Value": slow_values.mean(),
                "Advantage Mean": advantages.mean(),
                "Advantage Std": advantages.std(),
                "Return Scale": scale,
            }
        terms = {"Actor Loss": -gains, "Critic Loss": errors}
        losses = {name: packing.mean(weights * term, axis=1) for name, term in terms.items()}
        return losses, returns[0], slow_values[0]

    def _replay_value_loss(
        self, batch: Batch, filtered: Filtered, imagined_returns: Tensor, slow_values: Tensor
    ) -> Tensor:
        """Return the critic's loss on real rewards, bootstrapped from the imagined returns."""
        unpack = filtered.packing.unpack
        transitions = batch.transitions()
        is_real = unpack(torch.ones_like(slow_values))
        lambdas = self.return_lambda * F.pad(is_real[:, 2:], (0, 1))
        discounts = self.gamma * ~batch.dones[..., 0]
        arrivals = (batch.rews[..., 0], discounts, unpack(imagined_returns)[:, 1:], lambdas)
        returns = lambda_returns(*(values.T for values in arrivals)).T
        targets = transitions.pack(torch.stack([returns, unpack(slow_values)[:, :-1]], -1))
        logits = self.critic(transitions.pack(unpack(filtered.features)[:, :-1]))
        return transitions.mean(self.two_hot.loss(logits, targets).sum(-1))

    @torch.no_grad()
    def _move_slow_critic(self, rate: float | Tensor) -> None:
        for slow, live in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(live, rate)

    def soft_sync_targets(self) -> None:
        self._move_slow_critic(self.tau * self.step_applied)

    def hard_sync_targets(self) -> None:
        self._move_slow_critic(1.0)

    def outer_layers(self) -> list[Tensor]:
        heads = (self.actor, self.critic, self.world.reward_head)
        return [network[-1].get_parameter("weight") for network in heads]

    def get_grad_norms(self) -> dict[str, Tensor]:
        parts = {"World Model": self.world, "Actor": self.actor, "Critic": self.critic}
        return {f"{name} Grad Norm": grad_norm(part) for name, part in parts.items()}

    # Looking at the model

    def first_values(self, batch: Batch) -> tuple[Tensor, float]:
        filtered = self.world.filter(batch)
        first_features = filtered.packing.unpack(filtered.features)[:, 0]
        return self.two_hot.mean(self.critic(first_features)), self.gamma

    def why_no_predictions(self) -> str | None:
        if self.world.decoder is None:
            return "the world model has no decoder (WorldModel.decoder = False)"
        return None if self.world.decoder.spec.image_keys else "no observation is an image"

    def predict_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.world.predict_images(batch)
