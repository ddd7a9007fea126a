"""Envs: wrapping, exploring, stepping many at once, and recording."""

from amago_like.envs import exploration
from amago_like.envs.amago_env import AMAGO_ENV_LOG_PREFIX, AMAGOEnv
from amago_like.envs.histories import ReturnHistory, SpecialMetricHistory
from amago_like.envs.pool import EnvPool
from amago_like.envs.sequence_wrapper import EnvCreator, SequenceWrapper
from amago_like.envs.workers import WorkerProcesses

__all__ = [
    "AMAGO_ENV_LOG_PREFIX",
    "AMAGOEnv",
    "EnvCreator",
    "EnvPool",
    "ReturnHistory",
    "SequenceWrapper",
    "SpecialMetricHistory",
    "WorkerProcesses",
    "exploration",
]
