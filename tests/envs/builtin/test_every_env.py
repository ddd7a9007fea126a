"""What holds for all the envs that need no optional package."""

import pickle
import subprocess
import sys
from functools import partial

import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from amago_like.envs import SequenceWrapper
from amago_like.envs.builtin.fog_maze import FogMaze
from amago_like.envs.builtin.mazerunner import MazeRunnerGymEnv
from amago_like.envs.builtin.recall import SymbolRecall
from amago_like.envs.builtin.tmaze import TMazeAltActive, TMazeAltPassive
from amago_like.envs.builtin.toy_gym import MetaFrozenLake, RoomKeyDoor
from amago_like.envs.builtin.two_rooms import TwoRooms

every_env = pytest.mark.parametrize(
    "make",
    [
        partial(MetaFrozenLake, 4, 2),
        partial(MetaFrozenLake, 3, 2, hard_mode=True, recover_mode=True, slip_chance=0.1),
        partial(RoomKeyDoor, meta_rollout_horizon=60),
        partial(RoomKeyDoor, dark=False, meta_rollout_horizon=60, randomize_actions=True),
        TMazeAltPassive,
        TMazeAltActive,
        SymbolRecall,
        partial(FogMaze, 7),
        TwoRooms,
        partial(MazeRunnerGymEnv, time_limit=40, randomized_action_space=True),
    ],
)


def play(env, seed):
    env.action_space.seed(0)
    seen = [env.reset(seed=seed)]
    for _ in range(200):
        seen.append(env.step(env.action_space.sample()))
        assert seen[-1][0] in env.observation_space
        if seen[-1][2]:
            seen.append(env.reset())
    return tuple(seen)


@every_env
@pytest.mark.filterwarnings("ignore:.*not having a spec")
@pytest.mark.filterwarnings("error::UserWarning:gymnasium.utils.passive_env_checker")
def test_passes_the_checker(make):
    check_env(make())


@every_env
def test_the_seed_decides_everything(make):
    assert data_equivalence(play(make(), 1), play(pickle.loads(pickle.dumps(make())), 1), True)
    assert not data_equivalence(play(make(), 1), play(make(), 2), True)


@every_env
def test_the_trainer_scores_its_episodes(make):
    env = SequenceWrapper(make(), None)
    env.reset(seed=0)
    for _ in range(60):
        env.step([0] * env.action_codec.width)
    assert env.return_history.data[env.env_name]


def test_importing_registers_the_envs_and_needs_no_optional_package():
    script = """
import sys, gin, amago_like.envs.builtin
for name in ("MetaFrozenLake", "RoomKeyDoor", "TMazeAltActive", "MazeRunnerAMAGOEnv"):
    gin.get_configurable(name)()
optional = {"ale_py", "gymnax", "jax", "metaworld", "minigrid", "minihack", "mujoco", "popgym"}
print(*(optional | {"av", "gym_pusht", "matplotlib", "transformers"}) & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
