"""Dreamer's encoder and decoder of observations."""

import itertools
import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.methods.dreamer.layers import (
    BlockLinear,
    Layer,
    NormAct,
    head,
    initialised,
    linear,
    stack,
)
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.nets.layers.activations import symlog
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.frames import pictures_in
from amago_like.nets.tstep_encoders import Observations
from amago_like.nets.tstep_encoders.ff import OneHot
from amago_like.spaces.text import Tokens

_STAGE_DEPTHS = (2, 3, 4, 4)
_SMALLEST_SIDE = 4


class ObservationSpec(nn.Module):
    """Joins the observations whose keys match `pattern` into one image and one vector.

    Images are enlarged to the greatest height and width among them, so that none loses detail.
    """

    def __init__(self, obs_space: spaces.Dict, pattern: str) -> None:
        super().__init__()
        try:
            chosen = {key: leaf for key, leaf in obs_space.items() if re.fullmatch(pattern, key)}
        except re.error as error:
            raise ConfigError(f"WorldModel.input_keys is no regular expression: {error}") from error
        if not chosen:
            raise ConfigError(f"WorldModel.input_keys matches none of {list(obs_space)}.")
        texts = [key for key, leaf in chosen.items() if isinstance(leaf, Tokens)]
        if texts:
            raise ConfigError(f"Dreamer reads no text. Leave {texts} out of WorldModel.input_keys.")
        self._pictures = pictures_in(spaces.Dict(chosen))
        shapes = {key: frames.shape for key, frames in self._pictures.items()}
        self.image_keys, self.image_channels = list(shapes), [s[2] for s in shapes.values()]
        height = max((shape[0] for shape in shapes.values()), default=0)
        width = max((shape[1] for shape in shapes.values()), default=0)
        self.image_size = (height, width)
        self.vector_leaves = {key: leaf for key, leaf in chosen.items() if key not in shapes}
        self.vector_width = sum(spaces.flatdim(leaf) for leaf in self.vector_leaves.values())
        if not (self.image_keys or self.vector_width):
            raise ConfigError("Dreamer models observations, and this env's are all empty.")
        self.boxes: list[str] = []  # the key of each rescaler, by which weights are transplanted
        self._converters: dict[str, nn.Module] = {}
        # These lists register the layers. Checkpoints hold the rescalers by their place in theirs.
        self.rescalers, self.one_hots = nn.ModuleList(), nn.ModuleList()
        for key, leaf in self.vector_leaves.items():
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                self._converters[key] = OneHot(leaf)
                self.one_hots.append(self._converters[key])
            elif isinstance(leaf, spaces.Box):
                self._converters[key] = InputRescale(spaces.flatdim(leaf))
                self.rescalers.append(self._converters[key])
                self.boxes.append(key)

    def observe(self, obs: Observations) -> None:
        """Update the input scales from the (n, ...) timesteps of a training batch."""
        for key, convert in self._converters.items():
            if isinstance(convert, InputRescale):
                convert.observe(obs[key].reshape(len(obs[key]), -1))

    def image(self, obs: Observations) -> Tensor:
        """Return all images as one (n, height, width, channels), from 0 to 1."""
        images = []
        for key, read in self._pictures.items():
            image = read(obs[key]) / 255
            if read.shape[:2] != self.image_size:
                image = F.interpolate(image.movedim(-1, 1), self.image_size).movedim(1, -1)
            images.append(image)
        return torch.cat(images, -1)

    def vector(self, obs: Observations) -> Tensor:
        """Return the other observations as (n, `vector_width`), one-hot or squashed by symlog."""
        parts = []
        for key in self.vector_leaves:
            values = obs[key].reshape(len(obs[key]), -1)
            convert = self._converters.get(key)
            values = (values if convert is None else convert(values)).float()
            parts.append(values if isinstance(convert, OneHot) else symlog(values))
        return torch.cat(parts, -1)

    def stages(self, size: DreamerSize) -> list[tuple[int, int, int]]:
        """Return the (height, width, channels) of the image, and after each stage of the CNN."""
        if any(side % size.patch for side in self.image_size):
            raise ConfigError(
                f"DreamerSize.patch ({size.patch}) must divide the images' size {self.image_size}."
            )
        shapes = [(*self.image_size, sum(self.image_channels))]
        for depth in _STAGE_DEPTHS:
            height, width, _ = shapes[-1]
            if len(shapes) == 1 or min(height, width) > _SMALLEST_SIDE:
                stride = max(2, size.patch) if len(shapes) == 1 else 2
                height, width = math.ceil(height / stride), math.ceil(width / stride)
                shapes.append((height, width, depth * size.conv_depth))
        return shapes


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    return initialised(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), inputs * kernel**2)


