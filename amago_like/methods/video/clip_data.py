"""What the datasets of clips share. Lengths count the model's steps, of `frame_skip` frames."""

import math
import random
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import gin
import numpy as np
import torch
from gymnasium import Space, spaces

from amago_like.errors import ConfigError, warn
from amago_like.experiment import Experiment
from amago_like.loading import Batch, RLData, RLDataset
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.protocols import RunSettings
from amago_like.methods.video.cache import FEATURES, PICTURES, CachedRows
from amago_like.spaces import action_codec

if TYPE_CHECKING:
    from amago_like.methods.video.agent import VideoWorldModel

IMAGE, GOAL, PROPRIO, GOAL_PROPRIO = "image", "goal", "proprio", "goal_proprio"
_CLIPS_FOR_STATISTICS = 512


class ClipSteps(NamedTuple):
    """A clip as L steps of the model.

    Attributes:
        obs: L+1 rows each of the features, the pictures and the proprioception, as far as they are
            needed. Without features, the pictures are encoded as a batch is made.
        actions: (L, frame_skip x A) in stored form.
    """

    obs: dict[str, np.ndarray | CachedRows]
    actions: np.ndarray


Window = tuple[ClipSteps, int]  # a clip, and the step at which the window starts


def as_batch(obs: Mapping[str, Any], actions: np.ndarray) -> Batch:
    """Return a batch of equally long windows, with zero rewards."""
    rows, steps, _ = actions.shape
    chosen = torch.tensor(actions, dtype=torch.float32)
    zeros = torch.zeros(rows, steps, 1)
    return Batch(
        obs={key: torch.as_tensor(values) for key, values in obs.items()},
        rl2s=torch.nn.functional.pad(chosen, (1, 0, 1, 0)),
        rews=zeros,
        dones=zeros.bool(),
        actions=chosen,
        time_idxs=torch.arange(steps + 1).repeat(rows, 1)[..., None],
        lengths=np.full(rows, steps),
    )


def bounds_of(actions: np.ndarray) -> spaces.Box:
    """Return the smallest Box that holds the (n, A) actions. A constant one gets a range of 1."""
    low, high = actions.min(0), actions.max(0)
    return spaces.Box(low, np.where(high > low, high, low + 1), dtype=np.float32)


def box_between(bounds: Sequence[Any], width: int) -> spaces.Box:
    """Return the Box that the setting `action_bounds` describes."""
    try:
        low, high = (np.broadcast_to(np.float32(bound), width).copy() for bound in bounds)
        return spaces.Box(low, high)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"action_bounds is {bounds}, but must be (low, high), each one or {width} numbers."
        ) from error


