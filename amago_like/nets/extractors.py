"""Feature extractors for observations that should not just be flattened.

Each maps (B, L, *shape of its space) to (B, L, `width`).
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.nets.cnn import CNN
from amago_like.nets.layers.activations import Activation, activation_switch
from amago_like.nets.layers.frames import Frames
from amago_like.settings import Size, configurable
from amago_like.spaces import Tokens
from amago_like.spaces.observations import category_bounds, count_categories

__all__ = ["CategoryFeatures", "GridFeatures", "PixelFeatures", "TextFeatures"]

_MAX_GRID_CELLS = 26 * 26  # MiniGrid's largest map is 25x25
_MAX_DECLARED_IDS = 32
_MIN_SIDE = 3  # anything thinner is a table of numbers, such as a list of coordinates
_FINAL_SIDE = 8
_FEW_CATEGORIES = 32
_EMBEDDING_GAIN = 30.0


class Extractor(nn.Module):
    width: int


def choose_extractor(
    space: spaces.Space, activation: Activation, embed_above: int | None = None
) -> Extractor | None:
    """Return None for vectors and for up to `embed_above` categories, which are flattened."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and embed_above is not None:
        # Entries with few values each are narrower as one-hots, however many there are.
        most = max(embed_above, _FEW_CATEGORIES * math.prod(space.shape or ()))
        return CategoryFeatures(space) if count_categories(space) > most else None
    if isinstance(space, Tokens):
        return TextFeatures(space)
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return None
    height, width, channels = Frames(space.shape).shape
    if min(height, width) < _MIN_SIDE or not channels:
        return None
    small, is_bytes = height * width <= _MAX_GRID_CELLS, space.dtype == np.uint8
    if _declared_ids(space) or (is_bytes and small):
        return GridFeatures(space, activation)
    if is_bytes or (len(space.shape) > 2 and not small and space.is_bounded()):
        return PixelFeatures(space, activation)
    return None


def _declared_ids(space: spaces.Box) -> int | None:
    """How many values the space allows, if they are few whole numbers."""
    if space.dtype.kind == "f":
        return None
    count = int(space.high.max()) - int(space.low.min()) + 1
    return count if count <= _MAX_DECLARED_IDS else None


