import numpy as np
import pytest

from amago_like.envs import AMAGOEnv, SequenceWrapper
from amago_like.envs.builtin.gymnax_envs import GymnaxCompatibility
from amago_like.errors import ConfigError

pytestmark = pytest.mark.extras


def three_step_cartpole(num_envs):
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    return GymnaxCompatibility(env, num_envs, params.replace(max_steps_in_episode=3))


def test_spaces_are_those_of_one_copy_and_the_seed_decides():
    env = three_step_cartpole(4)
    assert (env.observation_space.shape, env.action_space.n) == ((4,), 2)
    first, other, again = (env.reset(seed=seed)[0] for seed in (0, 1, 0))
    assert type(first) is np.ndarray and len(np.unique(first, axis=0)) == 4
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_time_limit_is_recorded_with_its_true_last_observation(num_envs, tmp_path):
    batched = AMAGOEnv(three_step_cartpole(num_envs), "cart", batched_envs=num_envs)
    env = SequenceWrapper(batched, tmp_path)
    env.reset(seed=0)
    for _ in range(3):
        observations, _, terminated, truncated, _ = env.step(np.ones(num_envs, int))
    assert truncated.all() and not terminated.any()
    assert env.return_history.data == {"cart": num_envs * [3]}
    # A cart starts slower than 0.05, and each push adds about 0.195.
    assert np.abs(observations["observation"][:, 1]).max() <= 0.05
    env.save_finished_trajs()
    files = list(tmp_path.rglob("*.npz"))
    assert len(files) == num_envs
    for path in files:
        with np.load(path) as arrays:
            (key,) = (name for name in arrays if "observation" in name)
            assert arrays[key][-1, 1] == pytest.approx(0.585, abs=0.06)


@pytest.mark.parametrize("name", ["Pendulum-v1", "MemoryChain-bsuite", "Breakout-MinAtar"])
def test_ids_with_other_spaces_run(name):
    env = SequenceWrapper(GymnaxCompatibility(name, 2), None)
    env.reset(seed=0)
    for _ in range(8):
        observations = env.step(np.zeros((2, 1)))[0]["observation"]
    assert observations.shape == (2, *env.observation_space["observation"].shape)


def test_bad_envs_are_refused():
    with pytest.raises(ConfigError, match="Did you mean 'CartPole-v1'"):
        GymnaxCompatibility("Cartpole-v0")
    with pytest.raises(ConfigError, match="gymnax env or its id"):
        GymnaxCompatibility(("env", "params"))
