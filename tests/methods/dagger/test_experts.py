"""Experts that are functions or methods, and not subclasses of `Oracle`."""

import functools
import threading

import gymnasium as gym
import numpy as np
import pytest

from amago_like.envs.oracle import make_oracle
from amago_like.errors import ConfigError, EnvError
from amago_like.loading import read_trajectories
from amago_like.methods.dagger import DAgger
from amago_like.methods.dagger.labelling import OracleLabelWrapper
from amago_like.settings.config_files import bind
from tests.methods.dagger.test_labelling import one_level
from tests.methods.presets import DAGGER
from tests.probes import Corridor, GoRight
from tests.support import metric_rows


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=30)


class Alternate:
    def __init__(self):
        self.reset()

    def reset(self):
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return self.steps % 2

    __call__ = act


class Knowing(Corridor):
    def advise(self):
        return self.left % 2


@pytest.mark.parametrize("labels", ["episodes", "states"])
def test_a_function_teaches_a_task_that_has_no_winning_end(experiment, labels):
    bind("DAgger.oracle_type", balance)
    others = [line for line in DAGGER if "oracle_type" not in line]
    run = experiment(*others, f"DAgger.labels = '{labels}'", make_train_env=cartpole, epochs=1)
    run.learn()
    shown = read_trajectories(run.folder.path / "buffer" / "protected")
    assert [len(one) for one in shown] == [30, 30, 30]
    for one in shown:
        wanted = [balance(observation) for observation in one.obs["observation"][:-1]]
        assert one.extras["label"].argmax(1).tolist() == wanted
    assert run.outcome["gradient_steps"] > 0
    assert metric_rows(run.folder.path, "dagger/Episodes")


def test_a_functions_episode_is_kept_where_the_learner_earned_less_or_was_slow():
    fell, _ = one_level(lambda _: 0, balance, env=cartpole)
    assert (fell.won, fell.wanted, len(fell.trajectory)) == (False, True, 30)
    equal, length = one_level(lambda _: 1, lambda _: 1)
    assert equal.won and not equal.wanted
    slow, _ = one_level(lambda step: int(step >= length), lambda _: 1)
    assert slow.won and slow.wanted
    assert one_level(lambda _: 1, lambda _: None)[0].trajectory is None


@pytest.mark.parametrize(
    "expert", [Alternate().act, Alternate(), functools.partial(Alternate().act)]
)
def test_an_object_that_remembers_is_copied_for_each_env_and_reset_for_each_episode(expert):
    settings = DAgger(expert, labels="states")
    envs = [OracleLabelWrapper([functools.partial(Corridor, 3)], settings) for _ in range(2)]
    for _ in range(2):
        for env in envs:
            env.reset(seed=0)
        for env in envs * 3:
            env.step(np.array([[0]]))
        for env in envs:
            (result,) = env.take_results()
            assert result.trajectory.extras["label"].argmax(1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("method", [Knowing.advise, Knowing().advise])
def test_a_method_of_the_env_reads_the_env_that_is_labelled(method):
    env = Knowing()
    oracle = make_oracle(method, env)
    for env.left in (3, 4):
        assert oracle.act(None) == env.left % 2


def test_a_partial_of_an_oracle_is_still_built_and_mistakes_are_named():
    assert isinstance(make_oracle(functools.partial(GoRight), Corridor()), GoRight)
    with pytest.raises(ConfigError, match=r"no subclass of Oracle.*Alternate\(\).act"):
        make_oracle(Alternate, Corridor())
    with pytest.raises(ConfigError, match="Knowing.advise would read another env"):
        make_oracle(Knowing().advise, Corridor())
    locked = Alternate()
    locked.lock = threading.Lock()
    with pytest.raises(ConfigError, match="Alternate.act .* cannot be copied"):
        make_oracle(locked.act, Corridor())
    with pytest.raises(EnvError, match="<lambda> gave 7, which is not in"):
        one_level(lambda _: 0, lambda _: 7)
