"""Trajectory files, datasets and batches."""

from amago_like.loading.batch import Batch, RLData, RLData_pad_collate
from amago_like.loading.dataset import BatchSize, DoNothingDataset, RLDataset
from amago_like.loading.demonstrations import DemonstrationWriter
from amago_like.loading.disk import DiskTrajDataset
from amago_like.loading.formats import get_path_to_trajs, load_traj_from_disk, read_trajectories
from amago_like.loading.minari import MinariDataset, export_to_minari
from amago_like.loading.mixture import MixtureOfDatasets
from amago_like.loading.stream import StreamDataset
from amago_like.loading.writer import TrajectoryWriter
from amago_like.nets.packing import MAGIC_PAD_VAL

__all__ = [
    "MAGIC_PAD_VAL",
    "Batch",
    "BatchSize",
    "DemonstrationWriter",
    "DiskTrajDataset",
    "DoNothingDataset",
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
