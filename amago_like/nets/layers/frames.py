"""Finding the height, width and channels of an observation, whatever their order."""

import numpy as np
from gymnasium import spaces
from torch import Tensor

_SMALLEST_PICTURE_SIDE = 12  # anything smaller is more likely a grid of ids


class Frames:
    """Reads (H, W), (H, W, C), (C, H, W), or a stack of either of the last two, as (H, W, C)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        *stack, a, b, c = (*shape, 1) if len(shape) == 2 else shape
        self._stacked = (*(stack or [1]), a, b, c)
        # Two equal neighbours are the sides; failing that, the channels are the shorter end.
        channels_first = len(shape) > 2 and a != b and ((b == c and c > 1) or a < c)
        self._order = (0, 3, 4, 1, 2) if channels_first else (0, 2, 3, 1, 4)
        height, width, channels = (b, c, a) if channels_first else (a, b, c)
        self.shape = (height, width, self._stacked[0] * channels)

    def __call__(self, obs: Tensor) -> Tensor:
        """Any leading axes are joined into the n of (n, H, W, C)."""
        return obs.reshape(-1, *self._stacked).permute(self._order).flatten(3)


def pictures_in(obs_space: spaces.Dict) -> dict[str, Frames]:
    """The observations that hold pixels from 0 to 255."""
    found = {
        key: Frames(leaf.shape)
        for key, leaf in obs_space.items()
        if isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and 2 <= len(leaf.shape) <= 4
        if leaf.high.max(initial=0) == 255
    }
    return {k: one for k, one in found.items() if min(one.shape[:2]) >= _SMALLEST_PICTURE_SIDE}
