"""The video world model as an agent, which learns to predict and acts by planning."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent, grad_norm
from amago_like.contract import ActOutput, LossOutput, StepInput
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.methods.video.cache import FEATURES, PICTURES
from amago_like.methods.video.clip_data import GOAL, GOAL_PROPRIO, IMAGE, PROPRIO, ClipData
from amago_like.methods.video.encoders import DinoEncoder, PatchEncoder
from amago_like.methods.video.evaluation import PlanningEvaluator
from amago_like.methods.video.keypoints import Keypoints
from amago_like.methods.video.networks import FrameDecoder, FramePredictor
from amago_like.methods.video.planning import MPC
from amago_like.nets.layers.frames import Frames
from amago_like.nets.traj_encoders import TrajEncoder
from amago_like.nets.tstep_encoders import Observations, TstepEncoder
from amago_like.registry import register_agent
from amago_like.settings import Count, NonNegative, Size, configurable

_MIN_STD, _SMALL_ERROR = 1e-6, 0.01
_DECODED_FRAMES = 8  # of a batch; the decoder should cost little beside the predictor


class _MPCState(NamedTuple):
    """What the planner carries between steps. It is all zeros at the start of an episode."""

    frames: Tensor  # (N, num_hist, P, C+D) features, the newest last
    actions: Tensor  # (N, (num_hist - 1) x frame_skip, A) executed between those frames
    plans: Tensor  # (N, horizon x frame_skip, A) not yet executed, padded with zeros
    steps: Tensor  # (N,) env steps into the episode


def _mean_size(errors: Tensor) -> Tensor:
    """Return the mean of each row's root mean square, which is smoothed at 0."""
    return (errors.square().mean(-1) + _SMALL_ERROR**2).sqrt().mean()


def _proprio_size(space: spaces.Dict) -> int:
    """Return the length of the observation's proprioception, and refuse a space without any."""
    own, goal = (space[key].shape if key in space.spaces else () for key in (PROPRIO, GOAL_PROPRIO))
    if not own or len(own) > 1 or len(goal or ()) > 1 or (goal or ()) > own:
        raise ConfigError(
            f"VideoWorldModel.proprio_weight needs a vector '{PROPRIO}' in the observation, and "
            f"any '{GOAL_PROPRIO}' no longer than it; there is {space}. Without an env, the data "
            "must have proprioception."
        )
    return own[0]


