"""PPO's data: fresh fragments, given advantages before each epoch's training."""

import math
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from amago_like.errors import ConfigError, warn
from amago_like.hindsight import FrozenTraj
from amago_like.loading import Batch, RLData, RLDataset, TrajectoryWriter, get_path_to_trajs
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.replay.store import Arrivals
from amago_like.loading.replay.writer import MemoryWriter
from amago_like.methods.ppo.advantages import joined_advantages
from amago_like.methods.ppo.fragments import LOG_PROB, Annotator, Slice, SliceBatch, cut_slices
from amago_like.methods.ppo.inbox import FolderInbox
from amago_like.seeding import derive_seed
from amago_like.settings import Count, Size, configurable
from amago_like.trajectory import Trajectory

__all__ = ["FragmentDataset"]

_NEVER_CUT = 1e9  # steps


@dataclass(slots=True)
class _Held:
    fragment: Trajectory
    uses: int = 0


@configurable("methods.ppo")
class FragmentDataset(RLDataset):
    """An iteration is one epoch's training, on every fragment that is still fresh.

    `Experiment.train_timesteps_per_epoch` is the length of a fragment, and
    `train_batches_per_epoch` is `minibatches` times the number of passes over the data.

    Args:
        context_length: Steps in one forward pass, and so how far back a gradient reaches.
        max_staleness: Iterations by which a fragment's weights may lag.
        max_reuse: Iterations that one fragment takes part in.
        recompute_batch_size: Slices in one pass when values are recomputed.
        dset_max_size: An actor waits once this many of its fragments are unread.
    """

    def __init__(
        self,
        context_length: Size = 32,
        minibatches: Size = 4,
        max_staleness: Count = 2,
        max_reuse: Size = 1,
        recompute_batch_size: Size = 256,
        dset_max_size: Size = 4800,
    ) -> None:
        super().__init__()
        self.context_length, self.minibatches = context_length, minibatches
        self.max_reuse, self.recompute_batch_size = max_reuse, recompute_batch_size
        self.dset_max_size, self.arrivals = dset_max_size, Arrivals()
        self.iterations = 0
        self.slices: list[Slice] = []
        self._versions: deque[int] = deque(maxlen=max_staleness)  # of the latest iterations
        self._held: list[_Held] = []
        self._fresh = MemoryWriter()
        self._dropped = 0

    def configure_from_experiment(self, experiment: Any) -> None:
        super().configure_from_experiment(experiment)
        needs = {"exploration_wrapper_type": None, "sample_actions_train": True}
        for name, value in needs.items():
            if getattr(experiment, name) != value:
                raise ConfigError(
                    f"PPO learns from its own sampled actions. Set Experiment.{name} = {value}, "
                    "or start from --config ppo."
                )
        if experiment.traj_save_len < _NEVER_CUT:
            raise ConfigError("PPO cuts its own fragments. Leave Experiment.traj_save_len unset.")
        if experiment.train_ratio is not None:
            raise ConfigError(
                "PPO takes no train_ratio. Its reuse of data is train_batches_per_epoch divided "
                "by FragmentDataset.minibatches."
            )
        if not isinstance(self, experiment.agent_type.dataset_type or ()):
            raise ConfigError("A FragmentDataset needs Experiment.agent_type = @PPOAgent.")
        if experiment.learns and experiment.train_batches_per_epoch < self.minibatches:
            warn("train_batches_per_epoch is below minibatches, so some data is never trained on.")
        run = experiment.folder.path
        self._folder = Path(get_path_to_trajs(run.parent, run.name, fifo=True))
        assert self.arrivals is not None
        self._inbox, self._learns = FolderInbox(self._folder, self.arrivals), experiment.learns

    @property
    def save_new_trajs_to(self) -> Path:
        return self._folder

    def get_description(self) -> str:
        return f"fresh fragments, in slices of {self.context_length} steps"

    def describe_batch(self, size: BatchSize) -> str:
        return f"1/{self.minibatches} of those"

    # Collecting

    def open_writer(self, save_trajs_as: str, sole_reader: bool) -> TrajectoryWriter:
        return self._fresh if self._learns else TrajectoryWriter(self._folder, "traj")

    @contextmanager
    def while_collecting(self, experiment: Any) -> Iterator[None]:
        envs, agent, state = experiment.train_envs, experiment.policy, experiment.hidden_state
        if envs.on_cut is None:
            seed = experiment.seed_for("streams", experiment.start_number, envs.steps)
            envs.on_cut = Annotator(seed, envs.num_envs, agent.prefix_length)
        if agent.stores_state and state is not None:
            envs.on_cut.states = state.transpose(0, 1).cpu().numpy().copy()
        try:
            yield
        finally:
            envs.close_open_trajectories()

    def on_end_of_collection(self, experiment: Any) -> dict[str, Any]:
        ranks, arrived = experiment.ranks, self._fresh.take()
        from_actors = ranks.from_main(self._inbox.take() if ranks.is_main else [])
        # Newer weights than ours are from before a crash, and were lost with it.
        newest = experiment.weights_version
        oldest = min(self._versions, default=newest)
        if any(fragment.weights_version < oldest for fragment in arrived) and not self._dropped:
            warn("Fragments arrive too old to use. Raise FragmentDataset.max_staleness.")
        held = self._held + [_Held(f) for f in arrived + from_actors[ranks.rank :: ranks.count]]
        self._held = [h for h in held if oldest <= h.fragment.weights_version <= newest]
        self._dropped += sum(not h.uses for h in held) - sum(not h.uses for h in self._held)
        return {"Fragments": len(self._held), "Fragments Dropped Unused": self._dropped}

    @property
    def ready_for_training(self) -> bool:
        return any(not held.uses for held in self._held)

    # Training

    def on_start_of_training(self, experiment: Any) -> dict[str, Any]:
        agent, ranks = experiment.policy, experiment.ranks
        fragments = [held.fragment for held in self._held]
        self._first_state = None
        if agent.stores_state:
            self._first_state = agent.init_hidden_state(1, torch.device("cpu"))[:, 0].numpy()
        chains = [cut_slices(f, self.context_length, agent.prefix_length) for f in fragments]
        self.slices = [piece for chain in chains for piece in chain]
        with experiment.caster():
            values = self._recompute(agent, chains, experiment.DEVICE)
        settings = agent.gamma, agent.gae_lambda, agent.bootstrap_truncation
        advantages = np.concatenate(joined_advantages(fragments, values, *settings, ranks.gather))
        old_values = np.concatenate([value[:-1] for value in values])
        returns = advantages + old_values

        mean, deviation = _pooled_moments(advantages, ranks)
        explained = 1 - deviation**2 / (_pooled_moments(returns, ranks)[1] ** 2 + 1e-12)
        if agent.normalize_advantages:
            advantages = (advantages - mean) / (deviation + 1e-8)
        recorded = np.concatenate([fragment.extras[LOG_PROB] for fragment in fragments])
        targets = {"advantages": advantages, "returns": returns, "old_values": old_values}
        _share_out(self.slices, targets | {LOG_PROB: recorded})
        # It moves only here, so that all of an iteration's updates see the same scale.
        agent.value_scale.observe(torch.from_numpy(returns).to(experiment.DEVICE))
        return self._count_iteration(experiment) | {"Explained Variance": explained}

    def on_end_of_training(self, experiment: Any) -> None:
        """Only now do input statistics move: acting, recomputing and training must share them."""
        if self.iterations > experiment.policy.value_warmup_iterations:
            some = self.slices[:: math.ceil(len(self.slices) / self.recompute_batch_size)]
            experiment.policy.observe_inputs(SliceBatch.of(some, None).to(experiment.DEVICE))

    def _recompute(
        self, agent: Any, chains: list[list[Slice]], device: torch.device
    ) -> list[np.ndarray]:
        """Fill in the slices' states and old quantities. Returns each fragment's (n+1,) values."""
        values: list[list[np.ndarray]] = [[] for _ in chains]
        for depth in range(max(map(len, chains))):
            members = [index for index, chain in enumerate(chains) if depth < len(chain)]
            members.sort(key=lambda index: chains[index][depth].window.length)  # less padding
            for start in range(0, len(members), self.recompute_batch_size):
                group = members[start : start + self.recompute_batch_size]
                slices = [chains[index][depth] for index in group]
                batch = SliceBatch.of(slices, self._first_state)
                old, rows, states = agent.recompute(batch.to(device))
                _share_out(slices, {key: tensor.cpu().numpy() for key, tensor in old.items()})
                rows = rows.cpu().numpy()
                states = None if states is None else states.cpu().numpy()
                for row, (index, piece) in enumerate(zip(group, slices, strict=True)):
                    is_last = depth + 1 == len(chains[index])
                    values[index].append(rows[row, piece.prefix : piece.window.length + is_last])
                    if states is not None and not is_last:
                        chains[index][depth + 1].state = states[:, row]
        return [np.concatenate(parts, dtype=np.float64) for parts in values]

    def _count_iteration(self, experiment: Any) -> dict[str, float]:
        versions = np.array([held.fragment.weights_version for held in self._held])
        metrics = {
            "Mean Staleness": (versions[:, None] <= list(self._versions)).sum(1).mean(),
            "Mean Earlier Uses": np.mean([held.uses for held in self._held]),
        }
        for held in self._held:
            held.uses += 1
        self._held = [held for held in self._held if held.uses < self.max_reuse]
        self._versions.append(experiment.weights_version)
        self._first_batch, self.iterations = experiment.progress.batches, self.iterations + 1
        return metrics

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        """Each pass deals the slices out afresh, so that each is in exactly one minibatch."""
        passes, part = divmod(number - self._first_batch, self.minibatches)
        order = list(self.slices)
        random.Random(derive_seed(seed, self._first_batch, passes)).shuffle(order)
        dealt = order[part % len(order) :: self.minibatches]
        return SliceBatch.of(dealt, self._first_state, self.iterations - 1)

    def sample_random_trajectory(self) -> RLData:
        if not self._held:
            raise ConfigError("A FragmentDataset holds fragments only until they are trained on.")
        return RLData.from_frozen(FrozenTraj.copy_of(random.choice(self._held).fragment))

    def state_dict(self) -> dict[str, Any]:
        return {"iterations": self.iterations, "versions": list(self._versions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iterations = state["iterations"]
        self._versions = deque(state["versions"], self._versions.maxlen)


def _share_out(slices: list[Slice], targets: dict[str, np.ndarray]) -> None:
    """Give each slice its own rows of arrays that cover all of them in order."""
    ends = np.cumsum([piece.length for piece in slices]).tolist()
    for key, array in targets.items():
        array = array.astype(np.float32)
        for piece, end in zip(slices, ends, strict=True):
            piece.targets[key] = array[end - piece.length : end]


def _pooled_moments(values: np.ndarray, ranks: Any) -> tuple[float, float]:
    """The mean and the deviation over all ranks."""
    count, total, squares = np.sum(ranks.gather((len(values), values.sum(), values @ values)), 0)
    return total / count, max(0.0, squares / count - (total / count) ** 2) ** 0.5
