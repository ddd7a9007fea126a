"""DreamerV3 (Hafner et al., 2025), with R2-Dreamer's decoder-free loss (Morihira et al., 2026)."""

from amago_like.methods.dreamer.agent import DreamerAgent, LatentReplay
from amago_like.methods.dreamer.size import DreamerSize
from amago_like.methods.dreamer.world_model import WorldModel

__all__ = ["DreamerAgent", "DreamerSize", "LatentReplay", "WorldModel"]
