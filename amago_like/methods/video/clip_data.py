"""What the datasets of clips share. Lengths count the model's steps, of `frame_skip` frames."""

import functools
import math
import random
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import gin
import numpy as np
import torch
from gymnasium import Space, spaces

from amago_like.errors import ConfigError, warn
from amago_like.experiment import Experiment
from amago_like.loading import Batch, RLData, RLDataset
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.protocols import RunSettings
from amago_like.methods.video.cache import FEATURES, PICTURES
from amago_like.spaces import action_codec

if TYPE_CHECKING:
    from amago_like.methods.video.agent import VideoWorldModel

T = TypeVar("T")
IMAGE, GOAL, PROPRIO, GOAL_PROPRIO = "image", "goal", "proprio", "goal_proprio"


class RawWindow(NamedTuple):
    """A window of L steps whose frames are not yet encoded."""

    frames: torch.Tensor  # (L+1, height, width, 1 or 3) uint8
    actions: np.ndarray  # (L, frame_skip x A) in stored form
    proprio: np.ndarray | None  # (L+1, D)

    def cut(self, start: int, length: int) -> "RawWindow":
        kept = slice(start, start + length + 1)
        proprio = None if self.proprio is None else self.proprio[kept]
        return RawWindow(self.frames[kept], self.actions[start : start + length], proprio)


def strided_starts(steps: int, length: int) -> range:
    """Return the starts of windows that share a frame with their neighbours, and no transition."""
    return range(0, steps - length + 1, length)


def shuffled_batches(windows: Sequence[T], rows: int) -> list[list[T]]:
    """Shuffle windows into batches of about `rows`. Each has two or more, to swap actions."""
    mixed = list(windows)
    random.Random(0).shuffle(mixed)
    count = min(math.ceil(len(mixed) / rows), len(mixed) // 2 or len(mixed))
    return [mixed[first::count] for first in range(count)]


def join_actions(actions: np.ndarray, frame_skip: int) -> np.ndarray:
    """Join (L-1, A) actions into (steps, frame_skip x A), and drop any that are left over."""
    steps = len(actions) // frame_skip
    return actions[: steps * frame_skip].reshape(steps, frame_skip * actions.shape[1])


def as_batch(obs: Mapping[str, Any], actions: np.ndarray) -> Batch:
    """Return a batch of equally long windows, with zero rewards."""
    rows, steps, _ = actions.shape
    chosen, nothing = torch.tensor(actions, dtype=torch.float32), torch.zeros(rows, steps, 1)
    return Batch(
        obs={key: torch.as_tensor(values) for key, values in obs.items()},
        rl2s=torch.nn.functional.pad(chosen, (1, 0, 1, 0)),
        rews=nothing,
        dones=nothing.bool(),
        actions=chosen,
        time_idxs=torch.arange(steps + 1).repeat(rows, 1)[..., None],
        lengths=np.full(rows, steps),
    )


def bounds_of(actions: np.ndarray) -> spaces.Box:
    low, high = actions.min(0), actions.max(0)
    return spaces.Box(low, np.where(high > low, high, low + 1), dtype=np.float32)


def box_between(bounds: Sequence[Any], width: int) -> spaces.Box:
    try:
        low, high = (np.broadcast_to(np.float32(bound), width).copy() for bound in bounds)
        return spaces.Box(low, high)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"action_bounds is {bounds}, but must be (low, high), each one or {width} numbers."
        ) from error


def _env_actions(run: Experiment) -> Space:
    return run.blueprint.action_space


class ClipData(RLDataset):
    """The base class of the datasets that a `VideoWorldModel` learns from."""

    clip_actions = False
    action_bounds: Sequence[Any] | None = None

    @abstractmethod
    def held_out_windows(self, size: BatchSize, length: int) -> Iterator[Batch]:
        """Yield all non-overlapping windows of `length` steps. There may be none."""

    def held_out_batches(self, size: BatchSize, count: int) -> Iterator[Batch]:
        return self.held_out_windows(size, self._agent.num_hist)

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
        run = cast(Experiment, experiment)
        self._device, self._is_val_dataset = run.DEVICE, self is not run.data
        self._is_main, self._has_env = run.ranks.is_main, run.has_env
        # The spaces are needed before the agent can be built.
        bound = gin.get_bindings("methods.video.VideoWorldModel", resolve_references=False)
        given = bound | getattr(run.agent_type, "keywords", {})
        self._wants_proprio = bool(given.get("proprio_weight"))
        self._validates = run.held_out_data is not None
        self._env_actions = functools.partial(_env_actions, run)  # known once the envs exist
        super().configure_from_experiment(experiment)

    def expect_agent(self, agent: torch.nn.Module) -> None:
        if not hasattr(agent, "fit_scales"):
            raise ConfigError(f"A {type(self).__name__} is only for a VideoWorldModel.")
        self._agent = cast("VideoWorldModel", agent)
        self._codec = action_codec(self._env_actions())
        if self._is_main and not self._is_val_dataset:
            if self._has_env and (reason := self._agent.why_no_planning()):
                warn(f"There will be no planning in the env: {reason}.")
            if not self._validates:
                warn("No data is held out, so there is no validation. Set Experiment.val_dataset.")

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
        is_estimate = not self._has_env and self.action_bounds is None
        if is_estimate and isinstance(space, spaces.Box) and space.is_bounded():
            # The range of some of the data is only a scale, and no limit on the rest.
            low, high = space.low.ravel(), space.high.ravel()
            return 2 * (actions - low) / (high - low) - 1
        raise ConfigError(
            f"{name} has the action {actions[outside][0]}, which is outside {space}. Give the data "
            f"in the env's units, or set {type(self).__name__}.clip_actions = True if the env "
            "clips such actions."
        )

    def _proprio_of(self, name: str, given: np.ndarray | None, frames: int) -> np.ndarray | None:
        """Return (frames, D) float32 proprioception, or None if the model takes none."""
        size = self._agent.proprio_size
        if not size:
            return None
        if given is None or given.shape != (frames, size) or not np.isfinite(given).all():
            found = "none" if given is None else given.shape
            raise ConfigError(
                f"{name} needs ({frames}, {size}) finite numbers of proprioception, and has "
                f"{found}. Without any, set VideoWorldModel.proprio_weight = 0."
            )
        return given.astype(np.float32)

    def _rows(self, size: BatchSize) -> int:
        return size.rows or math.ceil(size.timesteps / self._agent.num_hist)

    def _encoded(self, windows: Sequence[RawWindow]) -> Batch:
        encoder, frames = self._agent.encoder, torch.cat([one.frames for one in windows])
        pictures = encoder.resize(frames.to(self._device))
        flat = {FEATURES: encoder(pictures), PICTURES: pictures}
        obs = {name: rows.unflatten(0, (len(windows), -1)).cpu() for name, rows in flat.items()}
        if self._agent.proprio_size:
            obs[PROPRIO] = torch.stack([torch.as_tensor(one.proprio) for one in windows])
        return as_batch(obs, np.stack([one.actions for one in windows]))

    def _too_short(self, name: str, frames: int, length: int) -> str:
        needed = length * self._agent.frame_skip + 1
        return f"{name} has {frames} frames, but a window needs {needed}."
