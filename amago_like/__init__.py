"""A trainer for reinforcement learning agents that need memory."""

from amago_like import (
    agent,
    cli_utils,
    cluster,
    engine,
    envs,
    hindsight,
    loading,
    methods,
    nets,
    utils,
)
from amago_like.agent import Agent
from amago_like.envs.exploration import ExplorationWrapper
from amago_like.experiment import Experiment
from amago_like.nets import TrajEncoder, TstepEncoder
from amago_like.policy import Policy, export_policy, load_policy
from amago_like.registry import (
    get_agent_cls,
    get_exploration_cls,
    get_traj_encoder_cls,
    get_tstep_encoder_cls,
    list_registered_agents,
    list_registered_explorations,
    list_registered_traj_encoders,
    list_registered_tstep_encoders,
    register_agent,
    register_exploration,
    register_traj_encoder,
    register_tstep_encoder,
)
from amago_like.settings.config_files import load_config
from amago_like.version import __version__

__all__ = [
    "Agent",
    "Experiment",
    "ExplorationWrapper",
    "Policy",
    "TrajEncoder",
    "TstepEncoder",
    "__version__",
    "agent",
    "cli_utils",
    "cluster",
    "engine",
    "envs",
    "export_policy",
    "get_agent_cls",
    "get_exploration_cls",
    "get_traj_encoder_cls",
    "get_tstep_encoder_cls",
    "hindsight",
    "list_registered_agents",
    "list_registered_explorations",
    "list_registered_traj_encoders",
    "list_registered_tstep_encoders",
    "load_config",
    "load_policy",
    "loading",
    "methods",
    "nets",
    "register_agent",
    "register_exploration",
    "register_traj_encoder",
    "register_tstep_encoder",
    "utils",
]
