"""The names that AMAGO keeps in this module."""

from amago_like.envs.vector.histories import ReturnHistory, SpecialMetricHistory
from amago_like.envs.vector.sequence_wrapper import EnvCreator, SequenceWrapper
from amago_like.envs.wrappers.base import AMAGO_ENV_LOG_PREFIX, AMAGOEnv

__all__ = [
    "AMAGO_ENV_LOG_PREFIX",
    "AMAGOEnv",
    "EnvCreator",
    "ReturnHistory",
    "SequenceWrapper",
    "SpecialMetricHistory",
]
