import gin
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from numpy.lib.stride_tricks import sliding_window_view

from amago_like import ExplorationWrapper
from amago_like.contract import EXPLORER_ACTION
from amago_like.envs import AMAGOEnv
from amago_like.envs.exploration import (
    BilevelEpsilonGreedy,
    EpsilonGreedy,
    HeldEpsilonGreedy,
    QuietEpsilonGreedy,
)
from amago_like.errors import ConfigError
from tests.probes import Counter, Noise
from tests.support import stored

WRAPPERS = {
    "egreedy": lambda env, eps: EpsilonGreedy(env, eps, eps, randomize_eps=False),
    "bilevel": lambda env, eps: BilevelEpsilonGreedy(env, 5, *[eps] * 4, randomize_eps=False),
}


def hundred_envs(action_space):
    return AMAGOEnv(SyncVectorEnv([lambda: Noise(action_space=action_space)] * 100))


def draws(wrapper):
    wrapper.reset(seed=0)
    codec = wrapper.action_codec
    zeros = np.zeros((100, codec.width), codec.dtype)
    return np.concatenate([wrapper.action(zeros) for _ in range(100)])


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("eps", [0, 0.1, 1])
@pytest.mark.parametrize(
    ("space", "choices"),
    [(spaces.Discrete(4), 4), (spaces.MultiDiscrete([2, 3]), 6), (spaces.MultiBinary(3), 8)],
)
def test_actions_are_replaced_at_the_rate_epsilon(name, eps, space, choices):
    changed = draws(WRAPPERS[name](hundred_envs(space), eps)).any(-1).mean()
    assert changed == pytest.approx(eps * (1 - 1 / choices), abs=0.015 if eps else 0)


@pytest.mark.parametrize("name", WRAPPERS)
def test_continuous_noise_has_deviation_epsilon_and_stays_in_bounds(name):
    envs = hundred_envs(spaces.Box(-1, 1, (2,)))
    assert draws(WRAPPERS[name](envs, 0.1)).std() == pytest.approx(0.1, rel=0.03)
    assert abs(draws(WRAPPERS[name](envs, 1))).max() == 1


def test_epsilon_anneals_over_training_and_within_an_episode_then_holds():
    wrapper = BilevelEpsilonGreedy(AMAGOEnv(Counter()), 10, 1, 0.2, 0.6, 0, 100, False)
    for steps, time, eps in [(0, 0, 1), (50, 0, 0.6), (50, 5, 0.45), (50, 99, 0.3), (999, 0, 0.2)]:
        wrapper.global_step = steps
        assert wrapper.current_eps(np.array([time])) == pytest.approx([eps])


def test_each_episode_draws_its_own_multiplier():
    wrapper = EpsilonGreedy(AMAGOEnv(SyncVectorEnv([lambda: Counter((1,)), lambda: Counter((9,))])))
    wrapper.reset(seed=0)
    before = wrapper.global_multiplier.copy()
    wrapper.step(np.zeros((2, 1), int))
    assert (wrapper.global_multiplier != before).tolist() == [True, False]


class CountsUp(ExplorationWrapper):
    def add_exploration_noise(self, action, local_step):
        return local_step[:, None] % 3


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_users_wrapper_sets_what_is_stored_and_stays_out_of_validation(experiment, mode):
    run = experiment(exploration_wrapper_type=CountsUp, env_mode=mode)
    run.learn()
    for trajectory in stored(run.folder.path):
        assert (trajectory.actions.argmax(-1) == np.arange(len(trajectory)) % 3).all()
    assert run.train_envs.call("global_step") == [75] * 4


def test_a_quiet_stretch_shares_its_mistakes_among_its_steps():
    wrapper = QuietEpsilonGreedy(hundred_envs(spaces.Discrete(4)), 10, 60, quiet_mistakes=2)
    eps = wrapper.current_eps(np.arange(100))
    assert eps[:10].tolist() == [1] * 10 and eps[60:].tolist() == [1] * 40
    assert eps[10:60] == pytest.approx([2 / 50] * 50)
    with pytest.raises(ConfigError, match="quiet_until must be above"):
        QuietEpsilonGreedy(hundred_envs(spaces.Discrete(4)), 10, 10)


class Pays(Counter):
    """Episodes of one step, and `share` of them pay 1."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, float(self.np_random.random() < self.share), True, False, {}


@pytest.mark.parametrize(("paid", "share"), [(0, 1), (0.8, 0.25)])
def test_the_explorer_gets_more_envs_while_reward_is_rare(experiment, paid, share):
    run = experiment(
        *("EpsilonGreedy.eps_start = 0", "EpsilonGreedy.eps_end = 0"),
        "HeldEpsilonGreedy.explorer_eps = 0",
        make_train_env=lambda: Pays(paid),
        exploration_wrapper_type=HeldEpsilonGreedy,
        parallel_actors=32,
    )
    envs = run.train_envs
    explorers_action = envs.action_codec.to_stored(np.ones((32, 1), int))
    explored = np.zeros(32)
    for _ in range(40):
        envs.step(np.zeros((32, 1), int), {EXPLORER_ACTION: explorers_action})
        explored += envs.arrays.actions[:, 0] / 40
    assert (explored > 0.2).mean() == share
    assert explored[:8].mean() == pytest.approx(2 / 3, abs=0.1)  # the share of first turns
    assert not any(trajectory.extras for trajectory in envs.finished)


@pytest.mark.parametrize(("longest", "repeats"), [(1, False), (100, True)])
def test_half_of_the_envs_hold_their_random_actions(longest, repeats):
    gin.bind_parameter("EpsilonGreedy.randomize_eps", False)
    gin.bind_parameter("EpsilonGreedy.eps_end", 1)
    wrapper = HeldEpsilonGreedy(hundred_envs(spaces.Box(-1, 1, (1,))), longest)
    actions = draws(wrapper).reshape(100, 100)
    same = (actions[1:] == actions[:-1]) & (np.abs(actions[1:]) < 1)
    assert not same[:, 1::2].any()
    assert (same[:, ::2].mean() > 0.3) == repeats


class PaysAsItGoes(Pays):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, False, {}


@pytest.mark.parametrize(("paid", "long_holds"), [(0, True), (0.5, False)])
def test_with_an_explorer_holds_are_long_only_while_few_steps_pay(experiment, paid, long_holds):
    run = experiment(
        *("EpsilonGreedy.eps_end = 1", "EpsilonGreedy.randomize_eps = False"),
        make_train_env=lambda: PaysAsItGoes(paid),
        exploration_wrapper_type=HeldEpsilonGreedy,
        parallel_actors=8,
    )
    envs, zeros, taken = run.train_envs, np.zeros((8, 1), int), []
    for _ in range(400):
        envs.step(zeros, {EXPLORER_ACTION: envs.action_codec.to_stored(zeros)})
        taken.append(envs.arrays.actions[:, 0].copy())
    repeats = np.diff(taken[100:], axis=0) == 0
    assert repeats[:, ::2].mean() > repeats[:, 1::2].mean() + 0.1
    assert sliding_window_view(repeats, 30, axis=0).all(-1).any() == long_holds
