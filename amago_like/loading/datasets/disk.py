"""The default dataset: a replay buffer, with the disk as its log."""

import dataclasses
import functools
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError, FormatError, RunError, warn
from amago_like.hindsight import FrozenTraj, NoOpRelabeler
from amago_like.loading.batch import Batch, BatchSize, RLData
from amago_like.loading.datasets.base import RLDataset
from amago_like.loading.formats import MAX_FILE_BYTES, get_path_to_trajs, load_columns
from amago_like.loading.formats.shard import OBS, RL2S, Shard
from amago_like.loading.goals import ACHIEVED, GoalEnv
from amago_like.loading.logged_actions import (
    assume_earlier_range,
    convert_shard,
    needs_converting,
    space_as_text,
)
from amago_like.loading.origin import Origin, root_of
from amago_like.loading.protocols import RunSettings, RunState, window_memory
from amago_like.loading.replay.focus import Focus
from amago_like.loading.replay.folder import free_bytes
from amago_like.loading.replay.mirror import DeviceMirror
from amago_like.loading.replay.sampler import Windows, WindowSampler
from amago_like.loading.replay.states import StateTable
from amago_like.loading.replay.store import TrajectoryStore
from amago_like.loading.replay.window_mix import WindowMix
from amago_like.loading.replay.writer import FILES_PER_BUFFER, SHARD_BYTES, TrajectoryWriter
from amago_like.settings import Count, Fraction, Size, configurable
from amago_like.spaces import action_codec
from amago_like.system.files import PARTIAL_SUFFIX, PathLike, require_writable
from amago_like.system.hardware import memory_bytes
from amago_like.system.overrides import overrides

__all__ = ["DiskTrajDataset"]

_USUAL_CACHE_BYTES = 2 << 30


class _Folder(Protocol):
    path: Path


class _RunInFolder(Protocol):
    @property
    def folder(self) -> _Folder: ...


def _fit_actions(action_space: spaces.Space, origin: Origin | None, shard: Shard) -> None:
    """Convert a file's actions to the env's, if they were logged in another space."""
    try:
        if origin is not None:
            origin.describe(shard)
            origin.number_words_as(shard, action_space)
        assume_earlier_range(shard, action_space)
        if needs_converting(shard, action_space):
            load_columns(shard)
            convert_shard(shard, action_space)
            shard.columns = None  # the store decides whether it has room for them
    except FormatError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{shard.path} does not fit the env. {error}") from error


