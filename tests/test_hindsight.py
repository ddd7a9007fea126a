import random

import numpy as np
import pytest

from amago_like.envs.builtin.mazerunner import MazeRunnerGymEnv
from amago_like.errors import ConfigError
from amago_like.hindsight import FrozenTraj, InstructionRelabeler
from amago_like.trajectory import Trajectory, build_rl2s


def walk(places, goals, keys=("goals", "achieved")):
    """An episode on a line, as an env would record it."""
    remaining, rewards = [np.array(goals)], []
    for place in places[1:]:
        remaining.append(remaining[-1].copy())
        turn = int((remaining[-1] == -1).sum())
        rewards.append(float(place == goals[turn]))
        if rewards[-1]:
            remaining[-1][turn] = -1
    arrays = (np.stack(remaining)[..., None], np.array(places)[:, None, None])
    rl2s = build_rl2s(np.array(rewards), np.arange(len(rewards))[:, None])
    return FrozenTraj.copy_of(Trajectory(dict(zip(keys, arrays, strict=True)), rl2s))


def test_all_merges_new_goals_with_reached_ones_and_ends_there():
    traj = InstructionRelabeler("all")(walk([0, 1, 2, 3, 4], goals=[2, 8, 9]))
    assert list(traj.obs) == ["goals"]
    assert traj.obs["goals"][..., 0].tolist() == [[1, 2, 3], [-1, 2, 3], [-1, -1, 3], [-1, -1, -1]]
    assert traj.rl2s.tolist() == [[0, 0], [1, 0], [1, 1], [1, 2]]
    assert traj.rews.tolist() == [[1], [1], [1]]
    assert traj.dones.tolist() == [[False], [False], [True]]
    assert traj.time_idxs.tolist() == [[0], [1], [2], [3]]


def test_a_goal_pays_at_its_first_visit():
    for seed in range(8):
        random.seed(seed)
        traj = InstructionRelabeler("all", goal_reward=2)(walk([0, 5, 5, 5, 6], goals=[9]))
        assert traj.rews.tolist() == [[2]]


def test_too_short_an_episode_keeps_the_rest_of_its_goals_and_goes_on():
    relabeler = InstructionRelabeler("all", goals_key="want", achieved_key="at")
    traj = relabeler(walk([0, 1, 2], goals=[7, 8, 9], keys=("want", "at")))
    assert traj.obs["want"][..., 0].tolist() == [[1, 7, 8], [-1, 7, 8], [-1, 7, 8]]
    assert traj.rews.tolist() == [[1], [0]] and not traj.dones.any()


def test_goals_reached_before_a_file_starts_stay_reached():
    traj = InstructionRelabeler("all")(walk([0, 1, 2], goals=[-1, 9]))
    assert traj.obs["goals"][..., 0].tolist() == [[-1, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("strategy", "returns"), [("none", {1}), ("some", {1, 2, 3}), ("all", {3})]
)
def test_strategies(strategy, returns):
    random.seed(0)
    samples = [InstructionRelabeler(strategy)(walk(range(8), [3, 20, 30])) for _ in range(30)]
    assert {traj.rews.sum() for traj in samples} == returns
    assert all("achieved" not in traj.obs for traj in samples)


def test_mazerunner_would_have_given_the_relabeled_episode():
    def play(actions, goals=None):
        env = MazeRunnerGymEnv(7, 3, 40, False)
        first, _ = env.reset(seed=0)
        if goals is not None:
            env.goals = [tuple(goal) for goal in goals.tolist()]
        return first, [env.step(action) for action in actions]

    actions = np.random.default_rng(0).integers(4, size=30)
    first, steps = play(actions)
    obs = {key: np.stack([first[key], *(step[0][key] for step in steps)]) for key in first}
    rl2s = build_rl2s(np.array([step[1] for step in steps]), np.eye(5)[actions])
    for seed in range(10):
        random.seed(seed)
        traj = InstructionRelabeler("some")(FrozenTraj.copy_of(Trajectory(obs, rl2s)))
        _, replayed = play(actions[: len(traj)], traj.obs["goals"][0])
        assert traj.rews[:, 0].tolist() == [step[1] for step in replayed]
        assert traj.dones[:, 0].tolist() == [step[2] for step in replayed]


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="'some', 'all', 'none'"):
        InstructionRelabeler("most")
    with pytest.raises(ConfigError, match="needs the observation 'targets'"):
        InstructionRelabeler(goals_key="targets")(walk([0, 1], [2]))
