"""The order in which a dataset too large for the cache is read."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from amago_like.errors import ConfigError, warn
from amago_like.loading.lerobot.reader import LeRobotReader, RobotEpisode
from amago_like.system.seeding import derive_seed

_OPEN_BLOCKS, _EPISODES_IN_A_BLOCK = 8, 256


class EpisodeOrder:
    """Shuffles a few blocks of neighbouring episodes together, and then goes on to the next few.

    So a pass fetches each file about once. In a pass, an episode comes up once for each `span` of
    its frames. Any place in the order can be found at once, so a resume reads nothing again.

    Attributes:
        held_out: Up to `hold_out` episodes, a tenth at most, spread evenly. They are never given.
    """

    def __init__(self, reader: LeRobotReader, span: int, fewest_frames: int, hold_out: int) -> None:
        usable = [one for one in reader.episodes if one.frames >= fewest_frames]
        if len(usable) < (2 if hold_out else 1):
            raise ConfigError(
                f"{reader.name} has {len(usable)} episodes of {fewest_frames} frames or more, "
                "which a window needs. That is too few."
            )
        if short := len(reader.episodes) - len(usable):
            warn(f"{short} episodes have fewer than {fewest_frames} frames, and are left out.")
        count = min(hold_out, math.ceil(len(usable) / 10))
        unseen = {(2 * n + 1) * len(usable) // (2 * count) for n in range(count)}
        self.held_out = [usable[place] for place in sorted(unseen)]
        self.training = [one for place, one in enumerate(usable) if place not in unseen]
        self._turns = np.array([math.ceil((one.frames - 1) / span) for one in self.training])
        self._blocks, self._pass_seed = _blocks(self.training), -1

    def at(self, seed: int, place: int) -> RobotEpisode:
        passes, turn = divmod(place, int(self._turns.sum()))
        if (pass_seed := derive_seed(seed, "pass", passes)) != self._pass_seed:
            rng = np.random.default_rng(pass_seed)
            blocks = [self._blocks[n] for n in rng.permutation(len(self._blocks))]
            firsts = range(0, len(blocks), _OPEN_BLOCKS)
            groups = (np.concatenate(blocks[n : n + _OPEN_BLOCKS]) for n in firsts)
            order = [rng.permutation(group.repeat(self._turns[group])) for group in groups]
            self._order, self._pass_seed = np.concatenate(order), pass_seed
        return self.training[self._order[turn]]


def _blocks(episodes: Sequence[RobotEpisode]) -> list[np.ndarray]:
    """Group the indices of episodes that share a file of frames, or else of neighbours."""
    files = [one.video or one.table for one in episodes]
    are_shared = len(set(files)) < len(files)
    runs = itertools.groupby(
        range(len(files)), lambda n: files[n] if are_shared else n // _EPISODES_IN_A_BLOCK
    )
    return [np.array(list(places)) for _, places in runs]
