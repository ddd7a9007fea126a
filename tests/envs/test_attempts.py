import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from amago_like.envs import AMAGO_ENV_LOG_PREFIX, AMAGOEnv, SequenceWrapper
from amago_like.envs.attempts import KAttempts
from amago_like.envs.builtin.mazerunner import MazeRunnerGymEnv
from amago_like.errors import ConfigError
from tests.probes import Counter


class TwoGuesses(gym.Env):
    """Guess a hidden digit twice. The observation is the step count and some noise."""

    observation_space = spaces.Box(0, 2, (2,))
    action_space = spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.digit = (options or {}).get("digit", int(self.np_random.integers(10)))
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        right = bool(action == self.digit)
        observation = np.array([self.steps, self.np_random.random()], np.float32)
        return observation, float(right), False, self.steps == 2, {"success": right}


def logged(info):
    prefix = f"{AMAGO_ENV_LOG_PREFIX} "
    return {key.removeprefix(prefix): value for key, value in info.items() if prefix in key}


def test_a_task_lasts_k_attempts_and_the_next_one_differs():
    def digits(seed):
        env, tasks = KAttempts(TwoGuesses(), 3), []
        env.reset(seed=seed)
        for _ in range(8):
            digit = env.unwrapped.digit
            steps = [env.step(digit) for _ in range(6)]
            assert [step[1:4] for step in steps] == 5 * [(1, False, False)] + [(1, True, False)]
            tasks.append(digit)
            env.reset()
        return tasks

    assert digits(0) == digits(0) != digits(1)
    assert len(set(digits(0))) > 2


def test_progress_and_metrics_by_hand():
    env = KAttempts(TwoGuesses(), 2)
    assert env.reset(options={"digit": 7})[0]["attempt"].tolist() == [1, 0]
    steps = [env.step(guess) for guess in (7, 0, 0, 0)]
    assert [step[0]["attempt"].tolist() for step in steps] == [[0, 0], [1, 0.5], [0, 0.5], [0, 1]]
    assert [step[0]["observation"][0] for step in steps] == [1, 0, 1, 2]
    assert [logged(step[4]) for step in steps] == [
        {},
        {"Attempt 0 Return": 1, "Attempt 0 Success": True},
        {},
        {"Attempt 1 Return": 0, "Attempt 1 Success": False},
    ]


def test_a_reset_step_shows_the_last_observation_and_ignores_its_action():
    env = KAttempts(TwoGuesses(), 2, reset_step=True)
    env.reset(options={"digit": 7})
    steps = [env.step(7) for _ in range(5)]
    assert [step[0]["observation"][0] for step in steps] == [1, 2, 0, 1, 2]
    assert [step[0]["attempt"][0] for step in steps] == [0, 0, 1, 0, 0]
    assert [step[1] for step in steps] == [1, 1, 0, 1, 1]
    assert [step[2] for step in steps] == 4 * [False] + [True]


@pytest.mark.parametrize("repeat_noise", [False, True])
def test_noise_is_fresh_in_each_attempt_unless_asked(repeat_noise):
    env = KAttempts(TwoGuesses(), 2, repeat_noise=repeat_noise)
    env.reset(seed=0)
    noise = [env.step(0)[0]["observation"][1] for _ in range(3)]
    assert (noise[0] == noise[2]) == repeat_noise


def test_an_id_with_a_step_limit_and_a_rule_for_success_is_logged_by_the_trainer():
    def metrics(**settings):
        env = SequenceWrapper(KAttempts("CartPole-v1", 2, 3, **settings), None)
        env.reset(seed=0)
        for _ in range(6):
            env.step([0])
        assert env.return_history.data == {"CartPole-v1": [6]}
        return env.special_history.data["CartPole-v1"]

    assert metrics() == {"Attempt 0 Return": [3], "Attempt 1 Return": [3]}
    assert metrics(success=lambda reward, info: reward > 0)["Attempt 1 Success"] == [1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", [TwoGuesses, MazeRunnerGymEnv])
def test_passes_the_checker(make):
    check_env(KAttempts(make(), 2))


def test_a_dictionary_keeps_its_keys():
    observation, _ = KAttempts(MazeRunnerGymEnv()).reset()
    assert set(observation) == {"obs", "goals", "achieved", "attempt"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: KAttempts(TwoGuesses(), 0), "k_episodes"),
        (lambda: KAttempts(TwoGuesses), "plain Gymnasium env"),
        (lambda: KAttempts(AMAGOEnv(TwoGuesses())), "plain Gymnasium env"),
        (lambda: KAttempts(KAttempts(TwoGuesses())), "'attempt'"),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_task_that_is_drawn_from_a_global_generator_is_repeated_too():
    class Global(Counter):
        def reset(self, *, seed=None, options=None):
            self.tag = np.random.randint(10**6)
            return super().reset(seed=seed)

    env = KAttempts(Global(lengths=(1,)), k_episodes=3)
    tags = [env.reset(seed=0)[0], env.step(0)[0], env.step(0)[0], env.reset()[0]]
    first, second, third, next_task = (one["observation"][0] for one in tags)
    assert first == second == third != next_task
