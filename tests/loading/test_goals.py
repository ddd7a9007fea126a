"""Hindsight relabeling, against an env whose rewards and ends are known for every goal."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import train
from amago_like.errors import AmagoWarning
from amago_like.loading import BatchSize

PLACE = spaces.Box(0, 99, (1,))


class Walk(gym.Env):
    """Walks on by one a step from a random place, and falls after 3 to 9. Its goal is never met."""

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE, last=PLACE)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(50)
        self.last = self.place + self.np_random.integers(3, 10)
        return self.observe(), {}

    def observe(self):
        places = {"achieved_goal": self.place, "desired_goal": 99, "last": self.last}
        return {key: np.float32([place]) for key, place in places.items()}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())  # for one goal only, as in many envs

    def step(self, action):
        self.place += 1
        return self.observe(), self.place - 99, self.place == self.last, False, {}


def windows(experiment, env, share):
    run = experiment(
        f"DiskTrajDataset.hindsight_share = {share}", make_train_env=env, max_seq_len=4
    )
    run.collect_new_training_data()
    run.data.on_end_of_collection()
    return run.data.sample_batch(BatchSize(400), seed=0)


def test_a_window_gets_a_later_goal_with_its_rewards_and_ends(experiment):
    batch, beyond_window = windows(experiment, Walk, 0.75), 0
    goals = batch.obs["desired_goal"][:, 0, 0]
    assert (goals != 99).float().mean() == pytest.approx(0.75, abs=0.07)
    for row, length in enumerate(batch.lengths):
        places, goal, last = (
            batch.obs[key][row, : length + 1, 0] for key in Walk.observation_space
        )
        assert (goal == goal[0]).all() and (goal[0] == 99 or places[0] < goal[0] <= last[0])
        assert batch.rews[row, :length, 0].equal(-(places - goal).abs()[1:])
        assert batch.dones[row, :length, 0].equal(((places == goal) | (places == last))[1:])
        shown = -(places - goal).abs() * (batch.time_idxs[row, : length + 1, 0] > 0)
        assert batch.rl2s[row, : length + 1, 0].equal(shown)
        beyond_window += places[-1] < goal[0] < 99
    assert beyond_window > 10


def test_rewards_that_a_wrapper_has_changed_are_left_alone(experiment):
    with pytest.warns(AmagoWarning, match="Goals are not relabeled"):
        batch = windows(experiment, lambda: gym.wrappers.TransformReward(Walk(), abs), 1)
    assert (batch.obs["desired_goal"][:, 0] == 99).all()


class OneAtATime(Walk):
    def __init__(self):
        self.compute_reward = lambda achieved, desired, _: -abs(float((achieved - desired).item()))

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class NeedsInfo(Walk):
    def compute_reward(self, achieved, desired, info):
        return info["crash"]


def test_methods_that_take_one_goal_or_fail_do_not_stop_a_run(experiment):
    with pytest.warns(AmagoWarning, match="keep their ends"):
        assert (windows(experiment, OneAtATime, 1).obs["desired_goal"][:, 0] != 99).all()
    with pytest.warns(AmagoWarning, match="not relabeled.*crash"):
        assert (windows(experiment, NeedsInfo, 1).obs["desired_goal"][:, 0] == 99).all()


def test_an_env_of_which_there_is_one_copy_trains_without_relabeling(experiment):
    copies = [Walk()]
    options = {"parallel_actors": 1, "val_in_train_envs": True, "make_train_env": copies.pop}
    with pytest.warns(AmagoWarning, match="no further copy"):
        run = experiment("DiskTrajDataset.hindsight_share = 1", **options)
    run.learn()
    assert run.progress.updates


class Switches(gym.Env):
    """Set 10 switches as the goal has them, within 10 steps. Random play all but never does."""

    action_space = spaces.Discrete(10)
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 1, (10,)), desired_goal=spaces.Box(0, 1, (10,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.state, self.goal = self.np_random.integers(2, size=(2, 10)).astype(np.float32)
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved, desired, info):
        return 1.0 * self.compute_terminated(achieved, desired, info)

    def step(self, action):
        self.state, self.steps = np.abs(self.state - np.eye(10, dtype="f")[action]), self.steps + 1
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        observation = {"achieved_goal": self.state, "desired_goal": self.goal}
        return observation, float(solved), solved, self.steps == 10, {}


@pytest.mark.extras
@pytest.mark.probe
@pytest.mark.parametrize("relabels", [True, False])
def test_the_default_recipe_learns_goals_only_by_relabeling(relabels, probe_seed, tmp_path):
    settings = {"verbose": False} | ({} if relabels else {"DiskTrajDataset.hindsight_share": 0})
    settings["budget"] = "784 updates"
    run = train(Switches, settings=settings, seed=probe_seed, run_dir=tmp_path)
    assert run.score > 0.8 if relabels else run.score < 0.3
