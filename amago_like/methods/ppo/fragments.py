"""Notes the recurrent state that each fragment began with, and cuts fragments into slices.

A fragment is one env's steps within one epoch and one episode. Its notes hold:

    place       [[stream, index]]: a stream is one env of one process, and indices count up by 1.
    state       (1, layers, ...): a recurrent encoder's state before the first step.
    prefix/...  The timesteps before the first, as burn-in for encoders without such a state.

A fragment that begins its episode has neither of the last two.
"""

from collections.abc import Sequence

import numpy as np
import torch

from amago_like.loading import Batch
from amago_like.loading.formats.shard import OBS, RL2S, with_prefix
from amago_like.loading.replay.buffer import RowBuffer
from amago_like.loading.replay.sampler import Windows
from amago_like.spaces import Arrays
from amago_like.system.seeding import derive_seed
from amago_like.trajectory import Trajectory

PLACE, STATE, PREFIX = "place", "state", "prefix/"
LOG_PROB = "log_prob"  # the extra that acting records


def _timesteps(fragment: Trajectory) -> Arrays:
    """Return the fragment's observations and rl2s, with its burn-in before them."""
    columns = {RL2S: fragment.rl2s} | {OBS + key: array for key, array in fragment.obs.items()}
    prefix = with_prefix(fragment.notes, PREFIX)
    if not prefix:
        return columns
    return {name: np.concatenate([prefix[name], array]) for name, array in columns.items()}


class Annotator:
    """Writes the notes of one pool's fragments, which it must be shown in order."""

    def __init__(self, seed: int, envs: int, prefix_length: int) -> None:
        self._places = np.array([(derive_seed(seed, row), 0) for row in range(envs)], np.int64)
        self._prefix_length = prefix_length
        self._prefixes: list[Arrays] = [{} for _ in range(envs)]

    def annotate(self, fragment: Trajectory, states: np.ndarray | None) -> None:
        """Write a fragment's notes. `states` (N, layers, ...) are from the start of the epoch."""
        row = fragment.env_index
        prefix = self._prefixes[row] if fragment.start_time else {}
        fragment.notes |= {PREFIX + name: array for name, array in prefix.items()}
        fragment.notes[PLACE] = self._places[row : row + 1].copy()
        self._places[row, 1] += 1
        if fragment.start_time and states is not None:
            fragment.notes[STATE] = states[row : row + 1]
        if self._prefix_length and not (fragment.terminated or fragment.truncated):
            columns = _timesteps(fragment).items()
            self._prefixes[row] = {name: a[-self._prefix_length - 1 : -1] for name, a in columns}


class Slices:
    """One iteration's fragments, cut into S windows of up to `length` steps after their burn-in.

    Args:
        initial_state: (layers, ...) at an episode's start, or None if states are not stored.

    Attributes:
        depths: (S,) how many slices of the same fragment come before each.
        states: (S, layers, ...) to start from. Only a fragment's first is known at the outset.
        targets: For each key, a row for each of the T steps, fragment after fragment.
    """

    def __init__(
        self,
        fragments: Sequence[Trajectory],
        length: int,
        burn_in: int,
        initial_state: np.ndarray | None,
    ) -> None:
        parts = [_timesteps(fragment) for fragment in fragments]
        self._buffer = RowBuffer()
        first_row = self._buffer.insert(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        )
        # These have an entry for each fragment.
        rows = np.array([len(part[RL2S]) for part in parts])
        steps = np.array([len(fragment) for fragment in fragments])
        times = np.array([fragment.start_time for fragment in fragments])
        counts = np.ceil(steps / length).astype(int)
        # These have one for each slice, and `numbers` gives its fragment.
        numbers = np.repeat(np.arange(len(fragments)), counts)
        self.depths = np.arange(len(numbers)) - _starts(counts)[numbers]
        starts = self.depths * length
        prefixes = (rows - 1 - steps)[numbers]
        self.lengths = np.minimum(length, steps[numbers] - starts)
        self.is_last = self.depths + 1 == counts[numbers]
        self.first_steps = _starts(self.lengths)
        before = np.minimum(burn_in, prefixes + starts)
        self.windows = Windows(
            lengths=before + self.lengths,
            start_times=times[numbers] + starts - before,
            terminated=np.zeros_like(numbers),
            rows=first_row + _starts(rows)[numbers] + prefixes + starts - before,
            state_rows=np.zeros_like(numbers),
            burn_in=before,
            numbers=numbers,
            offsets=starts - before,
        )
        self.targets: Arrays = {}
        self.states = None
        if initial_state is not None:
            recorded = [fragment.notes.get(STATE, [initial_state])[0] for fragment in fragments]
            self.states = np.stack(recorded)[numbers]

    def __len__(self) -> int:
        return len(self.lengths)

    def steps_of(self, which: np.ndarray) -> np.ndarray:
        """Return the rows of `targets` that these slices cover, slice after slice."""
        lengths = self.lengths[which]
        shifts = self.first_steps[which] - _starts(lengths)
        return np.arange(lengths.sum()) + shifts.repeat(lengths)

    def batch(self, which: np.ndarray) -> Batch:
        """Gather these slices. The batch's `targets` are (T, ...) over the learned steps."""
        windows, steps = self.windows.select(which), self.steps_of(which)
        batch = windows.as_batch(self._buffer.gather(windows.buffer_rows(), self._buffer.columns))
        batch.targets = {key: torch.from_numpy(rows[steps]) for key, rows in self.targets.items()}
        if self.states is not None:
            batch.states = torch.from_numpy(self.states[which])
        return batch


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Return where each piece starts, when pieces of these lengths are laid end to end."""
    return lengths.cumsum() - lengths
