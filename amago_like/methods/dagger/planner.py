"""A receding-horizon policy that denoises a plan of H actions."""

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.agent.base import BaseAgent, grad_norm
from amago_like.contract import ActOutput, LossOutput, StepInput
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.methods.dagger.collector import DAggerCollector
from amago_like.methods.dagger.diffusion import MaskedDiffusion
from amago_like.methods.dagger.grids import MapEncoder
from amago_like.methods.dagger.replay import PlanBatch, PlanReplay, plans_from
from amago_like.nets.layers.blocks import Block
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import Observations, TstepEncoder
from amago_like.registry import register_agent
from amago_like.settings import NonNegative, Size, configurable
from amago_like.spaces import ACTION_MASK, action_codec

_TIME_BINS = 100
_MASKED_LOGIT = -1e4  # finite in float16


@register_agent("planner")
@configurable("methods.dagger")
class DiffusionPlanner(BaseAgent):
    """A Transformer over one token from the timestep encoder, the map's tokens, and the plan.

    It sees no history, so the trajectory encoder is not used. The end of a plan is a token like
    any action, which is masked and predicted, so that a plan's length is never given away.
    With `sample` it plans by ReMDM, and otherwise greedily. See `MaskedDiffusion`.

    Args:
        plan_length: Planning horizon H, in env steps.
        replan_every: Actions executed from each plan before replanning.
        d_model, n_layers, n_heads: Width, depth and attention heads of the denoising Transformer.
        use_map: Also condition on a `MapEncoder`'s tokens (the global stream).
        goal_loss_weight: Coefficient of the auxiliary goal loss, if `MapEncoder.goal_id` is set.
    """

    dataset_type = PlanReplay
    collector_type = DAggerCollector
    pure = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        plan_length: Size = 64,
        replan_every: Size = 16,
        d_model: Size = 256,
        n_layers: Size = 4,
        n_heads: Size = 4,
        use_map: bool = False,
        goal_loss_weight: NonNegative = 0.5,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self._masked = action_codec(action_space).is_masked_in(obs_space)
        if not self.discrete:
            raise ConfigError(
                "DiffusionPlanner needs Discrete actions. For others, set "
                "Experiment.agent_type = @CloningAgent."
            )
        if replan_every > plan_length:
            raise ConfigError("DiffusionPlanner.replan_every must not exceed plan_length.")
        self.plan_length, self.replan_every = plan_length, replan_every
        self.goal_loss_weight, self.diffusion = goal_loss_weight, MaskedDiffusion()
        self.end, self.mask = self.action_dim, self.action_dim + 1
        self.from_local = nn.Linear(self.tstep_encoder.emb_dim, d_model)
        self.map_encoder = MapEncoder(obs_space, d_model) if use_map else None
        sizes = (self.mask + 1, plan_length, _TIME_BINS)
        self.tokens, self.slots, self.times = (nn.Embedding(size, d_model) for size in sizes)
        for table in (self.tokens, self.slots, self.times):
            nn.init.normal_(table.weight, std=0.02 if table is self.times else 0.3)
        self.blocks = nn.ModuleList(Block(d_model, n_heads, 4 * d_model) for _ in range(n_layers))
        self.norm, self.head = nn.LayerNorm(d_model), nn.Linear(d_model, self.end + 1)
        forbidden = torch.zeros(plan_length, self.end + 1)
        forbidden[0, self.end] = _MASKED_LOGIT  # an episode that is still going needs an action
        self.register_buffer("forbidden", forbidden, persistent=False)

    def init_encoders(self) -> None:
        self.tstep_encoder = self.tstep_encoder_type(self.obs_space, self.rl2_space)

    def describe(self) -> str:
        encoder = type(self.tstep_encoder).__name__
        return f"DiffusionPlanner of {self.plan_length} actions, {encoder}"

    @property
    def context(self) -> int:
        return 1

    def _observe(self, obs: Observations, rl2s: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the (n, tokens, D) context, and the map's tokens before their gate."""
        step = {key: values[:, None] for key, values in obs.items()}
        local = self.from_local(self.tstep_encoder(step, rl2s[:, None]))
        if self.map_encoder is None:
            return local, None
        map_tokens = self.map_encoder(obs)
        return torch.cat([local, self.map_encoder.gated(map_tokens)], 1), map_tokens

    def denoise(self, context: Tensor, tokens: Tensor, times: Tensor) -> Tensor:
        """Return (n, H, actions + 1) logits for (n, H) tokens at (n,) diffusion times."""
        bins = (times * _TIME_BINS).long().clamp(max=_TIME_BINS - 1)
        plan = self.tokens(tokens) + self.slots.weight + self.times(bins)[:, None]
        x = torch.cat([context.to(plan.dtype), plan], 1)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, -self.plan_length :])) + self.forbidden

    def _mask_first_action(self, logits: Tensor, obs: Observations) -> Tensor:
        """Rule out illegal first actions. A later action is checked when it is executed."""
        if not self._masked:
            return logits
        illegal = F.pad(obs[ACTION_MASK] == 0, (0, 1))[:, None]
        # The end stays lower still, for a step at which nothing is legal.
        first = logits[:, :1].masked_fill(illegal, _MASKED_LOGIT / 2)
        return torch.cat([first, logits[:, 1:]], 1)

    # Acting

    def init_hidden_state(self, batch_size: int, device: torch.device) -> Tensor:
        """Return empty (N, `replan_every`) queues of actions. The end token pads a queue."""
        return torch.full((batch_size, self.replan_every), self.end, device=device)

    def reset_state(self, state: Tensor, is_first: Tensor) -> Tensor:
        return state.masked_fill(is_first[:, None], self.end)

    def plan(self, obs: Observations, rl2s: Tensor, sample: bool) -> Tensor:
        """Return (n, H) plans. The observation is encoded once for all denoising steps."""
        context = self._observe(obs, rl2s)[0]

        def denoise(tokens: Tensor, times: Tensor) -> Tensor:
            return self._mask_first_action(self.denoise(context, tokens, times), obs)

        blank = torch.full((len(rl2s), self.plan_length), self.mask, device=rl2s.device)
        decode = self.diffusion.sample if sample else self.diffusion.decode_greedily
        return decode(denoise, blank, self.mask)

    def act(
        self, observation: StepInput, state: Tensor | None, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        """Take each queue's next action. A queue that is empty or illegal gets a new plan."""
        if state is None:
            state = self.init_hidden_state(len(is_first), is_first.device)
        queue = self.reset_state(state, is_first)
        needs_plan = queue[:, 0] == self.end
        if self._masked:
            legal = F.pad(observation.obs[ACTION_MASK][:, -1], (0, 1))  # the end is not legal
            needs_plan = legal.gather(1, queue[:, :1]) == 0
        rows = needs_plan.nonzero()[:, 0]
        if len(rows):
            obs = {key: values[rows, -1] for key, values in observation.obs.items()}
            plans = self.plan(obs, observation.rl2s[rows, -1], sample)
            queue = queue.index_copy(0, rows, plans[:, : self.replan_every])
        return ActOutput(queue[:, :1, None], F.pad(queue[:, 1:], (0, 1), value=self.end), {})

    # Learning

    def _plans_in(self, batch: Batch) -> Tensor:
        """Return (B, H) target plans from another dataset's windows, such as held-out data."""
        taken = batch.actions[:, : self.plan_length].cpu().numpy()
        terminated = batch.dones[..., 0].cpu().numpy()[range(len(taken)), batch.lengths - 1]
        plans = plans_from(taken, taken, batch.lengths, terminated, self.plan_length)
        return torch.from_numpy(plans).to(batch.actions.device)

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        obs = {key: values[:, 0] for key, values in batch.obs.items()}
        plans = batch.plans if isinstance(batch, PlanBatch) else self._plans_in(batch)
        context, map_tokens = self._observe(obs, batch.rl2s[:, 0])
        tokens, times = self.diffusion.corrupt(plans, self.mask)
        logits = self._mask_first_action(self.denoise(context, tokens, times), obs)
        scored = (tokens == self.mask) & (plans >= 0)
        loss = self.diffusion.loss(logits, plans, scored, times)
        metrics = {"Diffusion Loss": loss}
        if log_step:
            correct = (logits[:, 0].argmax(-1) == plans[:, 0]) & scored[:, 0]
            metrics["First Action Accuracy"] = correct.sum() / scored[:, 0].sum().clamp(min=1)
        if self.map_encoder is not None and map_tokens is not None:
            metrics["Gate"] = self.map_encoder.gate.detach().sigmoid()
            if self.map_encoder.goal_head is not None:
                metrics["Goal Loss"] = self.map_encoder.goal_loss(map_tokens, obs)
                loss = loss + self.goal_loss_weight * metrics["Goal Loss"]
        return LossOutput(loss, metrics, {})

    def outer_layers(self) -> list[Tensor]:
        return [*super().outer_layers(), self.head.weight]

    def get_grad_norms(self) -> dict[str, Tensor]:
        return {"Grad Norm": grad_norm(self)}
