"""Fits a run's datasets to its envs and its agent, as the run starts."""

from contextlib import ExitStack
from dataclasses import replace

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint, read_description
from amago_like.agent.transplant import describe_differences
from amago_like.engine.run.claim import FolderClaim
from amago_like.engine.run.setup import RunSetup
from amago_like.envs import EnvPool
from amago_like.envs.goals import has_goals, open_judge
from amago_like.envs.makers import listed
from amago_like.envs.vector.group import EnvShape
from amago_like.errors import ConfigError
from amago_like.loading import DiskTrajDataset
from amago_like.loading.importers.adoption import adopt_episodes, labels_of


def load_data(run: RunSetup, envs: EnvPool, claim: FolderClaim) -> None:
    """Add the episodes of `data_from` to the replay, and tell the datasets the env's spaces."""
    source = run.data_from
    if run.resume and run.make_train_env is not None:
        run.ranks.on_main(lambda: _require_spaces_of_logs(run, envs.shape))
    if source is not None and not run.process_role.follows:
        run.ranks.on_main(claim.take)  # since the data replaces what is there
        spaces = envs.shape.observation_space, envs.shape.action_space
        # This refuses logs with other words, before they replace the run's copies.
        labels_of(source, run.folder.path, run.resume, run.has_env)
        share = 0.0 if run.has_env else run.held_out_share
        run.ranks.on_main(lambda: adopt_episodes(source, *spaces, run.data, run.has_env, share))
    for dataset in run.datasets:
        dataset.expect_actions(envs.shape.action_space)
        dataset.expect_spaces(envs.rl2_space)


def _require_spaces_of_logs(run: RunSetup, shape: EnvShape) -> None:
    """Refuse to resume a run that had only logs in an env that would scramble what it learned."""
    path = run.folder.blueprint
    if not (path.is_file() and read_description(path).get("bounds_from_logs")):
        return
    logged = Blueprint.read(path)
    spaces = {"observation_space": shape.observation_space, "action_space": shape.action_space}
    difference = next(describe_differences(logged, replace(logged, **spaces)), None)  # type: ignore[arg-type]
    if difference:
        raise ConfigError(
            f"This run has learned the spaces of its logs, and the env's differ: {difference}. "
            "Start a new run with both --data and --env."
        )


def prepare_sampling(run: RunSetup, agent: BaseAgent, envs: EnvPool, cleanup: ExitStack) -> None:
    """Give the datasets what they need to draw batches for this agent on this device."""
    data = run.data
    for dataset in run.datasets:
        dataset.expect_agent(agent)
    learns_goals = run.learns and has_goals(envs.single_observation_space)
    if learns_goals and isinstance(data, DiskTrajDataset) and data.hindsight_share:
        maker = listed(run.train_makers, "make_train_env")[0]
        data.goal_env = open_judge(maker, cleanup)
    run.speedups.prepare_data(data, run.DEVICE)
