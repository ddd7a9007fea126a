"""Frozen encoders from frames to a grid of patch features.

They are not modules of the agent, so they are never saved, trained or put in training mode.
"""

import functools
import hashlib
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amago_like.errors import ConfigError, import_extra
from amago_like.nets.layers.precision import full_precision
from amago_like.settings import Size, configurable

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CHUNK_FRAMES = 64


class PatchEncoder(ABC):
    """Encodes frames as patch features. Training, start and goal frames are all treated alike.

    Attributes:
        side: Frames are resized to this many pixels square, without cropping.
        grid: Features along each side, after `pool` x `pool` patches have been averaged.
        width: Channels of a feature.
    """

    def __init__(self, side: int, patch: int, width: int, pool: int = 1) -> None:
        if side % (patch * pool):
            raise ConfigError(
                f"{type(self).__name__}.side ({side}) must be a multiple of {patch * pool}, so "
                "that the patches fit."
            )
        self.side, self.patch, self.width, self.pool = side, patch, width, pool
        self.grid = side // patch // pool

    @abstractmethod
    def patches(self, pictures: Tensor) -> Tensor:
        """Encode (n, 3, side, side) pixels from 0 to 1 as (n, `width`, rows, columns)."""

    @property
    def signature(self) -> dict[str, Any]:
        """The settings that the features depend on, as the cache's key. Subclasses add theirs."""
        name = f"{type(self).__module__}.{type(self).__qualname__}"
        return {"encoder": name, "side": self.side, "patch": self.patch, "pool": self.pool}

    def resize(self, frames: Tensor) -> Tensor:
        """Resize (n, height, width, 1 or 3) uint8 frames to (n, side, side, 3)."""
        frames = frames.expand(-1, -1, -1, 3)
        if frames.shape[1:3] == (self.side, self.side):
            return frames
        size, planes = (self.side, self.side), frames.permute(0, 3, 1, 2).float()
        smooth = F.interpolate(planes, size, mode="bilinear", antialias=True)
        return smooth.round().byte().permute(0, 2, 3, 1)

    @torch.no_grad()
    def __call__(self, frames: Tensor) -> Tensor:
        """Encode (n, height, width, 1 or 3) uint8 frames as (n, grid², `width`) float16."""
        parts = []
        with full_precision(frames.device):
            for some in frames.split(_CHUNK_FRAMES):
                features = self.patches(self.resize(some).permute(0, 3, 1, 2) / 255)
                parts.append(F.avg_pool2d(features, self.pool).flatten(2).mT.half())
            return torch.cat(parts).contiguous()


@configurable("methods.video")
class PixelEncoder(PatchEncoder):
    """A patch's feature is its pixels. It has no weights, so it suits tests and first tries.

    Args:
        side: Height and width that frames are resized to, in pixels.
        patch: Side length of a patch, in pixels.
    """

    def __init__(self, side: Size = 16, patch: Size = 4) -> None:
        super().__init__(side, patch, 3 * patch**2)

    def patches(self, pictures: Tensor) -> Tensor:
        return F.pixel_unshuffle(pictures, self.patch)


@configurable("methods.video")
class DinoEncoder(PatchEncoder):
    """DINOv2's patch tokens after its final norm (Oquab et al., 2024).

    Args:
        name: A model id on the Hugging Face Hub, or a folder that holds the model.
        side: Height and width that frames are resized to, in pixels: a multiple of 14 x `pool`.
        pool: Kernel size of the average pooling over the grid of patches. 1 keeps every patch.
    """

    def __init__(
        self, name: str = "facebook/dinov2-small", side: Size = 196, pool: Size = 1
    ) -> None:
        transformers = import_extra("transformers", "video")
        try:
            with torch.random.fork_rng(devices=[]):
                self._model = transformers.AutoModel.from_pretrained(
                    name, use_safetensors=True, trust_remote_code=False
                )
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"DinoEncoder.name: cannot load '{name}'. {cause}") from error
        config = self._model.float().eval().requires_grad_(False).config
        if not config.model_type.startswith("dinov2"):
            raise ConfigError(f"DinoEncoder.name: '{name}' is a {config.model_type}, not a DINOv2.")
        super().__init__(side, config.patch_size, config.hidden_size, pool)

    @functools.cached_property
    def signature(self) -> dict[str, Any]:
        """This adds a hash of the weights, since a name or a folder may come to hold others."""
        digest = hashlib.sha256()
        for weights in self._model.state_dict().values():
            digest.update(weights.cpu().numpy().tobytes())
        scaling = {"mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}
        return super().signature | scaling | {"weights": digest.hexdigest()}

    def patches(self, pictures: Tensor) -> Tensor:
        if self._model.device != pictures.device:
            with torch.inference_mode(False):
                self._model.to(pictures.device)
        mean, std = (pictures.new_tensor(v).view(3, 1, 1) for v in (_IMAGENET_MEAN, _IMAGENET_STD))
        rows = self.side // self.patch
        tokens = self._model((pictures - mean) / std).last_hidden_state
        return tokens[:, -(rows**2) :].mT.unflatten(2, (rows, rows))  # the class token is first
