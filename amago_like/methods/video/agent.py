"""The world model as an agent: its loss, and acting by planning."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent, grad_norm
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.methods.video.cache import FEATURES, PICTURES
from amago_like.methods.video.clip_data import GOAL, IMAGE, ClipData
from amago_like.methods.video.encoders import DinoEncoder, PatchEncoder
from amago_like.methods.video.evaluation import PlanningEvaluator
from amago_like.methods.video.networks import FrameDecoder, FramePredictor
from amago_like.methods.video.planning import MPC
from amago_like.nets.layers.frames import Frames
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import Observations, TstepEncoder
from amago_like.registry import register_agent
from amago_like.settings import Size, configurable

__all__ = ["VideoWorldModel"]

_SMALLEST_SCALE = 1e-6
_DECODED_FRAMES = 8  # of a batch; the decoder should cost little beside the predictor


@dataclass
class _Episode:
    """What one env's planner remembers. Actions are standardised, one for each env step."""

    frames: deque[Tensor]
    taken: deque[Tensor]
    plan: Tensor | None = None
    steps: int = 0
    rounds: int = 0
    waiting: deque[Tensor] = field(default_factory=deque)


@register_agent("video")
@configurable("methods.video")
class VideoWorldModel(BaseAgent):
    """Predicts the next frame's patch features, and acts by `MPC` towards the observation `goal`.

    It has networks of its own, so the two encoder types of `Experiment` are not used.

    Args:
        num_hist: Frames that a prediction is made from.
        frame_skip: Env steps in one of the model's. Their actions are joined.
        decoder: Also train a `FrameDecoder`.
        rollout_steps: Of the held-out multi-step error.
        image_key: The observation that is the frame.

    Attributes:
        planner: The `MPC`. It may be replaced between episodes.
    """

    dataset_type = ClipData  # type: ignore[type-abstract]
    evaluator_type = PlanningEvaluator
    acts_in_fixed_shapes = False
    fitted: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    action_scales: Tensor  # (4, A): the mean, deviation, least and greatest

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        action_space: spaces.Space,
        max_seq_len: int,
        tstep_encoder_type: type[TstepEncoder],
        traj_encoder_type: type[TrajEncoder],
        encoder_type: type[PatchEncoder] = DinoEncoder,
        num_hist: Size = 3,
        frame_skip: Size = 1,
        decoder: bool = False,
        rollout_steps: Size = 4,
        image_key: str = IMAGE,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self.num_hist, self.frame_skip, self.rollout_steps = num_hist, frame_skip, rollout_steps
        self.image_key, self.planner = image_key, MPC()
        self.encoder = encoder = encoder_type()  # type: ignore[call-arg]
        shape = (encoder.grid**2, encoder.width)
        self.predictor = FramePredictor(num_hist, *shape, frame_skip * self.action_dim)
        self.decoder = FrameDecoder(encoder.grid, encoder.width, encoder.side) if decoder else None
        self.register_buffer("fitted", torch.tensor(False))
        self.register_buffer("feature_mean", torch.zeros(shape))
        self.register_buffer("feature_std", torch.ones(()))
        unscaled = torch.tensor([[0.0], [1], [-1], [1]]).repeat(1, self.action_dim)
        self.register_buffer("action_scales", unscaled)

    def init_encoders(self) -> None:
        """The patch encoder and the predictor take their place."""

    def describe(self) -> str:
        grid, name = self.encoder.grid, type(self.encoder).__name__
        return f"VideoWorldModel on {grid}x{grid} features of a {name}"

    @property
    def context(self) -> int:
        return self.num_hist

    # Fixed scales

    @torch.no_grad()
    def fit_scales(self, batches: Iterable[Batch], actions: np.ndarray) -> None:
        """From training data, and only once: targets must stay in one space."""
        if self.fitted:
            return
        count, sums, squares, pictures = 0, torch.zeros(()), torch.zeros(()), torch.zeros(())
        for batch in batches:
            features = batch.obs[FEATURES].flatten(0, 1).double()
            count += len(features)
            sums, squares = sums + features.sum(0), squares + features.square().sum(0)
            if self.decoder is not None:
                pictures = pictures + batch.obs[PICTURES].flatten(0, 1).sum(0) / 255
        self.feature_mean.copy_(mean := sums / count)
        self.feature_std.copy_((squares / count - mean**2).mean().clamp(min=1e-12).sqrt())
        if self.decoder is not None:
            self.decoder.background.copy_(pictures / count)
        each = torch.tensor(actions).view(-1, self.action_dim)
        spread = each.std(0, correction=0).clamp(min=_SMALLEST_SCALE)
        self.action_scales.copy_(torch.stack([each.mean(0), spread, each.amin(0), each.amax(0)]))
        self.fitted.fill_(True)

    def _scaled(self, features: Tensor) -> Tensor:
        return (features.float() - self.feature_mean) / self.feature_std

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, L, P, C) features and (B, L-1, frame_skip x A) actions, both standardised."""
        mean, std = self.action_scales[:2].repeat(1, self.frame_skip)
        return self._scaled(batch.obs[FEATURES]), (batch.actions - mean) / std

    # Learning

    def forward(self, batch: Batch, log_step: bool) -> Tensor:
        features, actions = self._inputs(batch)
        before, after = features[:, :-1], features[:, 1:]
        loss = F.mse_loss(self.predictor(before, actions), after)
        self.update_info = info = {"Prediction Loss": loss}
        if log_step or not self.training:
            info["Copy Loss"] = F.mse_loss(before, after)
            info["Skill"] = 1 - loss.detach() / info["Copy Loss"]
        if not self.training and len(actions) > 1:
            swapped = self.predictor(before, actions.roll(1, 0))
            info["Shuffled Action Loss"] = F.mse_loss(swapped, after)
        if self.decoder is not None:
            pictures = batch.obs[PICTURES][:_DECODED_FRAMES, -1] / 255
            decoded = self.decoder(features[:_DECODED_FRAMES, -1]).float()
            info["Decoder Loss"] = F.mse_loss(decoded, pictures)
            loss = loss + info["Decoder Loss"]
        return loss

    def rollout_errors(self, batch: Batch) -> dict[str, Tensor]:
        """At each step of predicting a window from its first frame alone."""
        features, actions = self._inputs(batch)
        errors = (self.predictor.rollout(features[:, :1], actions) - features[:, 1:]).square()
        by_step = enumerate(errors.mean((0, 2, 3)), 1)
        return {f"{steps}-Step Error": error for steps, error in by_step}

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        if self.decoder is None:
            return {}
        return {"decoder": torch.optim.Adam(self.decoder.parameters(), self.decoder.learning_rate)}

    def outer_layers(self) -> list[Tensor]:
        return [self.predictor.places, self.predictor.head.weight]

    def get_grad_norms(self) -> dict[str, Tensor]:
        return {"Predictor Grad Norm": grad_norm(self.predictor)}

    def why_no_predictions(self) -> str | None:
        return None if self.decoder else "there is no decoder (VideoWorldModel.decoder = False)"

    def predict_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Only the first frame is seen."""
        assert self.decoder is not None
        features, actions = self._inputs(batch)
        frames = torch.cat([features[:, :1], self.predictor.rollout(features[:, :1], actions)], 1)
        decoded = self.decoder(frames.flatten(0, 1)).float().clamp(0, 1)
        return batch.obs[PICTURES] / 255, decoded.unflatten(0, frames.shape[:2])

    # Acting

    def why_no_planning(self) -> str | None:
        if not isinstance(self.action_space, spaces.Box):
            return f"its actions are {self.action_space}, and the planners need a Box"
        for key in (self.image_key, GOAL):
            if key not in self.obs_space.spaces or self.obs_space[key].dtype != np.uint8:
                return f"its observation has no uint8 picture '{key}'"
        return None

    def init_hidden_state(self, batch_size: int, device: torch.device) -> list[_Episode]:
        past = (self.num_hist - 1) * self.frame_skip
        return [_Episode(deque([], self.num_hist), deque([], past)) for _ in range(batch_size)]

    def reset_hidden_state(self, hidden_state: list[_Episode], dones: np.ndarray) -> list[_Episode]:
        fresh = self.init_hidden_state(len(hidden_state), self.fitted.device)
        return [
            new if done else old for old, new, done in zip(hidden_state, fresh, dones, strict=True)
        ]

    def get_actions(
        self,
        obs: Observations,
        rl2s: Tensor,
        time_idxs: Tensor,
        hidden_state: Any = None,
        sample: bool = True,
    ) -> tuple[Tensor, Any]:
        """The search draws random numbers whatever `sample` is."""
        if reason := self.why_no_planning():
            raise ConfigError(f"The world model cannot plan in this env: {reason}.")
        episodes = hidden_state or self.init_hidden_state(len(rl2s), rl2s.device)
        chosen = []
        for row, episode in enumerate(episodes):

            def encode(key: str, row: int = row) -> Tensor:
                frame = Frames(self.obs_space[key].shape or ())(obs[key][row, -1:])
                return self._scaled(self.encoder(frame))[0]

            chosen.append(self._next_action(episode, encode))
        mean, std = self.action_scales[:2]
        return (torch.stack(chosen) * std + mean).clamp(-1, 1)[:, None], episodes

    def _next_action(self, episode: _Episode, encode: Callable[[str], Tensor]) -> Tensor:
        planner, skip = self.planner, self.frame_skip
        if episode.steps % skip == 0 and len(episode.waiting) < self.num_hist * skip:
            episode.frames.append(encode(self.image_key))  # earlier ones would never be used
        if not episode.waiting:
            if episode.rounds == planner.max_rounds:
                return torch.zeros_like(self.action_scales[0])
            plan, cut = self._plan(episode, encode(GOAL)), planner.execute * skip
            episode.waiting.extend(plan[:cut])
            episode.plan, episode.rounds = F.pad(plan[cut:], (0, 0, 0, cut)), episode.rounds + 1
        episode.taken.append(action := episode.waiting.popleft())
        episode.steps += 1
        return action

    def _plan(self, episode: _Episode, goal: Tensor) -> Tensor:
        planner, (mean, std, least, most) = self.planner, self.action_scales
        blank = goal.new_zeros(planner.horizon * self.frame_skip, self.action_dim)
        seen, past = torch.stack(list(episode.frames)), [action[None] for action in episode.taken]

        def cost(plans: Tensor) -> Tensor:
            earlier = [action.expand(len(plans), -1, -1) for action in past]
            actions = torch.cat([*earlier, plans], 1).view(
                len(plans), -1, self.frame_skip * self.action_dim
            )
            return planner.cost(
                self.predictor.rollout(seen.expand(len(plans), -1, -1, -1), actions), goal
            )

        start = blank if episode.plan is None else episode.plan
        return planner.search(cost, start, (least - mean) / std, (most - mean) / std)
