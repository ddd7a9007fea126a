"""The timestep encoder for vectors and categories."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.ff import MLP, Norm, make_norm
from amago_like.nets.layers.activations import Activation, LogDict, add_activation_log
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.packing import MAGIC_PAD_VAL
from amago_like.nets.layers.statistics import InputNorm
from amago_like.nets.tstep_encoders.base import Observations, TstepEncoder, require_key
from amago_like.registry import register_tstep_encoder
from amago_like.settings import Count, Size, configurable
from amago_like.spaces.observations import category_bounds, count_categories

__all__ = ["FFTstepEncoder"]

_MOST_ONE_HOT_NUMBERS = 2**28  # 1 GiB, of which an update makes several copies


def require_room_for_one_hots(timesteps: int, categories: int) -> None:
    """Refuse a batch whose one-hot observations would take gigabytes."""
    if timesteps * categories > _MOST_ONE_HOT_NUMBERS:
        raise ConfigError(
            f"One-hots of {categories:,} categories for {timesteps:,} timesteps exceed the limit "
            f"of {_MOST_ONE_HOT_NUMBERS:,} numbers in a batch. Use smaller batches, split the "
            "observation into its parts with a MultiDiscrete, or use an agent whose "
            "AutoTstepEncoder embeds it."
        )


class OneHot(nn.Module):
    """(..., n) integers to their joined one-hots."""

    entry: Tensor
    value: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        self.width = count_categories(space)
        first, stop = (bound.reshape(-1) for bound in category_bounds(space))
        value = np.concatenate([np.arange(*span) for span in zip(first, stop, strict=True)])
        entry = np.repeat(np.arange(len(first)), stop - first)
        self.register_buffer("entry", torch.from_numpy(entry), persistent=False)
        self.register_buffer("value", torch.from_numpy(value), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        require_room_for_one_hots(x.shape[:-1].numel(), self.width)
        return (x if x.shape[-1] == 1 else x.index_select(-1, self.entry)) == self.value


class FlatObservations(nn.Module):
    """Joins some keys into (B, L, `width`) floats, in sorted order; categories as one-hots.

    With `rescale`, each Box passes through an `InputRescale`.
    """

    def __init__(
        self, obs_space: spaces.Dict, keys: Sequence[str] | None = None, rescale: bool = False
    ) -> None:
        super().__init__()
        self.keys = sorted(obs_space.keys() if keys is None else keys)
        self.width = 0
        self.converters = nn.ModuleList()
        for key in self.keys:
            space = require_key(obs_space, key)
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                self.converters.append(one_hot := OneHot(space))
                self.width += one_hot.width
            else:
                size, scaled = math.prod(space.shape), rescale and isinstance(space, spaces.Box)
                self.converters.append(InputRescale(size) if scaled and size else nn.Identity())
                self.width += size

    def observe(self, obs: Observations, real: Tensor) -> None:
        """Take in a training batch. `real` (B * L, 1) is false for padding."""
        for key, convert in zip(self.keys, self.converters, strict=True):
            if isinstance(convert, InputRescale) and key in obs:
                convert.observe(obs[key].reshape(len(real), -1), real)

    def forward(self, obs: Observations, *more: Tensor) -> Tensor:
        if missing := [key for key in self.keys if key not in obs]:
            raise ConfigError(
                f"The batch lacks the observations {missing}. If a relabeler removes them, list "
                "the others in FFTstepEncoder.specify_obs_keys."
            )
        parts = [
            convert(obs[key].reshape(*obs[key].shape[:2], -1)).float()
            for key, convert in zip(self.keys, self.converters, strict=True)
        ]
        return torch.cat([*parts, *more], dim=-1)


@register_tstep_encoder("ff")
@configurable("nets.tstep_encoders")
class FFTstepEncoder(TstepEncoder):
    """An MLP over the flattened observation and the previous reward and action.

    Args:
        n_layers, d_hidden: Number and width of the hidden layers.
        d_output: Width of the timestep embedding.
        norm, out_norm: Normalisation of each hidden layer, and of the output.
        activation: Activation function of the hidden layers.
        normalize_inputs: Standardise each input by running statistics (`InputRescale`, then
            `InputNorm`). This magnifies rare ones, such as a sparse reward, up to a hundredfold.
        specify_obs_keys: The observation keys to read; None reads all.
        auto_scale: Widen the hidden and output layers to at least the width of the input.
        normalize_actions: Standardise the previous action too. A one-hot of many actions then
            dominates a small observation.
    """

    packs = pure = fixed_shapes = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        n_layers: Count = 2,
        d_hidden: Size = 512,
        d_output: Size = 256,
        norm: Norm = None,
        out_norm: Norm = "layer",
        activation: Activation = "leaky_relu",
        hide_rl2s: bool = False,
        hide_rewards: bool = False,
        normalize_inputs: bool = True,
        specify_obs_keys: Sequence[str] | None = None,
        auto_scale: bool = False,
        normalize_actions: bool = True,
    ) -> None:
        super().__init__(obs_space, rl2_space)
        self.hide_rl2s |= hide_rl2s
        self.hide_rewards |= hide_rewards
        keys = sorted(obs_space if specify_obs_keys is None else specify_obs_keys)
        extracted = self._init_extractors(keys, activation)
        flat_keys = [key for key in keys if key not in extracted]
        self.flatten = FlatObservations(obs_space, flat_keys, rescale=normalize_inputs)
        flat_width = self.flatten.width + rl2_space.shape[-1]
        width = flat_width + sum(extracted.values())
        if auto_scale:
            d_hidden, d_output = max(d_hidden, width), max(d_output, width)
        self._raw_width = 0 if normalize_actions else rl2_space.shape[-1] - 1
        self.in_norm = InputNorm(flat_width - self._raw_width, skip=not normalize_inputs)
        self.mlp = MLP(width, d_hidden, n_layers, d_output, activation, norm)
        self.out_norm = make_norm(out_norm, d_output)
        self._emb_dim = d_output

    def _init_extractors(self, keys: list[str], activation: Activation) -> dict[str, int]:
        """The keys that a subclass reads for itself, with the width of each one's features."""
        return {}

    def _add_features(self, flat: Tensor, obs: Observations) -> Tensor:
        return flat

    @property
    def emb_dim(self) -> int:
        return self._emb_dim

    def inner_forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        scaled, raw = rl2s.split([rl2s.shape[-1] - self._raw_width, self._raw_width], dim=-1)
        if observes := self.training and not self.in_norm.skip:
            real = (rl2s != MAGIC_PAD_VAL).any(-1).reshape(-1, 1)
            self.flatten.observe(obs, real)
        inputs = self.flatten(obs, scaled)
        if observes:
            self.in_norm.observe(inputs.flatten(0, 1), real)
        inputs = torch.cat([self.in_norm(inputs), raw], dim=-1)
        embedding = self.out_norm(self.mlp(self._add_features(inputs, obs)))
        add_activation_log("tstep_encoder", embedding, log_dict)
        return embedding
