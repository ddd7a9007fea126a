"""Trajectory files, datasets and batches."""

from amago_like.loading.batch import Batch, RLData, RLData_pad_collate
from amago_like.loading.datasets.base import BatchSize, DoNothingDataset, RLDataset
from amago_like.loading.datasets.disk import DiskTrajDataset
from amago_like.loading.datasets.mixture import MixtureOfDatasets
from amago_like.loading.datasets.stream import StreamDataset
from amago_like.loading.formats import get_path_to_trajs, load_traj_from_disk, read_trajectories
from amago_like.loading.importers.demonstrations import DemonstrationWriter
from amago_like.loading.importers.minari import MinariDataset, export_to_minari
from amago_like.loading.lerobot import LeRobotDataset, LeRobotReader
from amago_like.loading.replay.writer import TrajectoryWriter
from amago_like.nets.layers.packing import MAGIC_PAD_VAL

__all__ = [
    "MAGIC_PAD_VAL",
    "Batch",
    "BatchSize",
    "DemonstrationWriter",
    "DiskTrajDataset",
    "DoNothingDataset",
    "LeRobotDataset",
    "LeRobotReader",
    "MinariDataset",
    "MixtureOfDatasets",
    "RLData",
    "RLDataset",
    "RLData_pad_collate",
    "StreamDataset",
    "TrajectoryWriter",
    "export_to_minari",
    "get_path_to_trajs",
    "load_traj_from_disk",
    "read_trajectories",
]