class _StridedCNN(CNN):
    """As many strided layers as it takes to reach 8x8. Padding keeps every edge in view."""

    pure = fixed_shapes = True

    def __init__(self, img_shape: tuple[int, ...], channels_first: bool, activation: str) -> None:
        super().__init__(img_shape, channels_first, activation)
        self.convs = nn.ModuleList()
        side, channels = max(self.img_size), self.in_channels
        while side > _FINAL_SIDE:
            stride, depth = (4 if side > 48 else 2), (16 if channels < 16 else 32)
            conv = nn.Conv2d(channels, depth, 2 * stride - 1, stride, padding=stride - 1)
            nn.init.kaiming_normal_(conv.weight)  # torch's default fades a small sprite away
            self.convs.append(conv)
            side, channels = -(-side // stride), depth

    def conv_forward(self, imgs: Tensor) -> Tensor:
        for conv in self.convs:
            imgs = self.activation(conv(imgs))
        return imgs


@configurable("nets.extractors")
class PixelFeatures(Extractor):
    """A CNN over images, each centred on its mean colour.

    Args:
        width: Width of the output features.
        cnn_type: Class of the CNN. None adds strided convolutions until the maps are 8x8 or less.
    """

    def __init__(
        self,
        space: spaces.Box,
        activation: Activation,
        width: Size = 128,
        cnn_type: type[CNN] | None = None,
    ) -> None:
        super().__init__()
        self.width, self.frames = width, Frames(space.shape)
        low, high = float(space.low.min()), float(space.high.max())
        self._middle, self._scale = (low + high) / 2, 2 / (high - low or 1)
        self.cnn = (cnn_type or _StridedCNN)(
            img_shape=self.frames.shape, channels_first=False, activation=activation
        )
        self.output = nn.Linear(self.cnn.count_features(), width)
        self.tint = nn.Linear(self.frames.shape[-1], width, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, obs: Tensor) -> Tensor:
        pixels = self.frames(obs).to(torch.float32, copy=True)
        # A flat background would drown out small objects, so its colour takes a path of its own.
        colour = pixels.mean(1).mean(1)
        contrast = pixels.sub_(colour[:, None, None]).mul_(self._scale)
        features = self.output(self.cnn(contrast[None], from_float=True).squeeze(0))
        features = features + self.tint((colour - self._middle) * self._scale)
        return self.norm(features).unflatten(0, obs.shape[:2])


@configurable("nets.extractors")
class GridFeatures(Extractor):
    """For small grids, whose bytes may be category ids or brightness: both are read.

    MiniGrid declares 0 to 255 but holds ids up to 10. As pixels, those are all nearly black.

    Args:
        width: Width of the output features.
        cell_width: Width of each cell's embedding.
        categories: Number of ids that are one-hot encoded, unless the space declares 32 or fewer.
    """

    ids: Tensor

    def __init__(
        self,
        space: spaces.Box,
        activation: Activation,
        width: Size = 128,
        cell_width: Size = 16,
        categories: Size = 16,
    ) -> None:
        super().__init__()
        self.width, self.frames = width, Frames(space.shape)
        *size, channels = self.frames.shape
        low, high = int(space.low.min()), int(space.high.max())
        ids = torch.arange(low, low + (_declared_ids(space) or categories), dtype=torch.float32)
        self.register_buffer("ids", ids, persistent=False)
        self.by_id = nn.Linear(channels * len(ids), cell_width, bias=False)
        self.by_brightness = nn.Linear(channels, cell_width, bias=False)
        for layer in (self.by_id, self.by_brightness):
            nn.init.normal_(layer.weight, std=channels**-0.5)  # one id a channel is active
        self._low, self._scale = low, 1 / (high - low or 1)
        self.activation = activation_switch(activation)
        self.cnn = _StridedCNN((*size, cell_width), False, activation)
        self.output = nn.Linear(self.cnn.count_features(), width)
        self.norm = nn.LayerNorm(width)

    def forward(self, obs: Tensor) -> Tensor:
        values = self.frames(obs).float()
        one_hots = values.new_empty(*values.shape, len(self.ids))
        torch.eq(values[..., None], self.ids, out=one_hots)  # straight to floats, in one pass
        brightness = (values - self._low) * self._scale
        cells = self.activation(self.by_id(one_hots.flatten(-2)) + self.by_brightness(brightness))
        maps = self.cnn.conv_forward(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.norm(self.output(maps.flatten(1))).unflatten(0, obs.shape[:2])


@configurable("nets.extractors")
class CategoryFeatures(Extractor):
    """An embedding of each entry of a Discrete or MultiDiscrete that has many values.

    Args:
        entry_width: Width of each entry's embedding.
    """

    offsets: Tensor

    def __init__(
        self, space: spaces.Discrete | spaces.MultiDiscrete, entry_width: Size = 16
    ) -> None:
        super().__init__()
        first, stop = (bound.reshape(-1) for bound in category_bounds(space))
        self.width = len(first) * entry_width
        offsets = np.cumsum(stop - first) - stop  # from an entry's value to its row
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)
        # Rows start at zero, so that a value which was never seen gets the average policy.
        zeros = torch.zeros(count_categories(space), entry_width)
        self.table = nn.Embedding.from_pretrained(zeros, freeze=False)

    def forward(self, obs: Tensor) -> Tensor:
        rows = obs.reshape(*obs.shape[:2], -1).long() + self.offsets
        # Padding need not be a value of the space.
        embedded = self.table(rows.clamp(0, self.table.num_embeddings - 1))
        # A row is seldom in a batch, so the few steps that it takes are magnified.
        return _EMBEDDING_GAIN * embedded.flatten(2)


@configurable("nets.extractors")
class TextFeatures(Extractor):
    """A sum of word embeddings, each gated by its position (Sukhbaatar et al., 2015).

    Args:
        width: Width of the word embeddings, and of their sum.
    """

    def __init__(self, space: Tokens, width: Size = 32) -> None:
        super().__init__()
        self.width = width
        self.words = nn.Embedding(int(space.high.max()) + 1, width, padding_idx=0)
        self.gates = nn.Parameter(1 + 0.5 * torch.randn(space.shape[0], width))
        self.norm = nn.LayerNorm(width)

    def forward(self, obs: Tensor) -> Tensor:
        return self.norm((self.words(obs.long()) * self.gates).sum(-2))