class ClipData(RLDataset):
    """The base class of the datasets that a `VideoWorldModel` learns from."""

    clip_actions = False
    action_bounds: Sequence[Any] | None = None

    @abstractmethod
    def _held_out_clips(self) -> Sequence[ClipSteps]:
        """Return the clips to validate on, and to show predictions of."""

    @property
    def save_new_trajs_to(self) -> None:
        return None

    def sample_random_trajectory(self) -> RLData:
        raise ConfigError(f"A {type(self).__name__} holds features, so it cannot be mixed.")

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        if experiment.collects:
            raise ConfigError(
                "A video world model learns offline. Set Experiment.train_timesteps_per_epoch = 0."
            )
        if experiment.action_repeat > 1:
            raise ConfigError(
                "Set VideoWorldModel.frame_skip in place of Experiment.action_repeat."
            )
        run = self._experiment = cast(Experiment, experiment)
        self._is_val_dataset = self is not run.data
        # The agent cannot be asked, since it is built from the spaces that depend on this.
        bound = gin.get_bindings("methods.video.VideoWorldModel", resolve_references=False)
        given = bound | getattr(run.agent_type, "keywords", {})
        self._wants_proprio = bool(given.get("proprio_weight"))
        super().configure_from_experiment(experiment)

    def expect_agent(self, agent: torch.nn.Module) -> None:
        if not hasattr(agent, "fit_scales"):
            raise ConfigError(f"A {type(self).__name__} is only for a VideoWorldModel.")
        self._agent = cast("VideoWorldModel", agent)
        self._wants_proprio = self._agent.proprio_size > 0
        run = self._experiment
        self._codec = action_codec(run.blueprint.action_space)
        if run.ranks.is_main and not self._is_val_dataset:
            reason = self._agent.why_no_planning()
            if run.has_env and reason:
                warn(f"There will be no planning in the env: {reason}.")
            if run.held_out_data is None:
                warn("No data is held out, so there is no validation. Set Experiment.val_dataset.")

    # From clips to the model's steps

    def _spaces_for(
        self, frame_shape: Sequence[int], actions: Space, proprio: np.ndarray | None
    ) -> tuple[Space, Space]:
        """Return the spaces of a run without an env. They have only what the model reads."""
        picture = spaces.Box(0, 255, tuple(frame_shape), np.uint8)
        leaves: dict[str, Space] = {IMAGE: picture, GOAL: picture}
        if proprio is not None and self._wants_proprio:
            leaves[PROPRIO] = leaves[GOAL_PROPRIO] = spaces.Box(-np.inf, np.inf, proprio.shape[-1:])
        return spaces.Dict(leaves), actions

    def _stored_form(self, name: str, actions: np.ndarray, in_env_units: bool) -> np.ndarray:
        """Check a clip's (n, A) actions against the action space, and return their stored form."""
        codec = self._codec
        width = codec.width if in_env_units else codec.size
        if actions.shape[1] != width:
            raise ConfigError(
                f"{name} has {actions.shape[1]} numbers an action; {codec.env_space} has {width}."
            )
        if not in_env_units:
            return actions
        chosen = codec.from_env(actions)
        kept = codec.to_env(chosen).reshape(actions.shape)
        outside = ~np.isclose(kept, actions, 1e-3, 1e-3).all(1)
        if self.clip_actions or not outside.any():
            return codec.to_stored(chosen)
        space = codec.env_space
        is_estimate = not self._experiment.has_env and self.action_bounds is None
        if is_estimate and isinstance(space, spaces.Box) and space.is_bounded():
            # The range of some of the data is only a scale, and no limit on the rest.
            low, high = space.low.ravel(), space.high.ravel()
            return 2 * (actions - low) / (high - low) - 1
        raise ConfigError(
            f"{name} has the action {actions[outside][0]}, which is outside {space}. Give the data "
            f"in the env's units, or set {type(self).__name__}.clip_actions = True if the env "
            "clips such actions."
        )

    def _steps_of(
        self, name: str, obs: dict[str, Any], actions: np.ndarray, proprio: np.ndarray | None
    ) -> ClipSteps:
        """Skip through a clip's stored actions and its proprioception, as `obs` already does."""
        skip, frames, size = self._agent.frame_skip, len(actions) + 1, self._agent.proprio_size
        if size:
            if proprio is None or proprio.shape != (frames, size) or not np.isfinite(proprio).all():
                found = "none" if proprio is None else proprio.shape
                raise ConfigError(
                    f"{name} needs ({frames}, {size}) finite numbers of proprioception, and has "
                    f"{found}. Without any, set VideoWorldModel.proprio_weight = 0."
                )
            obs = obs | {PROPRIO: proprio[::skip].astype(np.float32)}
        steps = len(actions) // skip
        return ClipSteps(obs, actions[: steps * skip].reshape(steps, skip * actions.shape[1]))

    def _why_too_short(self, name: str, frames: int) -> str | None:
        needed = self._agent.num_hist * self._agent.frame_skip + 1
        if frames >= needed:
            return None
        return f"{name} has {frames} frames, but a window needs {needed}."

    def _fit_scales(self, clips: Sequence[ClipSteps]) -> None:
        """Have the agent standardise by these clips, unless it has its statistics already."""
        some = clips[:: math.ceil(len(clips) / _CLIPS_FOR_STATISTICS)]
        batches = (self._batch_of([(clip, 0)], len(clip.actions)) for clip in some)
        self._agent.fit_scales(batches, np.concatenate([clip.actions for clip in clips]))

    # Batches

    def _rows(self, size: BatchSize) -> int:
        return size.rows or math.ceil(size.timesteps / self._agent.num_hist)

    def _batch_of(self, windows: Sequence[Window], length: int) -> Batch:
        """Cut out windows of `length` steps, and encode their pictures if they have no features."""
        obs: dict[str, Any] = {
            name: np.stack([clip.obs[name][start : start + length + 1] for clip, start in windows])
            for name in windows[0][0].obs
        }
        if FEATURES not in obs:
            frames = torch.from_numpy(obs[PICTURES]).flatten(0, 1).to(self._experiment.DEVICE)
            pictures = self._agent.encoder.resize(frames)
            for name, rows in (FEATURES, self._agent.encoder(pictures)), (PICTURES, pictures):
                obs[name] = rows.unflatten(0, (len(windows), -1)).cpu()
        actions = np.stack([clip.actions[start : start + length] for clip, start in windows])
        return as_batch(obs, actions)

    def _all_windows(self, clips: Sequence[ClipSteps], rows: int, length: int) -> Iterator[Batch]:
        """Yield the windows that share no transition, shuffled into batches of about `rows`."""
        windows = [
            (clip, start)
            for clip in clips
            for start in range(0, len(clip.actions) - length + 1, length)
        ]
        random.Random(0).shuffle(windows)
        # A batch needs two windows or more, so that their actions can be swapped.
        count = min(math.ceil(len(windows) / rows), max(1, len(windows) // 2))
        for first in range(count):
            yield self._batch_of(windows[first::count], length)

    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        """Yield all held-out windows of `length` steps. There may be none."""
        return self._all_windows(self._held_out_clips(), self._rows(size), length)

    def held_out_batches(self, size: BatchSize, count: int) -> Iterator[Batch]:
        return self.held_out_windows(size, self._agent.num_hist)

    def batch_to_show(self, size: BatchSize, seed: int) -> Batch:
        by_length = sorted(self._held_out_clips(), key=lambda clip: -len(clip.actions))
        shown = by_length[: self._rows(size)]
        length = min(2 * self._agent.rollout_steps, len(shown[-1].actions))
        return self._batch_of([(clip, 0) for clip in shown], length)
