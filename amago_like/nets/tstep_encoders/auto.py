"""The timestep encoder that is chosen from the spaces."""

from typing import Any

import torch
from torch import Tensor, nn

from amago_like.nets.extractors import choose_extractor
from amago_like.nets.layers.activations import Activation
from amago_like.nets.tstep_encoders.base import Observations, require_key
from amago_like.nets.tstep_encoders.ff import FFTstepEncoder
from amago_like.registry import register_tstep_encoder
from amago_like.settings import Count, configurable
from amago_like.settings.gin_state import takes_settings_of

__all__ = ["AutoTstepEncoder"]

_EMBED_ABOVE = 4096


@register_tstep_encoder("auto")
@configurable("nets.tstep_encoders")
class AutoTstepEncoder(FFTstepEncoder):
    """`FFTstepEncoder`, with a feature extractor before its MLP for each image, grid and text.

    It takes that class's arguments and gin bindings, and is the same network when there are only
    vectors and few categories. `PixelFeatures`, `GridFeatures`, `TextFeatures` and
    `CategoryFeatures` have their own.

    Args:
        embed_above: A Discrete or MultiDiscrete with more categories than this is embedded. Fewer
            are read as one-hots, and so are all if this is None.
    """

    packs = pure = fixed_shapes = True

    @takes_settings_of(FFTstepEncoder)
    def __init__(
        self, *args: Any, embed_above: Count | None = _EMBED_ABOVE, **settings: Any
    ) -> None:
        self._embed_above = embed_above
        super().__init__(*args, **settings)

    def _init_extractors(self, keys: list[str], activation: Activation) -> dict[str, int]:
        chosen = {
            key: choose_extractor(require_key(self.obs_space, key), activation, self._embed_above)
            for key in keys
        }
        extractors = {key: module for key, module in chosen.items() if module is not None}
        self.extracted_keys = list(extractors)
        self.extractors = nn.ModuleList(extractors.values())  # a ModuleDict refuses some keys
        return {key: extractor.width for key, extractor in extractors.items()}

    def _add_features(self, flat: Tensor, obs: Observations) -> Tensor:
        if not self.extracted_keys:
            return flat
        pairs = zip(self.extracted_keys, self.extractors, strict=True)
        return torch.cat([flat, *(extract(obs[key]) for key, extract in pairs)], dim=-1)
