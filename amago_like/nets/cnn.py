"""Convolutional networks for images, and image augmentation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import Capable
from amago_like.nets.layers.activations import Activation, activation_switch
from amago_like.settings import Count, Size, configurable

__all__ = ["CNN", "DrQCNN", "DrQv2Aug", "GridworldCNN", "IMPALAishCNN", "NatureishCNN"]

_NORM_GROUPS = 4


class CNN(Capable, ABC):
    """Subclasses supply `conv_forward`. The timestep encoder passes these arguments.

    Args:
        img_shape, channels_first: The image is (C, H, W) if `channels_first`, else (H, W, C).
        activation: Activation function between the convolutions.
    """

    def __init__(self, img_shape: Sequence[int], channels_first: bool, activation: str) -> None:
        super().__init__()
        self.img_shape, self.channels_first = tuple(map(int, img_shape)), channels_first
        if len(self.img_shape) != 3:
            raise ConfigError(f"An image needs three axes, but img_shape is {self.img_shape}.")
        self.in_channels = self.img_shape[0 if channels_first else 2]
        self.img_size = self.img_shape[1:] if channels_first else self.img_shape[:2]
        self.activation = activation_switch(activation)

    @abstractmethod
    def conv_forward(self, imgs: Tensor) -> Tensor:
        """(N, C, H, W) floats to (N, C', H', W')."""

    @property
    def blank_img(self) -> Tensor:
        """(1, 1, *`img_shape`) zeros, for finding the width of the output."""
        device = next((parameter.device for parameter in self.parameters()), None)
        return torch.zeros(1, 1, *self.img_shape, dtype=torch.uint8, device=device)

    def forward(self, obs: Tensor, from_float: bool = False, flatten: bool = True) -> Tensor:
        """(B, L, *`img_shape`) to (B, L, features), or to (B, L, C', H', W').

        uint8 pixels are scaled to [-1, 1). With `from_float` the input is used as it is.
        """
        if obs.ndim != 5:
            raise ConfigError(f"A CNN takes (B, L, *image), not {tuple(obs.shape)}.")
        if not from_float:
            if obs.dtype != torch.uint8:
                raise ConfigError(f"A CNN takes uint8, or {obs.dtype} with from_float=True.")
            obs = obs.float().div_(128).sub_(1)
        imgs = obs.flatten(0, 1)
        maps = self.conv_forward(imgs if self.channels_first else imgs.permute(0, 3, 1, 2))
        return (maps.flatten(1) if flatten else maps).unflatten(0, obs.shape[:2])

    def count_features(self) -> int:
        """The width of the flattened output."""
        was_training = self.training
        with torch.no_grad():
            width = self.eval()(self.blank_img).shape[-1]  # a blank must not enter any statistics
        self.train(was_training)
        return width


class _UnpaddedCNN(CNN):
    def _add_layers(
        self, channels: Sequence[int], kernels: Sequence[int], strides: Sequence[int]
    ) -> None:
        name = type(self).__name__
        if not len(channels) == len(kernels) == len(strides) > 0:
            raise ConfigError(f"{name}.channels, kernels and strides need one entry a layer each.")
        smallest = 1
        for kernel, stride in zip(kernels[::-1], strides[::-1], strict=True):
            smallest = (smallest - 1) * stride + kernel
        if min(self.img_size) < smallest:
            raise ConfigError(
                f"{name} needs images of at least {smallest}x{smallest}, but with channels_first="
                f"{self.channels_first} the shape {self.img_shape} is {self.img_size[0]}x"
                f"{self.img_size[1]}. Check channels_first, set cnn_type to GridworldCNN or "
                "IMPALAishCNN, or use AutoTstepEncoder, which fits any size."
            )
        sizes = zip([self.in_channels, *channels], channels, kernels, strides, strict=False)
        self.convs = nn.ModuleList(nn.Conv2d(*size) for size in sizes)

    def _init_delta_orthogonal(self) -> None:
        """Delta-orthogonal initialisation, which preserves norms (Xiao et al., 2018)."""
        for conv in self.convs:
            assert isinstance(conv, nn.Conv2d) and conv.bias is not None
            tap = torch.empty(conv.out_channels, conv.in_channels)
            centre = conv.kernel_size[0] // 2
            with torch.no_grad():
                conv.bias.zero_()
                conv.weight.zero_()
                gain = nn.init.calculate_gain("leaky_relu")
                conv.weight[:, :, centre, centre] = nn.init.orthogonal_(tap, gain)

    def conv_forward(self, imgs: Tensor) -> Tensor:
        for conv in self.convs:
            imgs = self.activation(conv(imgs))
        return imgs


@configurable("nets.cnn")
class NatureishCNN(_UnpaddedCNN):
    """The Nature DQN encoder (Mnih et al., 2015).

    Args:
        channels, kernels, strides: Output channels, kernel size and stride of each convolution.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        img_shape: Sequence[Size],
        channels_first: bool,
        activation: Activation,
        channels: Sequence[Size] = (32, 64, 64),
        kernels: Sequence[Size] = (8, 4, 3),
        strides: Sequence[Size] = (4, 2, 1),
    ) -> None:
        super().__init__(img_shape, channels_first, activation)
        self._add_layers(channels, kernels, strides)
        self._init_delta_orthogonal()


@configurable("nets.cnn")
class DrQCNN(_UnpaddedCNN):
    """The DrQ-v2 encoder (Yarats et al., 2022)."""

    pure = fixed_shapes = True

    def __init__(
        self, img_shape: Sequence[Size], channels_first: bool, activation: Activation
    ) -> None:
        super().__init__(img_shape, channels_first, activation)
        self._add_layers((32, 32, 32, 32), (3, 3, 3, 3), (2, 1, 1, 1))
        self._init_delta_orthogonal()


@configurable("nets.cnn")
class GridworldCNN(_UnpaddedCNN):
    """Small kernels, for images with a pixel for each cell.

    Args:
        channels, kernels, strides: Output channels, kernel size and stride of each convolution.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        img_shape: Sequence[Size],
        channels_first: bool,
        activation: Activation,
        channels: Sequence[Size] = (16, 32, 48),
        kernels: Sequence[Size] = (2, 2, 2),
        strides: Sequence[Size] = (1, 1, 1),
    ) -> None:
        super().__init__(img_shape, channels_first, activation)
        self._add_layers(channels, kernels, strides)


