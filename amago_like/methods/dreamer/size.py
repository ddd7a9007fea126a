"""The widths and depths of Dreamer's networks."""

from typing import Literal

from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

__all__ = ["DreamerSize"]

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
    """A preset, named by its parameter count. Any other argument replaces the preset's value.

    Args:
        memory: The width of the deterministic state, which is cut into `groups` blocks.
        units: The width of every hidden layer.
        variables, classes: The stochastic state is this many one-hots of this many classes.
        conv_depth, kernel: The image networks have 2 to 4 times `conv_depth` channels.
        layers: Of the actor, the critic, and the vector encoder and decoder.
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
    ) -> None:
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
