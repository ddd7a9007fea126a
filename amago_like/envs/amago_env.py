"""The names that AMAGO keeps in this module."""

from amago_like.envs.histories import ReturnHistory, SpecialMetricHistory
from amago_like.envs.sequence_wrapper import EnvCreator, SequenceWrapper
from amago_like.envs.wrapper import AMAGO_ENV_LOG_PREFIX, AMAGOEnv

__all__ = [
    "AMAGO_ENV_LOG_PREFIX",
    "AMAGOEnv",
    "EnvCreator",
    "ReturnHistory",
    "SequenceWrapper",
    "SpecialMetricHistory",
]