class _Residual(nn.Module):
    def __init__(self, depth: int, activation: str, group_norm: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(depth, depth, 3, padding=1)
        self.second = nn.Conv2d(depth, depth, 3, padding=1)
        self.activation = activation_switch(activation)
        self.norm = nn.GroupNorm(_NORM_GROUPS, depth) if group_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.second(self.activation(self.first(self.activation(x)))))


@configurable("nets.cnn")
class IMPALAishCNN(CNN):
    """The IMPALA ResNet (Espeholt et al., 2018).

    Args:
        cnn_block_depths: Channels of each stage. A stage halves the image's height and width.
        post_group_norm: Apply GroupNorm, with four groups, after each residual block.
    """

    pure = fixed_shapes = True

    def __init__(
        self,
        img_shape: Sequence[Size],
        channels_first: bool,
        activation: Activation,
        cnn_block_depths: Sequence[Size] = (16, 32, 32),
        post_group_norm: bool = True,
    ) -> None:
        super().__init__(img_shape, channels_first, activation)
        if post_group_norm and any(depth % _NORM_GROUPS for depth in cnn_block_depths):
            raise ConfigError(
                f"With post_group_norm, IMPALAishCNN.cnn_block_depths ({cnn_block_depths}) must "
                f"be multiples of {_NORM_GROUPS}."
            )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(before, depth, 3, padding=1),
                nn.MaxPool2d(3, stride=2, padding=1),
                *(_Residual(depth, activation, post_group_norm) for _ in range(2)),
            )
            for before, depth in zip(
                [self.in_channels, *cnn_block_depths], cnn_block_depths, strict=False
            )
        )

    def conv_forward(self, imgs: Tensor) -> Tensor:
        for block in self.blocks:
            imgs = block(imgs)
        return self.activation(imgs)


@configurable("nets.cnn")
class DrQv2Aug(nn.Module):
    """Random-shift augmentation with replicate padding (Yarats et al., 2022).

    Args:
        pad: The largest shift of a frame along each axis, in pixels.
        channels_first: Images are (C, H, W), not (H, W, C). The timestep encoder passes it.
    """

    def __init__(self, pad: Count = 4, channels_first: bool = False) -> None:
        super().__init__()
        self.pad, self.channels_first = pad, channels_first

    def forward(self, imgs: Tensor, clean_frames: int = 0) -> Tensor:
        """(B, L, *image) of any dtype. The first `clean_frames` of the B * L are not shifted."""
        frames = (imgs.movedim(2, -1) if self.channels_first else imgs).flatten(0, 1)
        count, height, width, _ = frames.shape
        shifts = torch.randint(
            -self.pad, self.pad + 1, (2, count - clean_frames), device=imgs.device
        )
        shifts = F.pad(shifts, (clean_frames, 0))
        # Clamped indices do the padding and the crop in one copy.
        rows, columns = (
            (torch.arange(size, device=imgs.device) + shift[:, None]).clamp_(0, size - 1)
            for size, shift in zip((height, width), shifts, strict=True)
        )
        frame = torch.arange(count, device=imgs.device)[:, None, None]
        shifted = frames[frame, rows[:, :, None], columns[:, None]].unflatten(0, imgs.shape[:2])
        return shifted.movedim(-1, 2) if self.channels_first else shifted
