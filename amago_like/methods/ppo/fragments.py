"""Fragments, the memory that each began with, and their slices as batches.

A fragment is one env's steps within one epoch and one episode. Its notes hold:

    place       [[stream, index]]: a stream is one env of one process, and indices count up by 1.
    state       (1, layers, ...): a recurrent encoder's state before the first step.
    prefix/...  The timesteps before the first, for encoders whose memory is read from them.

One that begins its episode has neither of the last two.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor

from amago_like.loading import Batch
from amago_like.loading.batch import Window, gather_windows
from amago_like.loading.formats.shard import OBS, RL2S, layout_of, with_prefix
from amago_like.seeding import derive_seed
from amago_like.spaces import Arrays
from amago_like.trajectory import Trajectory

__all__: list[str] = []

PLACE, STATE, PREFIX = "place", "state", "prefix/"
LOG_PROB = "log_prob"  # the extra that acting records


def _timesteps(fragment: Trajectory, prefix: Arrays) -> Arrays:
    """Its columns, after those of `prefix`."""
    columns = {RL2S: fragment.rl2s} | {OBS + key: array for key, array in fragment.obs.items()}
    if not prefix:
        return columns
    return {name: np.concatenate([prefix[name], array]) for name, array in columns.items()}


class Annotator:
    """Writes the notes of one pool's fragments.

    Attributes:
        states: (N, layers, ...) as they were when this epoch's acting began, or None.
    """

    def __init__(self, seed: int, envs: int, prefix_length: int) -> None:
        self.states: np.ndarray | None = None
        self._places = np.array([(derive_seed(seed, row), 0) for row in range(envs)], np.int64)
        self._prefix_length = prefix_length
        self._prefixes: list[Arrays] = [{} for _ in range(envs)]

    def __call__(self, row: int, fragment: Trajectory) -> None:
        prefix = self._prefixes[row] if fragment.start_time else {}
        fragment.notes = {PREFIX + name: array for name, array in prefix.items()}
        fragment.notes[PLACE] = self._places[row : row + 1].copy()
        self._places[row, 1] += 1
        if fragment.start_time and self.states is not None:
            fragment.notes[STATE] = self.states[row : row + 1]
        if self._prefix_length and not (fragment.terminated or fragment.truncated):
            columns = _timesteps(fragment, prefix).items()
            self._prefixes[row] = {name: a[-self._prefix_length - 1 : -1] for name, a in columns}


@dataclass(slots=True)
class Slice:
    """Up to `context_length` steps of a fragment, after `prefix` steps that only fill the memory.

    Attributes:
        state: (layers, ...) before the first step. None is the state at an episode's start.
        targets: For each key, a row for each step that is learned from.
    """

    window: Window
    prefix: int
    state: np.ndarray | None = None
    targets: Arrays = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.window.length - self.prefix


def cut_slices(fragment: Trajectory, context_length: int, prefix_length: int) -> list[Slice]:
    """Only the first is given its state. The others' come from passing through the one before."""
    columns = _timesteps(fragment, with_prefix(fragment.notes, PREFIX))
    steps = len(columns[RL2S]) - 1
    before, slices = steps - len(fragment), []
    for start in range(before, steps, context_length):
        first, stop = max(0, start - prefix_length), min(steps, start + context_length)
        rows = {name: column[first : stop + 1] for name, column in columns.items()}
        window = Window(rows, stop - first, fragment.start_time - before + first, False)
        slices.append(Slice(window, start - first))
    if STATE in fragment.notes:
        slices[0].state = fragment.notes[STATE][0]
    return slices


@dataclass
class SliceBatch(Batch):
    """Row b holds `prefixes[b]` timesteps, then `lengths[b]` transitions to learn from.

    Attributes:
        states: (layers, B, ...), if the encoder is recurrent.
        targets: (T, ...) for each key, over those transitions, row after row.
        iteration: How many came before this one.
    """

    prefixes: np.ndarray = None  # type: ignore[assignment]
    states: Tensor | None = None
    targets: dict[str, Tensor] = field(default_factory=dict)
    iteration: int = 0

    @classmethod
    def of(
        cls, slices: Sequence[Slice], first_state: np.ndarray | None, iteration: int = 0
    ) -> "SliceBatch":
        """`first_state` is that at an episode's start, or None if the encoder has none."""
        plain = gather_windows([s.window for s in slices], layout_of(slices[0].window.rows))
        batch = cls(*(getattr(plain, f.name) for f in fields(plain)))
        batch.prefixes, batch.iteration = np.array([s.prefix for s in slices]), iteration
        batch.lengths = plain.lengths - batch.prefixes
        if first_state is not None:
            states = [first_state if s.state is None else s.state for s in slices]
            batch.states = torch.from_numpy(np.stack(states, axis=1))
        for key in slices[0].targets:
            batch.targets[key] = torch.from_numpy(np.concatenate([s.targets[key] for s in slices]))
        return batch

    def _apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        self.targets = {key: function(tensor) for key, tensor in self.targets.items()}
        self.states = None if self.states is None else function(self.states)
        return super()._apply(function)
