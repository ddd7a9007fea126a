"""Grid-world encoders: an egocentric crop (the local stream), and the whole map (the global).

Both read `map`, a (rows, columns) Box of ids from 0, and `position`, the agent's (row, column).
Any other observation of the map's shape is one more plane, of numbers.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.layers.activations import LogDict, symlog
from amago_like.nets.tstep_encoders.base import Observations, TstepEncoder, require_key
from amago_like.registry import register_tstep_encoder
from amago_like.settings import Count, Size, configurable

MAP, POSITION = "map", "position"
_MAX_ONE_HOT = 16  # larger vocabularies are embedded at this width


class _Planes(nn.Module):
    """Turns (n, rows, columns) grids of any size into (n, channels, rows, columns) planes."""

    def __init__(self, obs_space: spaces.Dict) -> None:
        super().__init__()
        ids, position = require_key(obs_space, MAP), require_key(obs_space, POSITION)
        is_grid = isinstance(ids, spaces.Box) and len(ids.shape) == 2 and ids.dtype.kind in "iu"
        if not (is_grid and ids.low.min() >= 0 and ids.high.max() < 2**16):
            raise ConfigError(f"'{MAP}' must be a Box of (rows, columns) ids from 0, not {ids}.")
        if position.shape != (2,):
            raise ConfigError(f"'{POSITION}' must be (row, column), not {position}.")
        self.shape, self.vocabulary = ids.shape, int(ids.high.max()) + 1
        self.keys = [key for key, leaf in obs_space.items() if leaf.shape == ids.shape]
        self.table = None
        if self.vocabulary > _MAX_ONE_HOT:
            self.table = nn.Embedding(self.vocabulary, _MAX_ONE_HOT)
        self.channels = min(self.vocabulary, _MAX_ONE_HOT) + len(self.keys) - 1

    def forward(self, grids: Observations) -> Tensor:
        ids = grids[MAP]
        if self.table is None:
            kinds = torch.arange(self.vocabulary, device=ids.device, dtype=ids.dtype)
            planes = (ids[:, None] == kinds[:, None, None]).float()
        else:
            planes = self.table(ids.long()).permute(0, 3, 1, 2)
        numbers = [symlog(grids[key].float())[:, None] for key in self.keys if key != MAP]
        return torch.cat([planes, *numbers], 1)


@register_tstep_encoder("grid")
@configurable("methods.dagger")
class GridTstepEncoder(TstepEncoder):
    """A CNN on an egocentric crop of the map, plus a linear layer on the other inputs.

    Args:
        side: Side length of the crop, in cells. It must be odd.
        channels: Output channels of each 3x3 convolution.
        d_output: Width of the timestep embedding.
        outside_id: The map id that pads the crop beyond the map's edge.
    """

    packs = pure = fixed_shapes = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        side: Size = 9,
        channels: Sequence[Size] = (32, 64),
        d_output: Size = 256,
        outside_id: Count = 0,
    ) -> None:
        super().__init__(obs_space, rl2_space)
        self.planes = planes = _Planes(obs_space)
        if side % 2 == 0 or outside_id >= planes.vocabulary:
            raise ConfigError("GridTstepEncoder.side must be odd, and outside_id one of the map's.")
        self.side, self.outside_id, self._width = side, outside_id, d_output
        widths = [planes.channels, *channels]
        layers: list[nn.Module] = []
        for pair in itertools.pairwise(widths):
            layers += [nn.Conv2d(*pair, kernel_size=3, padding=1), nn.GELU()]
        self.convolutions = nn.Sequential(*layers, nn.Flatten())
        self._others = [key for key in obs_space if key not in (POSITION, *planes.keys)]
        numbers = sum(math.prod(obs_space[key].shape or ()) for key in self._others)
        self.from_square = nn.Linear(widths[-1] * side**2, d_output)
        self.from_rest = nn.Linear(numbers + rl2_space.shape[0], d_output, bias=False)

    @property
    def emb_dim(self) -> int:
        return self._width

    def crops(self, obs: Observations) -> Observations:
        """Cut the (n, side, side) square around the agent out of each (n, rows, columns) grid."""
        position = obs[POSITION].long()
        height, width = self.planes.shape
        reach = torch.arange(self.side, device=position.device) - self.side // 2
        rows = position[:, :1, None] + reach[:, None]
        columns = position[:, 1:, None] + reach
        outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
        index = (rows * width + columns).masked_fill(outside, 0).flatten(1)
        crops = {}
        for key in self.planes.keys:
            crop = obs[key].flatten(1).gather(1, index).view_as(outside)
            crops[key] = crop.masked_fill(outside, self.outside_id if key == MAP else 0)
        return crops

    def inner_forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        flat = {key: values.flatten(0, 1) for key, values in obs.items()}
        local = self.from_square(self.convolutions(self.planes(self.crops(flat))))
        others = [obs[key].reshape(*rl2s.shape[:2], -1).float() for key in self._others]
        numbers = symlog(torch.cat([*others, rl2s], -1))
        return local.unflatten(0, rl2s.shape[:2]) + self.from_rest(numbers)


@configurable("methods.dagger")
class MapEncoder(nn.Module):
    """Encodes the whole map as a few tokens, from patches and their offsets from the agent.

    Args:
        d_model: Width of the tokens. The planner passes its own.
        patch: Side length of a patch, in cells.
        channels: Width of the patch embeddings.
        tokens: (rows, columns) of the adaptive max pooling, each of whose cells is a token.
        gate_logit: Initial logit of the learned sigmoid gate that scales the tokens.
        goal_id: The goal's id on the map. It turns on an auxiliary loss, which regresses the
            goal's offset from the agent whenever the goal is in view.
    """

    def __init__(
        self,
        obs_space: spaces.Dict,
        d_model: int,
        patch: Size = 3,
        channels: Size = 64,
        tokens: Sequence[Size] = (2, 4),
        gate_logit: float = -3.0,
        goal_id: Count | None = None,
    ) -> None:
        super().__init__()
        if len(tokens) != 2:
            raise ConfigError(f"MapEncoder.tokens is {tokens}, but must be (rows, columns).")
        self.planes = planes = _Planes(obs_space)
        self.patch, self.regions, self.goal_id = patch, (tokens[0], tokens[1]), goal_id
        self.from_patch = nn.Linear(planes.channels * patch**2, channels)
        self.from_offsets = nn.ModuleList(nn.Linear(3, channels, bias=False) for _ in range(2))
        self.mix, self.project = nn.Linear(channels, channels), nn.Linear(channels, d_model)
        self.places = nn.Parameter(0.02 * torch.randn(math.prod(tokens), d_model))
        self.gate = nn.Parameter(torch.tensor(float(gate_logit)))
        self.goal_head = None
        if goal_id is not None:
            self.goal_head = nn.Sequential(nn.Linear(d_model, 128), nn.GELU(), nn.Linear(128, 2))

    def _offsets(self, position: Tensor, axis: int) -> Tensor:
        """Embed each patch's offset from the agent along one axis, as (n, patches, channels)."""
        count = math.ceil(self.planes.shape[axis] / self.patch)
        centres = torch.arange(count, device=position.device) * self.patch + (self.patch - 1) / 2
        away = centres - position[:, axis, None]
        views = [torch.tanh(away / 2), torch.tanh(away / 8), symlog(away) / 3]
        return self.from_offsets[axis](torch.stack(views, -1))

    def _cut(self, grid: Tensor) -> Tensor:
        """Cut (n, rows, columns) grids into (n x patches, 1, cells of a patch)."""
        side = self.patch
        rows, columns = self.planes.shape
        whole = F.pad(grid, (0, -columns % side, 0, -rows % side))
        return whole.unfold(1, side, side).unfold(2, side, side).reshape(-1, 1, side**2)

    def forward(self, obs: Observations) -> Tensor:
        """Encode (n, ...) observations as (n, tokens, `d_model`), before the gate."""
        down, across = (self._offsets(obs[POSITION], axis) for axis in (0, 1))
        offsets = down[:, :, None] + across[:, None]
        # On a CPU, this is several times as fast as a strided convolution.
        planes = self.planes({key: self._cut(obs[key]) for key in self.planes.keys})
        mixed = self.mix(F.relu(self.from_patch(planes.flatten(1)).view_as(offsets) + offsets))
        pooled = F.adaptive_max_pool2d(mixed.permute(0, 3, 1, 2), self.regions)
        return self.project(pooled.flatten(2).mT) + self.places

    def gated(self, tokens: Tensor) -> Tensor:
        return tokens * self.gate.sigmoid()

    def goal_loss(self, tokens: Tensor, obs: Observations) -> Tensor:
        """Return the squared error of the goal's offset, over the maps that show a goal."""
        assert self.goal_head is not None and self.goal_id is not None
        in_view, index = obs[MAP].eq(self.goal_id).flatten(1).max(1)
        width = self.planes.shape[1]
        offsets = torch.stack([index // width, index % width], 1) - obs[POSITION]
        errors = (self.goal_head(tokens.mean(1)).float() - symlog(offsets.float()) / 2).square()
        return (errors.mean(1) * in_view).sum() / in_view.sum().clamp(min=1)
