"""The widths and depths of Dreamer's networks."""

from typing import Literal

from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

Preset = Literal["cpu", "1M", "12M", "25M", "50M", "100M", "200M", "400M"]
# memory, units, classes, conv_depth, variables, groups, layers, kernel
_PRESETS = {
    "cpu": (128, 64, 8, 4, 8, 4, 2, 3),
    "1M": (512, 64, 4, 4, 32, 8, 3, 5),
    "12M": (2048, 256, 16, 16, 32, 8, 3, 5),
    "25M": (3072, 384, 24, 24, 32, 8, 3, 5),
    "50M": (4096, 512, 32, 32, 32, 8, 3, 5),
    "100M": (6144, 768, 48, 48, 32, 8, 3, 5),
    "200M": (8192, 1024, 64, 64, 32, 8, 3, 5),
    "400M": (12288, 1536, 96, 96, 32, 8, 3, 5),
}


@configurable("methods.dreamer")
class DreamerSize:
    """The sizes of Dreamer's networks. Each argument but the first overrides the preset's value.

    Args:
        preset: A DreamerV3 model size, named by its parameter count, or the small "cpu".
        memory: Width of the RSSM's deterministic state h_t.
        units: Width of every hidden layer.
        variables, classes: The stochastic state z_t is this many categoricals of this many classes.
        conv_depth: Base channel count of the CNNs, whose stages have 2 to 4 times as many.
        groups: Number of blocks in the block-diagonal GRU. It must divide `memory`.
        layers: Hidden layers of the actor, the critic, and the vector encoder and decoder.
        kernel: Kernel size of the convolutions. It must be odd.
        patch: Above 1, the CNNs' outermost stage is a linear map of patches of this many pixels
            square, which costs far less than a convolution at full resolution.
    """

    def __init__(
        self,
        preset: Preset = "12M",
        memory: Size | None = None,
        units: Size | None = None,
        classes: Size | None = None,
        conv_depth: Size | None = None,
        variables: Size | None = None,
        groups: Size | None = None,
        layers: Size | None = None,
        kernel: Size | None = None,
        patch: Size = 1,
    ) -> None:
        self.patch = patch
        given = (memory, units, classes, conv_depth, variables, groups, layers, kernel)
        chosen = [own or usual for own, usual in zip(given, _PRESETS[preset], strict=True)]
        self.memory, self.units, self.classes, self.conv_depth = chosen[:4]
        self.variables, self.groups, self.layers, self.kernel = chosen[4:]
        if self.memory % self.groups:
            raise ConfigError(
                f"DreamerSize.memory ({self.memory}) must be a multiple of groups ({self.groups})."
            )
        if self.kernel % 2 == 0:
            raise ConfigError(f"DreamerSize.kernel ({self.kernel}) must be odd.")
        self.latent = self.variables * self.classes
        self.features = self.latent + self.memory