@register_agent("video")
@configurable("methods.video")
class VideoWorldModel(BaseAgent):
    """Predicts the next frame's patch features, and acts by `MPC` towards the observation `goal`.

    It has networks of its own, so the two encoder types of `Experiment` are not used.

    Args:
        encoder_type: The frozen `PatchEncoder`, from frames to patch features.
        num_hist: Context length of the predictor, in frames.
        frame_skip: Env steps per model step. Their actions are concatenated.
        decoder: Also train a `FrameDecoder`, to visualise predictions.
        rollout_steps: Length of the open-loop rollout for the held-out error, in model steps.
        image_key: The observation key of the current frame.
        proprio_weight: Above 0, the observation `proprio` is predicted too. This weighs its mean
            squared error beside the features', in the loss and in the distance to `goal_proprio`.
        keypoints: Above 0, this many learned `Keypoints` are predicted in place of the features.

    Attributes:
        planner: The `MPC`. It may be replaced between episodes.
    """

    dataset_type = ClipData  # type: ignore[type-abstract]
    evaluator_type = PlanningEvaluator
    pure = True
    fitted: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    action_scales: Tensor  # (4, A): mean, standard deviation, minimum and maximum
    proprio_scales: Tensor  # (2, D): mean and standard deviation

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
        proprio_weight: NonNegative = 0.0,
        keypoints: Count = 0,
    ) -> None:
        super().__init__(
            obs_space, rl2_space, action_space, max_seq_len, tstep_encoder_type, traj_encoder_type
        )
        self.num_hist, self.frame_skip, self.rollout_steps = num_hist, frame_skip, rollout_steps
        self.image_key, self.planner = image_key, MPC()
        self.encoder = encoder = encoder_type()  # type: ignore[call-arg]
        shape = (encoder.grid**2, encoder.width)
        self.proprio_weight = proprio_weight
        self.proprio_size = size = _proprio_size(obs_space) if proprio_weight else 0
        self.keypoints = Keypoints(keypoints, encoder.grid, encoder.width) if keypoints else None
        self._tokens, self._channels = (1, 2 * keypoints) if keypoints else shape
        self.predictor = FramePredictor(
            num_hist, self._tokens, self._channels, frame_skip * self.action_dim, proprio_size=size
        )
        self.decoder = FrameDecoder(encoder.grid, self._channels, encoder.side) if decoder else None
        self.register_buffer("fitted", torch.tensor(False))
        self.register_buffer("feature_mean", torch.zeros(shape))
        self.register_buffer("feature_std", torch.ones(()))
        unscaled = torch.tensor([[0.0], [1], [-1], [1]]).repeat(1, self.action_dim)
        self.register_buffer("action_scales", unscaled)
        self.register_buffer(
            "proprio_scales", unscaled[:2, :1].repeat(1, size), persistent=size > 0
        )

    def init_encoders(self) -> None:
        """Build no encoders, since the patch encoder and the predictor take their place."""

    def describe(self) -> str:
        grid, name = self.encoder.grid, type(self.encoder).__name__
        points = f"{self._channels // 2} keypoints in " if self.keypoints else ""
        return f"VideoWorldModel on {points}{grid}x{grid} features of a {name}"

    @property
    def context(self) -> int:
        return self.num_hist

    # Standardisation

    @torch.no_grad()
    def fit_scales(self, batches: Iterable[Batch], actions: np.ndarray) -> None:
        """Fit the standardisation statistics, once only: regression targets must not drift."""
        if self.fitted:
            return
        count, sums, squares, pictures = 0, torch.zeros(()), torch.zeros(()), torch.zeros(())
        proprio = []
        for batch in batches:
            if self.proprio_size:
                proprio.append(batch.obs[PROPRIO].flatten(0, 1))
            features = batch.obs[FEATURES].flatten(0, 1).double()
            count += len(features)
            sums, squares = sums + features.sum(0), squares + features.square().sum(0)
            if self.decoder is not None:
                pictures = pictures + batch.obs[PICTURES].flatten(0, 1).sum(0) / 255
        mean = sums / count
        self.feature_mean.copy_(mean)
        self.feature_std.copy_((squares / count - mean**2).mean().clamp(min=1e-12).sqrt())
        if self.decoder is not None:
            self.decoder.background.copy_(pictures / count)
        if proprio:
            std, mean = torch.std_mean(torch.cat(proprio), 0, correction=0)
            self.proprio_scales.copy_(torch.stack([mean, std.where(std > _MIN_STD, 1)]))
        each = torch.tensor(actions).view(-1, self.action_dim)
        spread = each.std(0, correction=0).clamp(min=_MIN_STD)
        self.action_scales.copy_(torch.stack([each.mean(0), spread, each.amin(0), each.amax(0)]))
        self.fitted.fill_(True)

    def _scaled(self, features: Tensor, proprio: Tensor | None = None) -> Tensor:
        """Standardise and join (..., P, C) features and (..., D) proprioception.

        A goal's proprioception may be shorter than D. With keypoints, from here on P is 1 and C is
        their coordinates.
        """
        features = (features.float() - self.feature_mean) / self.feature_std
        if self.keypoints is not None:
            features = self.keypoints(features)
        if proprio is None or not self.proprio_size:
            return features
        mean, std = self.proprio_scales[:, : proprio.shape[-1]]
        copies = ((proprio.float() - mean) / std).unsqueeze(-2).expand(*features.shape[:-1], -1)
        return torch.cat([features, copies], -1)

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return standardised (B, L, P, C+D) features and (B, L-1, frame_skip x A) actions."""
        mean, std = self.action_scales[:2].repeat(1, self.frame_skip)
        features = self._scaled(batch.obs[FEATURES], batch.obs.get(PROPRIO))
        return features, (batch.actions - mean) / std

    def _visual(self, features: Tensor) -> Tensor:
        return features[..., : self._channels]

    # Learning

    def loss(self, batch: Batch, log_step: bool = False) -> LossOutput:
        attached, actions = self._inputs(batch)
        features = attached.detach()  # keypoints that never moved would be the easiest to predict
        visual, predicted = self._visual(features), self.predictor(features[:, :-1], actions)
        after = visual[:, 1:]
        loss = F.mse_loss(self._visual(predicted), after)
        metrics = {"Prediction Loss": loss}
        if log_step or not self.training:
            metrics["Copy Loss"] = F.mse_loss(visual[:, :-1], after)
            metrics["Skill"] = 1 - loss.detach() / metrics["Copy Loss"]
        if not self.training and len(actions) > 1:
            swapped = self.predictor(features[:, :-1], actions.roll(1, 0))
            metrics["Shuffled Action Loss"] = F.mse_loss(self._visual(swapped), after)
        size = self.proprio_size
        if size:
            metrics["Proprio Loss"] = F.mse_loss(
                predicted[:, :, 0, -size:], features[:, 1:, 0, -size:]
            )
            loss = loss + self.proprio_weight * metrics["Proprio Loss"]
        if self.keypoints is not None:
            # Contacts give a few large errors, which would dominate a squared loss.
            errors = predicted[:, :, 0] - features[:, 1:, 0]
            points, proprio = errors.split([self._channels, size], -1)
            loss = _mean_size(points) + (self.proprio_weight * _mean_size(proprio) if size else 0)
            metrics["Keypoint Loss"] = self.keypoints.loss(self._visual(attached))
            loss = loss + metrics["Keypoint Loss"]
        if self.decoder is not None:
            pictures = batch.obs[PICTURES][:_DECODED_FRAMES, -1] / 255
            decoded = self.decoder(visual[:_DECODED_FRAMES, -1]).float()
            metrics["Decoder Loss"] = F.mse_loss(decoded, pictures)
            loss = loss + metrics["Decoder Loss"]
        return LossOutput(loss, metrics, {})

    def rollout_errors(self, batch: Batch) -> dict[str, Tensor]:
        """Return each step's mean squared error in an open-loop rollout from the first frame."""
        features, actions = self._inputs(batch)
        errors = (self.predictor.rollout(features[:, :1], actions) - features[:, 1:]).square()
        by_step = enumerate(self._visual(errors).mean((0, 2, 3)), 1)
        return {f"{steps}-Step Error": error for steps, error in by_step}

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        if self.decoder is None:
            return {}
        return {"decoder": torch.optim.Adam(self.decoder.parameters(), self.decoder.learning_rate)}

    def outer_layers(self) -> list[Tensor]:
        heads = self.predictor.heads + ([self.keypoints.head] if self.keypoints else [])
        return [self.predictor.places, *(head.weight for head in heads)]

    def get_grad_norms(self) -> dict[str, Tensor]:
        return {"Predictor Grad Norm": grad_norm(self.predictor)}

    def why_no_predictions(self) -> str | None:
        return None if self.decoder else "there is no decoder (VideoWorldModel.decoder = False)"

    def predict_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the true images, and those predicted open loop from the first frame."""
        assert self.decoder is not None
        features, actions = self._inputs(batch)
        frames = torch.cat([features[:, :1], self.predictor.rollout(features[:, :1], actions)], 1)
        decoded = self.decoder(self._visual(frames).flatten(0, 1)).float().clamp(0, 1)
        return batch.obs[PICTURES] / 255, decoded.unflatten(0, frames.shape[:2])

    # Acting

    def why_no_planning(self) -> str | None:
        if not isinstance(self.action_space, spaces.Box):
            return f"its actions are {self.action_space}, and the planners need a Box"
        for key in (self.image_key, GOAL):
            if key not in self.obs_space.spaces or self.obs_space[key].dtype != np.uint8:
                return f"its observation has no uint8 picture '{key}'"
        return None

    def init_hidden_state(self, batch_size: int, device: torch.device) -> _MPCState:
        skip, zeros = self.frame_skip, self.feature_mean.new_zeros
        frame = (self._tokens, self._channels + self.proprio_size)
        return _MPCState(
            zeros((batch_size, self.num_hist, *frame), device=device),
            zeros((batch_size, (self.num_hist - 1) * skip, self.action_dim), device=device),
            zeros((batch_size, self.planner.horizon * skip, self.action_dim), device=device),
            zeros(batch_size, dtype=torch.long, device=device),
        )

    def reset_state(self, state: _MPCState, is_first: Tensor) -> _MPCState:
        return _MPCState(*(x.masked_fill(is_first.view(-1, *[1] * (x.ndim - 1)), 0) for x in state))

    def act(
        self, observation: StepInput, state: _MPCState | None, is_first: Tensor, sample: bool = True
    ) -> ActOutput:
        """Encode frames and plan, only for the envs that are due. Planning ignores `sample`."""
        reason = self.why_no_planning()
        if reason:
            raise ConfigError(f"The world model cannot plan in this env: {reason}.")
        state = state or self.init_hidden_state(len(is_first), is_first.device)
        frames, actions, plans, steps = self.reset_state(state, is_first)
        planner, skip, obs = self.planner, self.frame_skip, observation.obs
        period = planner.execute * skip
        # The planner may have been replaced by one with another horizon.
        plans = F.pad(plans, (0, 0, 0, planner.horizon * skip - plans.shape[1]))
        for row, step in enumerate(steps.tolist()):
            if planner.max_rounds is not None and step >= planner.max_rounds * period:
                plans[row] = 0
                continue
            steps_to_next_plan = -step % period
            if step % skip == 0 and steps_to_next_plan < self.num_hist * skip:
                now = self._encode(obs, self.image_key, PROPRIO, row)
                frames[row] = torch.cat([frames[row, 1:], now])
            if step % period == 0:
                empty = max(0, self.num_hist - 1 - step // skip)
                history = frames[row, empty:], actions[row, empty * skip :], plans[row].clone()
                plans[row] = self._plan(*history, self._encode(obs, GOAL, GOAL_PROPRIO, row)[0])
        action = plans[:, :1]
        actions = torch.cat([actions, action], 1)[:, 1:]
        plans = F.pad(plans[:, 1:], (0, 0, 0, 1))
        mean, std = self.action_scales[:2]
        state = _MPCState(frames, actions, plans, steps + 1)
        return ActOutput((action * std + mean).clamp(-1, 1), state, {})

    def _encode(self, obs: Observations, key: str, proprio_key: str, row: int) -> Tensor:
        """Return one env's (1, P, C+D) standardised features."""
        frame = Frames(self.obs_space[key].shape or ())(obs[key][row, -1:])
        proprio = obs[proprio_key][row, -1:] if proprio_key in obs else None
        return self._scaled(self.encoder(frame), proprio)

    def _plan(self, frames: Tensor, actions: Tensor, warm_start: Tensor, goal: Tensor) -> Tensor:
        """Search for one env's plan, given its latest frames and the actions between them."""
        # With these weights, the mean over all channels sums the two mean squared errors.
        total, visual = goal.shape[-1], self._channels
        weights = goal.new_full((total,), self.proprio_weight * total / max(1, total - visual))
        weights[:visual] = total / visual
        scales = weights.sqrt()
        goal = goal * scales

        def cost(plans: Tensor) -> Tensor:
            count, width = len(plans), self.frame_skip * self.action_dim
            joined = torch.cat([actions.expand(count, -1, -1), plans], 1).view(count, -1, width)
            predicted = self.predictor.rollout(frames.expand(count, -1, -1, -1), joined)
            predicted = predicted[..., :total]
            if total > visual:  # a copy, since autograd cannot save a tensor of inference mode
                predicted = predicted * scales.clone()
            return self.planner.cost(predicted, goal)

        mean, std, low, high = self.action_scales
        return self.planner.search(cost, warm_start, (low - mean) / std, (high - mean) / std)
