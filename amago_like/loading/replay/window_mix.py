"""Chooses how long the windows of each batch are."""

import math
import random
from typing import NamedTuple

from amago_like.system.seeding import derive_seed

_MEDIUM_FACTOR = 4
# These shares of the batches are kept for a need for memory that the rewards do not show.
_LEAST_LONG_SHARE, _LEAST_MEDIUM_OR_LONG_SHARE = 0.07, 0.5


class WindowMix(NamedTuple):
    """What an agent asks of its windows. Short ones are less alike, and long ones train a memory.

    Attributes:
        memory_need: From 0 for mostly short windows, to 1 for the whole context in every batch.
        stretch: How many times longer than usual the agent's λ-returns are.
    """

    memory_need: float
    stretch: float

    @property
    def wants_old_data(self) -> bool:
        """Whether to replay everything, since a memory would learn the newest episodes by heart."""
        return self.memory_need > 0.5

    def choose(self, short: int, context: int, seed: int) -> int:
        """Return a batch's window length: `context`, or `short` times a power of two."""
        chance = random.Random(derive_seed(seed, "window")).random()
        if chance < max(_LEAST_LONG_SHARE, self.memory_need**2):
            return context
        is_medium = chance < max(_LEAST_MEDIUM_OR_LONG_SHARE, self.memory_need)
        for_memory = _MEDIUM_FACTOR if is_medium else 1
        for_returns = 2 ** round(math.log2(self.stretch))
        return min(context, short * max(for_memory, for_returns))
