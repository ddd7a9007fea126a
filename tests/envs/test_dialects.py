"""Envs that bend Gymnasium's rules."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from amago_like import export_policy, load_config, load_policy
from amago_like.envs import AMAGOEnv, KAttempts, SequenceWrapper
from amago_like.errors import ConfigError, EnvError
from amago_like.loading import DemonstrationWriter
from amago_like.runs.evaluation import evaluate_policy
from amago_like.spaces import ObservationCodec, action_codec
from tests.probes import Counter, Noise
from tests.support import stored

LARGEST = np.finfo(np.float32).max


class Old(gym.Env):
    observation_space = spaces.Tuple([spaces.Discrete(1000), spaces.Discrete(4)])
    action_space = spaces.Discrete(2)

    def reset(self):
        self.level, self.t = int(self.np_random.integers(1000)), 0
        return self.level, 0

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": self.level % 2 == 1}
        return (self.level, self.t), 1.0, self.t == 3, info


class NoOptions(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


def test_the_old_api_trains_and_its_time_limit_truncates(experiment):
    run = experiment(make_train_env=Old, epochs=1)
    run.learn()
    episodes = [one for one in stored(run.folder.path) if len(one) == 3]
    endings = {(one.obs["0"][0] % 2, one.terminated, one.truncated) for one in episodes}
    assert endings == {(0, True, False), (1, False, True)}


@pytest.mark.parametrize(
    "make", [Old, NoOptions, lambda: gym.wrappers.TimeLimit(Old(), 9), lambda: KAttempts(Old())]
)
def test_an_old_reset_is_seeded_even_behind_wrappers(make):
    first, again = (AMAGOEnv(make()) for _ in range(2))
    np.testing.assert_equal(first.reset(seed=1)[0].obs, again.reset(seed=1)[0].obs)
    assert first.step([0])[1] == 1


@pytest.mark.extras
def test_the_old_packages_spaces_and_wrappers_are_converted():
    old = pytest.importorskip("gym")

    class Plain(old.Env):
        observation_space = old.spaces.Dict(
            x=old.spaces.Box(0, 255, (1,), np.uint8), y=old.spaces.MultiBinary(1)
        )
        action_space = old.spaces.Tuple([old.spaces.Discrete(2), old.spaces.MultiDiscrete([2])])

        def seed(self, seed):
            self.x = seed

        def reset(self):
            return {"x": [self.x], "y": [1]}

        def step(self, action):
            return self.reset(), 2, True, {}

    env = AMAGOEnv(old.Wrapper(Plain()))
    assert env.reset(seed=7)[0].obs["x"] == 7 and env.step([0, 1])[1:3] == (2, True)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ((np.ones(2), False, False, {}), r"array\(\[1., 1.\]\) as reward"),
        (({"a": 1}, False, False, {}), "as reward"),
        ((None, False, False, {}), "None as reward"),
        ((1.0, {"a": False}, False, {}), "as terminated"),
        ((1.0, False, False, [{}]), "a list as info"),
        ((1.0, False), "3 values"),
    ],
)
def test_a_step_that_cannot_be_learned_from_gets_one_line(rest, message):
    class Odd(Counter):
        def step(self, action):
            return self.observe(), *rest

    (env := SequenceWrapper(Odd(), None)).reset()
    with pytest.raises(ConfigError, match=f"^step.. of Odd .*{message}.*$"):
        env.step([0])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.uint8, 0.7), (np.uint8, 300), (np.uint8, -1.0), (np.int64, np.nan), (np.float32, 1e39)],
)
def test_a_value_that_the_dtype_would_change_is_named(dtype, value):
    codec = ObservationCodec(spaces.Dict(x=spaces.Box(0, 9, (2,), dtype)))
    with pytest.raises(EnvError) as caught:
        codec.encode({"x": [1, value]})
    assert f"'x' has the value {value}," in str(caught.value)


def test_exact_values_of_another_dtype_are_kept_and_others_on_request():
    space = spaces.Dict(x=spaces.Box(0, 255, (), np.uint8), y=spaces.Box(0, 1, ()))
    assert ObservationCodec(space).encode({"x": 255.0, "y": 0.1}) == {
        "x": 255,
        "y": np.float32(0.1),
    }

    class Grey(Counter):
        observation_space = spaces.Box(0, 255, (3,), np.uint8)

    assert AMAGOEnv(Grey(tag=7.5), lossy_casts=True).reset()[0].obs["observation"][0, 0] == 7


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (-np.inf, np.inf, np.float32, (-10, 10)),
        (-LARGEST, LARGEST, np.float32, (-10, 10)),
        (-50, np.inf, np.float64, (-50, 10)),
        (-np.inf, -50, np.float32, (-60, -50)),
        (0, np.inf, np.int64, (0, 10)),
    ],
)
def test_a_limit_fills_in_missing_bounds(low, high, dtype, expected):
    load_config(bindings=["ActionRange.limit = 10"])
    codec = action_codec(spaces.Tuple([spaces.Box(low, high, (), dtype)]))
    assert tuple(codec.to_env(np.float32([[-1], [1]]))[0]) == expected


def test_the_range_stays_with_the_policy(experiment, tmp_path, recwarn):
    def make():
        return Noise(action_space=spaces.Dict(push=spaces.Box(-np.inf, np.inf, (1,))))

    run = experiment("ActionRange.limit = 3", make_train_env=make, epochs=1)
    run.learn()
    export_policy(run.folder.path, tmp_path / "export")
    assert evaluate_policy(tmp_path / "export", env=make, episodes=1)["episodes"] == 1
    assert load_policy(tmp_path / "export").action_space["push"] == spaces.Box(-3, 3, (1,))
    assert not [one for one in recwarn if "Actions in" in str(one.message)]


def test_demonstrations_are_scaled_by_the_same_range(tmp_path):
    load_config(bindings=["ActionRange.limit = 4"])
    with DemonstrationWriter(tmp_path, spaces.Discrete(2), spaces.Box(-np.inf, np.inf)) as writer:
        with pytest.raises(ConfigError, match=r"outside Box\(-4.0, 4.0"):
            writer.add([0, 1], [[5.0]], [0], terminated=True)
        writer.add([0, 1], [[4.0]], [0], terminated=True)


def test_a_vector_env_without_shared_memory_gains_no_step(experiment):
    def make():
        return AsyncVectorEnv([lambda: Counter(lengths=(3,))] * 2, shared_memory=False)

    options = {"env_mode": "already_vectorized", "val_interval": None}
    run = experiment(make_train_env=make, train_timesteps_per_epoch=7, **options)
    run.collect_new_training_data()
    run.train_envs.reset()  # just as the episodes have ended
    run.collect_new_training_data()
    run.flush_trajectories()
    assert {tuple(one.rews[:, 0]) for one in stored(run.folder.path) if one.terminated} == {
        (1, 2, 3)
    }