def _to_patches(image: Tensor, side: int) -> Tensor:
    """Fold (n, height, width, channels) into (n, height / side, width / side, side² channels)."""
    return image.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3).flatten(3)


def _from_patches(patches: Tensor, side: int) -> Tensor:
    return patches.unflatten(3, (side, side, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class Encoder(nn.Module):
    """Maps (n, ...) observations to (n, `width`)."""

    def __init__(self, spec: ObservationSpec, size: DreamerSize) -> None:
        super().__init__()
        self.spec, self.width, self._patch = spec, 0, size.patch
        if spec.image_keys:
            stages = spec.stages(size)
            channels = [shape[2] for shape in stages]
            if size.patch > 1:
                colours, *channels = channels
                self.from_patches = Layer(size.patch**2 * colours, channels[0])
            pairs = itertools.pairwise(channels)
            self.convolutions = nn.ModuleList(_convolution(*pair, size.kernel) for pair in pairs)
            self.activations = nn.ModuleList(map(NormAct, channels[1:]))
            self.width += int(np.prod(stages[-1]))
        if spec.vector_width:
            self.vector_net = stack(spec.vector_width, size.units, size.layers)
            self.width += size.units

    def forward(self, obs: Observations) -> Tensor:
        parts = []
        if self.spec.image_keys:
            x = self.spec.image(obs) - 0.5
            if self._patch > 1:
                x = self.from_patches(_to_patches(x, self._patch))
            for convolve, activate in zip(self.convolutions, self.activations, strict=True):
                pooled = F.max_pool2d(convolve(x.movedim(-1, 1)), 2, ceil_mode=True)
                x = activate(pooled.movedim(1, -1))
            parts.append(x.flatten(1))
        if self.spec.vector_width:
            parts.append(self.vector_net(self.spec.vector(obs)))
        return torch.cat(parts, -1)


class Decoder(nn.Module):
    """Reconstructs observations from (n, features)."""

    def __init__(self, spec: ObservationSpec, size: DreamerSize) -> None:
        super().__init__()
        self.spec, self._split, self._patch = spec, [size.latent, size.memory], size.patch
        if spec.image_keys:
            self._stages = stages = spec.stages(size)[::-1]
            self._cells = int(np.prod(stages[0]))
            whole_blocks = math.ceil(self._cells / size.groups) * size.groups
            self.from_memory = BlockLinear(size.memory, whole_blocks, size.groups)
            self.from_latent = head(size.latent, 2 * size.units, 1, self._cells)
            if size.patch > 1:
                self._stages = stages[:-1]
                inputs, outputs = stages[-2][2], size.patch**2 * stages[-1][2]
                self.to_patches = nn.Sequential(NormAct(inputs), linear(inputs, outputs))
            channels = [shape[2] for shape in self._stages]
            pairs = itertools.pairwise(channels)
            self.activations = nn.ModuleList(map(NormAct, channels[:-1]))
            self.convolutions = nn.ModuleList(_convolution(*pair, size.kernel) for pair in pairs)
        if spec.vector_width:
            self.vector_net = head(size.features, size.units, size.layers, spec.vector_width)

    def image(self, features: Tensor) -> Tensor:
        """Return the predicted (n, height, width, channels), from 0 to 1."""
        latent, memory = features.split(self._split, -1)
        height, width, channels = self._stages[0]
        x = self.from_memory(memory).flatten(1)[:, : self._cells] + self.from_latent(latent)
        x = x.view(-1, channels, height, width).movedim(1, -1).contiguous()
        layers = zip(self.activations, self.convolutions, self._stages[1:], strict=True)
        for activate, convolve, shape in layers:
            x = convolve(F.interpolate(activate(x).movedim(-1, 1), shape[:2])).movedim(1, -1)
        if self._patch > 1:
            x = _from_patches(self.to_patches(x), self._patch)
        return x.float().sigmoid()

    def errors(self, features: Tensor, obs: Observations) -> dict[str, Tensor]:
        """Return (n,) squared errors. They are sums, as a mean lets the KL collapse the latent."""
        errors = {}
        if self.spec.image_keys:
            errors["Image Loss"] = self.image(features) - self.spec.image(obs)
        if self.spec.vector_width:
            errors["Vector Loss"] = self.vector_net(features) - self.spec.vector(obs)
        return {name: error.square().flatten(1).sum(1) for name, error in errors.items()}
