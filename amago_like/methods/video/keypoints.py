"""A few learned points that stand for a frame, so that predicting and planning cost little."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.settings import Count, Size, configurable

_HALF_SIDE = math.sqrt(3)  # points that are uniform over the frame then have a variance of 1
_FIRST_SHARPNESS, _SMALLEST_DISTANCE = 4.0, 5e-3


@configurable("methods.video")
class Keypoints(nn.Module):
    """A spatial softmax over the patch features (Finn et al., 2016), trained to move slowly.

    The loss is time-contrastive (InfoNCE: van den Oord et al., 2018): a frame's points must lie
    nearer to its successor's than to those of other clips. They settle on what tells clips apart
    and moves least, such as the objects that a robot pushes, and not on the robot.

    Args:
        count, grid, channels: The points K, and the encoder's `grid` and `width`. The agent passes
            them.
        width: Hidden channels.
        layers: Residual 3x3 convolutions over the grid of patches.
    """

    def __init__(
        self, count: int, grid: int, channels: int, width: Size = 32, layers: Count = 2
    ) -> None:
        super().__init__()
        if grid < 2:
            raise ConfigError("VideoWorldModel.keypoints needs a grid of 2x2 features or more.")
        self.grid = grid
        self.from_features, self.head = nn.Linear(channels, width), nn.Linear(width, count)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1) for _ in range(layers)
        )
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(_FIRST_SHARPNESS)))

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., P, C) features to one token (..., 1, 2K) of each point's row and column."""
        x = self.from_features(features)
        x = x.view(-1, self.grid, self.grid, x.shape[-1]).movedim(-1, 1)
        for convolve in self.convolutions:
            x = x + convolve(F.gelu(x))
        heatmaps = self.head(F.gelu(x).movedim(1, -1).flatten(1, 2)).float().mT.softmax(-1)
        along = torch.linspace(-_HALF_SIDE, _HALF_SIDE, self.grid, device=x.device)
        points = (heatmaps[..., None] * torch.cartesian_prod(along, along)).sum(-2)
        return points.view(*features.shape[:-2], 1, -1)

    def loss(self, points: Tensor) -> Tensor:
        """Return the loss of (B, L, 1, 2K) windows in nats. Useless points give ln B."""
        if self.training and len(points) < 2:
            raise ConfigError("VideoWorldModel.keypoints needs an Experiment.batch_size over 1.")
        offsets = points[:, None, :-1, 0] - points[None, :, 1:, 0]
        # Not squared: a thing at rest should then give the very same points, whatever else moves.
        distances = (offsets.square().sum(-1) + _SMALLEST_DISTANCE**2).sqrt()
        return -(-self.log_sharpness.exp() * distances).log_softmax(1).diagonal().mean()
