"""Envs: wrapping, exploring, stepping many at once, and recording."""

from amago_like.envs import amago_env, builtin, env_utils, exploration
from amago_like.envs.attempts import KAttempts
from amago_like.envs.oracle import Oracle
from amago_like.envs.vector.histories import ReturnHistory, SpecialMetricHistory
from amago_like.envs.vector.pool import EnvPool
from amago_like.envs.vector.sequence_wrapper import EnvCreator, SequenceWrapper
from amago_like.envs.vector.workers import WorkerProcesses
from amago_like.envs.wrappers.base import AMAGO_ENV_LOG_PREFIX, AMAGOEnv

__all__ = [
    "AMAGO_ENV_LOG_PREFIX",
    "AMAGOEnv",
    "EnvCreator",
    "EnvPool",
    "KAttempts",
    "Oracle",
    "ReturnHistory",
    "SequenceWrapper",
    "SpecialMetricHistory",
    "WorkerProcesses",
    "amago_env",
    "builtin",
    "env_utils",
    "exploration",
]
