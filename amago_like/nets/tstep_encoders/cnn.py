"""The timestep encoder for one image."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.nets.capabilities import declares
from amago_like.nets.cnn import CNN, DrQv2Aug, NatureishCNN
from amago_like.nets.ff import Norm, make_norm
from amago_like.nets.layers.activations import (
    Activation,
    LogDict,
    activation_switch,
    add_activation_log,
    symlog,
)
from amago_like.nets.layers.packing import Packing
from amago_like.nets.tstep_encoders.base import Observations, TstepEncoder, require_key
from amago_like.registry import register_tstep_encoder
from amago_like.settings import Fraction, Size, configurable

__all__ = ["CNNTstepEncoder"]


@register_tstep_encoder("cnn")
@configurable("nets.tstep_encoders")
class CNNTstepEncoder(TstepEncoder):
    """A CNN over one image, whose features are concatenated with the previous reward and action.

    Pixels run from 0 to 255, or from 0 to 1 if the space is a float Box that says so.

    Args:
        cnn_type: Class of the convolutional network.
        channels_first: Images are (C, H, W), not (H, W, C).
        img_features: Width of the linear projection of the CNN's output.
        rl2_features: Width of the linear projection of the previous reward and action.
        d_output, out_norm: Width of the timestep embedding, and its normalisation.
        activation: Activation function in the CNN and after the two projections.
        drqv2_aug: In training, apply DrQ-v2's random-shift augmentation to each frame.
        aug_pct_of_batch: Fraction of a batch's sequences that are augmented; at least one is.
        obs_key: The observation key that holds the image.
    """

    packs = pure = fixed_shapes = True

    def __init__(
        self,
        obs_space: spaces.Dict,
        rl2_space: spaces.Box,
        cnn_type: type[CNN] = NatureishCNN,
        channels_first: bool = False,
        img_features: Size = 256,
        rl2_features: Size = 12,
        d_output: Size = 256,
        out_norm: Norm = "layer",
        activation: Activation = "leaky_relu",
        hide_rl2s: bool = False,
        hide_rewards: bool = False,
        drqv2_aug: bool = False,
        aug_pct_of_batch: Fraction = 0.75,
        obs_key: str = "observation",
    ) -> None:
        super().__init__(obs_space, rl2_space)
        self.hide_rl2s |= hide_rl2s
        self.hide_rewards |= hide_rewards
        space = require_key(obs_space, obs_key)
        if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
            raise ConfigError(
                f"CNNTstepEncoder needs an image, but the observation '{obs_key}' is {space}. "
                "Set obs_key, or use AutoTstepEncoder."
            )
        self.obs_key, self.aug_pct_of_batch = obs_key, aug_pct_of_batch
        self.img_shape = space.shape
        if len(space.shape) == 2:
            self.img_shape = (1, *space.shape) if channels_first else (*space.shape, 1)
        self._mid_grey = 0.5 if space.dtype.kind == "f" and space.high.max() <= 1 else 128.0
        self.data_aug = DrQv2Aug(channels_first=channels_first) if drqv2_aug else None
        self.cnn = cnn_type(
            img_shape=self.img_shape, channels_first=channels_first, activation=activation
        )
        self.img_features = nn.Linear(self.cnn.count_features(), img_features)
        self.rl2_features = nn.Linear(rl2_space.shape[-1], rl2_features)
        self.activation = activation_switch(activation)
        self.merge = nn.Linear(img_features + rl2_features, d_output)
        self.out_norm = make_norm(out_norm, d_output)

    @property
    def emb_dim(self) -> int:
        return self.merge.out_features

    def forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        rows, width = rl2s.shape[:2]
        images = self._augment(obs[self.obs_key], self._clean_rows(rows) * width)
        return super().forward({**obs, self.obs_key: images}, rl2s, log_dict)

    def forward_packed(
        self, obs: Observations, rl2s: Tensor, packing: Packing, log_dict: LogDict = None
    ) -> Tensor:
        if not declares(self, "packs"):
            return super().forward_packed(obs, rl2s, packing, log_dict)
        images = packing.pack(obs[self.obs_key])[None]
        if packing.real is None:
            # Packing keeps the order of the rows, so the clean ones are still at the front.
            clean_frames = int(packing.lengths[: self._clean_rows(packing.rows)].sum())
            images = self._augment(images, clean_frames)
        elif self.data_aug is not None:
            is_clean = self._clean_by_mask(packing, images.device)
            is_clean = is_clean.view(1, -1, *[1] * (images.ndim - 2))
            images = images.where(is_clean, self._augment(images, 0))
        packed = super().forward({self.obs_key: images}, packing.pack(rl2s)[None], log_dict)
        return packed.squeeze(0)

    def _clean_rows(self, rows: int) -> int:
        # Rounded first, because (1 - 0.7) * 10 is a little above 3.
        return min(math.ceil(round((1 - self.aug_pct_of_batch) * rows, 6)), rows - 1)

    def _clean_by_mask(self, packing: Packing, device: torch.device) -> Tensor:
        """(T,) the same choice, where only the device knows how many rows are real."""
        numbers = torch.arange(packing.rows, device=device)[:, None].expand(-1, packing.width)
        row = packing.pack(numbers)
        return (row < (1 - self.aug_pct_of_batch) * (row.max() + 1) - 1e-4) & (row < row.max())

    def _augment(self, images: Tensor, clean_frames: int) -> Tensor:
        if self.data_aug is None or not self.training:
            return images
        framed = images.reshape(*images.shape[:2], *self.img_shape)
        return self.data_aug(framed, clean_frames).reshape(images.shape)

    def inner_forward(self, obs: Observations, rl2s: Tensor, log_dict: LogDict = None) -> Tensor:
        images = obs[self.obs_key].reshape(*rl2s.shape[:2], *self.img_shape)
        scaled = images.to(torch.float32, copy=True).div_(self._mid_grey).sub_(1)
        seen = self.img_features(self.cnn(scaled, from_float=True))
        joined = torch.cat([seen, self.rl2_features(symlog(rl2s))], dim=-1)
        embedding = self.out_norm(self.merge(self.activation(joined)))
        add_activation_log("tstep_encoder", embedding, log_dict)
        return embedding