@configurable("loading")
class DiskTrajDataset(RLDataset):
    """Samples uniformly from `<dset_root>/<dset_name>/buffer/fifo` and `.../protected`.

    Args:
        dset_root, dset_name: The buffer's parent folder and name. By default, the run folder's.
        dset_max_size: Trajectories kept in `fifo`; the oldest go first. `protected` is never
            evicted from.
        dset_min_size: Training starts once there are more trajectories than this.
        relabeler: Rewrites each sampled trajectory before a window is cut from it.
        dset_max_bytes: A further limit on `fifo`, counting uncompressed bytes. Without one, its
            files take at most half of the disk that was free for them.
        cache_bytes: This much is held in memory; the rest is read from disk as it is sampled.
            The default is held to a quarter of this process's share of the memory.
        max_file_bytes: A file that is, or unpacks to, more than this is skipped unread.
        weight_by_length: Pick a trajectory in proportion to how many windows long it is (at
            least one), so that the steps of long episodes are not sampled less than others.
        sample_open_episodes: Also sample the steps of this process's episodes that have not
            ended. For `dset_min_size`, a trajectory then counts once for each window of its length.
        best_share: This share of windows comes from trajectories whose returns are far above
            the rest, while there are any, so that a rare success is learned from.
        recent_share: The other windows come from this newest share of the steps in `fifo` (at
            least 10,000), and from `protected`. Either share implies `weight_by_length`.
        best_above: A quantile of returns. `best_share` then comes from all that reach it.
        hindsight_share: For an env with `achieved_goal`, `desired_goal` and `compute_reward`: this
            share of windows is relabeled with a goal that their episode went on to achieve.
        short_window: Some batches have windows of this length, or of a few times that, since many
            short ones are less alike than a few long ones. The agent's `reward_model` says how
            many batches; without it there are none. If most are long, `recent_share` is ignored.

    Attributes:
        goal_env: The env's rules for such goals, which the experiment sets.
    """

    def __init__(
        self,
        dset_root: PathLike,
        dset_name: str,
        dset_max_size: Size = 20_000,
        dset_min_size: Count = 1,
        relabeler: Callable[[FrozenTraj], FrozenTraj] | None = None,
        dset_max_bytes: Size | None = None,
        cache_bytes: Count = _USUAL_CACHE_BYTES,
        max_file_bytes: Size = MAX_FILE_BYTES,
        weight_by_length: bool = False,
        sample_open_episodes: bool = False,
        best_share: Fraction = 0.0,
        recent_share: Fraction = 1.0,
        best_above: Fraction | None = None,
        hindsight_share: Fraction = 0.0,
        short_window: Size | None = None,
    ) -> None:
        super().__init__(dset_name)
        self.dset_root = dset_root
        self.dset_max_size, self.dset_min_size = dset_max_size, dset_min_size
        self.dset_max_bytes, self.weight_by_length = dset_max_bytes, weight_by_length
        self.sample_open_episodes = sample_open_episodes
        self.hindsight_share = hindsight_share
        self.short_window = short_window
        self._window_mix: WindowMix | None = None
        self.goal_env: GoalEnv | None = None
        focuses = best_share or recent_share < 1
        self._focus = Focus(best_share, recent_share, best_above) if focuses else None
        if isinstance(relabeler, type):
            raise ConfigError(
                f"DiskTrajDataset.relabeler takes an instance: @{relabeler.__name__}()."
            )
        self.relabeler = relabeler or NoOpRelabeler()
        self.fifo_path = get_path_to_trajs(dset_root, dset_name, fifo=True)
        self.protected_path = get_path_to_trajs(dset_root, dset_name, fifo=False)
        self._folders = (Path(self.fifo_path), Path(self.protected_path))
        if cache_bytes == _USUAL_CACHE_BYTES:
            cache_bytes = min(cache_bytes, memory_bytes() // 4)
        self._store_limits = (cache_bytes, max_file_bytes)
        self._store = TrajectoryStore(*self._folders, *self._store_limits)
        self.arrivals = self._store.arrivals
        self._writer: TrajectoryWriter | None = None
        self._burn_in, self._learns, self._has_loader_workers = 0, True, False
        self._is_runs_own = False

    @property
    def store(self) -> TrajectoryStore:
        self._store.scan_once()
        return self._store

    @property
    def save_new_trajs_to(self) -> str:
        return self.fifo_path

    @property
    def ready_for_training(self) -> bool:
        if self.configured and self.sample_open_episodes:
            windows = self.store.sampler.total_weight(self.max_seq_len) / self.max_seq_len
            return windows >= max(1, self.dset_min_size)
        return self.configured and len(self.store) > self.dset_min_size

    def get_description(self) -> str:
        return f"the newest {self.dset_max_size:,} trajectories, in {self.fifo_path}"

    def space_limits(self) -> tuple[int, int]:
        return self._store_limits[0], self.dset_max_bytes or self._store.quota.room()

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        super().configure_from_experiment(experiment)
        self._learns, self._has_loader_workers = experiment.learns, experiment.dloader_workers > 0
        run_folder = cast(_RunInFolder, experiment).folder.path
        self._is_runs_own = run_folder.resolve() == root_of(self.fifo_path)

    def expect_agent(self, agent: nn.Module) -> None:
        states = self._store.memory.states
        if self._samples_whole_batches:
            self._burn_in, width = window_memory(agent)
            if width and (states is None or states.width != width):
                states = self._keep_states(width)
        else:
            super().expect_agent(agent)
        if states is not None and self._has_loader_workers:
            method = type(agent).__name__.removesuffix("Agent") or "The agent"
            raise ConfigError(
                f"{method} writes to its replay after each update, which loader workers would not "
                "see. Set Experiment.dloader_workers = 0."
            )

    def gather_on(self, device: torch.device, max_bytes: int) -> bool:
        """Mirror that much of the cache there. False for a sampler that works on the host."""
        built_in = next(
            cls for cls in type(self).__mro__ if cls.__module__.startswith("amago_like.")
        )
        on_host = overrides(self, built_in) or self._store.memory.derived
        if not (on_host or self._has_loader_workers):
            self._store.memory.buffer.mirror = DeviceMirror(device, max_bytes)
        return self._store.memory.buffer.mirror is not None

    def _keep_states(self, width: int) -> StateTable:
        self._store.keep_states(states := StateTable(width, self._folders[0].with_name("latents")))
        return states

    def expect_actions(self, action_space: spaces.Space) -> None:
        origin = None if self._is_runs_own else Origin.of(self.fifo_path)
        if origin is not None and not origin.is_run:
            origin.labels.require_order(root_of(self.fifo_path))
        # Otherwise the folder's record, or an earlier range, would be assumed for this run's files.
        must_record = origin is not None or action_codec(action_space).unbounded.any()
        if must_record and self._writer is not None:
            self._writer.action_space = space_as_text(action_space)
        if self._store.has_files:
            self._reopen_store()
        self._store.fit_actions = functools.partial(_fit_actions, action_space, origin)

    def expect_spaces(self, rl2_space: spaces.Dict) -> None:
        if type(self.relabeler) is NoOpRelabeler:  # a relabeler may reshape what is stored
            obs_space: Any = rl2_space["obs"]
            leaves = {RL2S: rl2_space["rl2"]} | {OBS + key: v for key, v in obs_space.items()}
            layout = {name: (one.shape or (), np.dtype(one.dtype)) for name, one in leaves.items()}
            if self._store.memory.layout not in (None, layout):  # it was taken from the files
                self._reopen_store()
            self._store.memory.layout = layout

    def _reopen_store(self) -> None:
        writer = self._writer
        if writer is not None:
            writer.flush()
        old, fit_actions = self._store.memory, self._store.fit_actions
        self._store = TrajectoryStore(*self._folders, *self._store_limits)
        self._store.fit_actions = fit_actions
        self._store.memory.layout, self._store.memory.derived = old.layout, old.derived
        self.arrivals = self._store.arrivals
        if old.states is not None:
            self._keep_states(old.states.width)
        if writer is not None and writer.store is not None:
            writer.store = self._store
        if writer is not None and writer.open_store is not None:
            writer.open_store = self._store

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter | None:
        if self.save_new_trajs_to != self.fifo_path:
            return super().open_writer(save_trajs_as, sole_reader)
        require_writable(self._folders[0])
        self._folders[1].mkdir(exist_ok=True)
        store = self._store if sole_reader else None
        writer = TrajectoryWriter(self.fifo_path, save_trajs_as, store)
        room = self.dset_max_bytes or free_bytes(self._folders[0]) // 2
        writer.limit_file_size(self.dset_max_size // FILES_PER_BUFFER, room // FILES_PER_BUFFER)
        if self.sample_open_episodes and self._learns:
            writer.open_store = self._store
        self._writer = writer
        return writer

    def on_end_of_collection(self, experiment: RunState | None = None) -> dict[str, Any]:
        store = self._store
        store.refresh(self.dset_max_size if self.has_edit_rights else None, self.dset_max_bytes)
        metrics = {"Open Episodes": len(store.open)} if self.sample_open_episodes else {}
        return metrics | {
            "Trajectories in FIFO": len(store.fifo),
            "Trajectories in Protected": len(store.protected),
            "Size (MB)": (store.fifo.nbytes + store.protected.nbytes) / 1e6,
            "Cached (MB)": store.cached_bytes / 1e6,
        }

    def apply_updates(self, batch: Batch, updates: dict[str, Tensor]) -> None:
        if (states := self._store.memory.states) is not None:
            states.write_back(batch, updates)

    def on_start_of_training(self, experiment: RunState) -> dict[str, Any]:
        self._window_mix = getattr(experiment.policy, "window_mix", None)
        return {}

    def on_end_of_training(self, experiment: RunState | None = None) -> None:
        if (states := self._store.memory.states) is not None:
            states.settle()

    def on_checkpoint(self) -> None:
        if (states := self._store.memory.states) is not None:
            states.save([*self.store.fifo.shards, *self.store.protected.shards])

    def make_room(self) -> None:
        if self.has_edit_rights:
            if free_bytes(self._folders[0]) < SHARD_BYTES:  # no live writer could finish its file
                for partial in self._folders[0].glob(f".*{PARTIAL_SUFFIX}"):
                    partial.unlink(missing_ok=True)
            self._store.refresh(self.dset_max_size, self.dset_max_bytes)

    def on_resume(self) -> None:
        if self.save_new_trajs_to == self.fifo_path and not any(self._folders[0].glob("[!.]*")):
            warn(
                f"The replay buffer {self.fifo_path} is missing or empty, so the resumed run has "
                "lost its earlier data. To keep it, copy buffer/ along with the checkpoints."
            )

    def delete(self, delete_protected: bool = False) -> None:
        if self._writer is not None:
            self._writer.flush()  # or its trajectories would reappear later
        fifo, protected = self._folders
        for folder in (fifo, protected) if delete_protected else (fifo,):
            if folder.exists():
                shutil.rmtree(folder)
        self._reopen_store()
        if (states := self._store.memory.states) is not None:
            states.save([])

    # Sampling

    def _nonempty_store(self) -> TrajectoryStore:
        if not len(self.store):
            raise RunError(f"There are no trajectories to sample in {self._folders[0].parent}.")
        return self._store

    @property
    def _weight_floor(self) -> int | None:
        return self.max_seq_len if self.weight_by_length and self.configured else None

    def sample_random_trajectory(self) -> RLData:
        trajectory = None
        while trajectory is None:
            store = self._nonempty_store()
            if self._focus and self.configured:
                draw = self._focus.draws(store, random.getrandbits(63), self.max_seq_len)
                number = int(draw(1)[0][0])
            else:
                number = store.sampler.pick_one(random.random, self._weight_floor)
            trajectory = store.read(number, Shard.trajectory)
        return RLData.from_frozen(self.relabeler(FrozenTraj.copy_of(trajectory)))

    @property
    def _samples_whole_batches(self) -> bool:
        return type(self.relabeler) is NoOpRelabeler and self._samples_as(DiskTrajDataset)

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        if not self._samples_whole_batches:
            return super().sample_batch(size, seed)
        return self._gather_batch(size, seed)

    def _gather_batch(self, size: BatchSize, seed: int) -> Batch:
        batch = None
        while batch is None:
            windows = self._draw_windows(self._nonempty_store().sampler, size, seed)
            batch = self._batch_of(windows)
        if (states := self._store.memory.states) is not None:
            states.fill_in(batch, windows.state_rows)
        elif self.goal_env is not None:  # a stored state would hold the old goal
            self._relabel(self.goal_env, batch, windows, seed)
        return batch

    def _relabel(self, goal_env: GoalEnv, batch: Batch, windows: Windows, seed: int) -> None:
        """Each goal is what was achieved at a uniform later step of the window's trajectory."""
        chance, when = np.random.default_rng(seed).random((2, len(windows.rows)))
        rows = np.flatnonzero((chance < self.hindsight_share) & (windows.rows > 0))
        if len(rows):
            steps_left = self._store.sampler.lengths_of(windows.numbers) - windows.offsets
            later = windows.rows + 1 + (when * steps_left).astype(np.int64)
            achieved = self._store.memory.buffer.columns[OBS + ACHIEVED]
            goal_env.relabel(batch, rows, achieved[later[rows]])

    def _draw_windows(self, sampler: WindowSampler, size: BatchSize, seed: int) -> Windows:
        window, burn_in, recent = self.max_seq_len, self._burn_in, True
        if self.short_window is not None and self._window_mix is not None:
            window = self._window_mix.choose(self.short_window, self.max_seq_len, seed)
            size = dataclasses.replace(size, min_rows=1)  # the other batches supply the variety
            recent = not self._window_mix.wants_old_data
        if window < self.max_seq_len:
            # The first timestep cannot show how the observation changed, so it is not learned.
            burn_in = max(1, burn_in)
        if self._focus:
            draw = self._focus.draws(self._store, seed, window, recent)
        elif self.weight_by_length:
            draw = sampler.draws_by_length(seed, window)
        else:
            draw = sampler.draws(seed)
        return sampler.sample(size, draw, window, self.padded_sampling, burn_in)

    def _batch_of(self, windows: Windows) -> Batch | None:
        """None if a file had gone bad, and the windows must be drawn again."""
        columns = self._store.gather(windows)
        return None if columns is None else windows.as_batch(columns)
