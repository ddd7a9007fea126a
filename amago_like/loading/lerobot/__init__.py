"""Robot data in LeRobot's formats 2 and 3 (Cadene et al., 2024), read without that package."""

from amago_like.loading.lerobot.dataset import LeRobotDataset
from amago_like.loading.lerobot.reader import LeRobotReader

__all__ = ["LeRobotDataset", "LeRobotReader"]
