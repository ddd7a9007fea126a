import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like.errors import ConfigError, FormatError
from amago_like.loading import (
    DemonstrationWriter,
    MinariDataset,
    export_to_minari,
    read_trajectories,
)
from amago_like.loading.datasets.base import BatchSize
from amago_like.spaces import ObservationCodec, action_codec

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore::UserWarning:minari")]


@pytest.fixture(autouse=True)
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


class Nested(gym.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        task=spaces.Text(12),
        pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 0.5, self.steps == 3, False, {}


def play(env, seed):
    env.action_space.seed(seed)
    observations, actions, rewards, ended = [env.reset(seed=seed)[0]], [], [], False
    while not ended:
        actions.append(env.action_space.sample())
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        ended = terminated or truncated
    return dict(observations=observations, actions=actions, rewards=rewards, terminated=terminated)  # noqa: C408


def collect(env, episodes=1, **settings):
    import minari

    collector = minari.DataCollector(env, **settings)
    played = [play(collector, seed) for seed in range(episodes)]
    return collector.create_dataset("test/random-v0"), played


def spaces_of(env):
    rl2 = spaces.Box(-np.inf, np.inf, (1 + action_codec(env.action_space).size,))
    return spaces.Dict(obs=ObservationCodec(env.observation_space).space, rl2=rl2)


def load(source, env, max_seq_len=100, **settings):
    dataset = MinariDataset(source, **settings)
    dataset.configure(10, max_seq_len, "none", True)
    dataset.expect_spaces(spaces_of(env))
    return dataset


def test_windows_line_up_with_what_was_played():
    env = gym.make("CartPole-v1")
    _, (played,) = collect(env)
    batch = load("test/random-v0", env, max_seq_len=4).sample_batch(BatchSize(100), seed=0)
    times, last = batch.time_idxs[..., 0].numpy(), len(played["actions"])
    np.testing.assert_equal(
        batch.obs["observation"].numpy(), np.array(played["observations"])[times]
    )
    np.testing.assert_equal(
        batch.actions.argmax(-1).numpy(), np.array(played["actions"])[times[:, :-1]]
    )
    np.testing.assert_equal(batch.dones[..., 0].numpy(), times[:, 1:] == last)
    assert (times.min(), times.max()) == (0, last)


def test_a_bad_episode_is_refused_until_it_is_filtered_out():
    rewards = iter([1, 1, 1, np.nan])
    env = gym.make("CartPole-v1", max_episode_steps=2)
    source, _ = collect(gym.wrappers.TransformReward(env, lambda _: next(rewards)), episodes=2)
    with pytest.raises(FormatError, match="Episode 1: The rewards hold NaN.*filter_episodes"):
        MinariDataset(source)
    sound = source.filter_episodes(lambda episode: np.isfinite(episode.rewards).all())
    assert MinariDataset(sound).get_description().startswith("1 episodes (2 steps)")


def test_box_actions_are_rescaled_and_truncation_is_not_done():
    env = gym.make("Pendulum-v1", max_episode_steps=5)
    source, played = collect(env, episodes=2)
    data = load(source, env, max_episodes=1)[0]
    np.testing.assert_allclose(data.actions, np.array(played[0]["actions"]) / 2, atol=1e-6)
    np.testing.assert_allclose(data.rews[:, 0], played[0]["rewards"], rtol=1e-6)
    assert not data.dones.any()


def test_a_folder_and_a_relabeler(tmp_path):
    def doubled(traj):
        traj.rews *= 2
        return traj

    env = gym.make("CartPole-v1", max_episode_steps=3)
    collect(env)
    dataset = load(tmp_path / "minari/test/random-v0", env, relabeler=doubled)
    assert torch.equal(dataset.sample_batch(BatchSize(4), 0).rews, torch.full((4, 3, 1), 2.0))
    assert dataset.get_description() == "1 episodes (3 steps) of Minari's test/random-v0"


@pytest.mark.parametrize("make", [Nested, lambda: gym.make("Pendulum-v1", max_episode_steps=4)])
def test_collected_written_and_exported_episodes_are_the_same(tmp_path, make):
    env, folder = make(), tmp_path / "trajectories"
    collected, (played,) = collect(env, jpeg_encoding=False)
    with DemonstrationWriter(folder, env.observation_space, env.action_space) as writer:
        writer.add(**played)
    exported = export_to_minari(folder, "test/exported-v0", env, author="me")
    np.testing.assert_allclose(exported[0].actions, played["actions"], atol=1e-6)
    assert exported[0].truncations[-1] != exported[0].terminations[-1] == played["terminated"]
    (written,) = read_trajectories(folder)
    for source in (collected, "test/exported-v0"):
        data = load(source, env)[0]
        torch.testing.assert_close({key: x.numpy() for key, x in data.obs.items()}, written.obs)
        np.testing.assert_allclose(data.rl2s, written.rl2s, atol=1e-6)


def test_mistakes_in_loading_are_named(tmp_path):
    with pytest.raises(ConfigError, match="no Minari dataset 'test/absent-v0'"):
        MinariDataset("test/absent-v0")
    env = gym.make("CartPole-v1")
    source, _ = collect(env)
    with pytest.raises(ConfigError, match="does not fit the env: the observation 'observation'"):
        load(source, gym.make("MountainCar-v0"))
    env.action_space = spaces.Discrete(3)
    with pytest.raises(ConfigError, match="take 2 numbers but the env's take 3"):
        load(source, env)
    next(tmp_path.rglob("*.hdf5")).write_bytes(b"damaged")
    with pytest.raises(FormatError, match="test/random-v0"):
        MinariDataset("test/random-v0")


def test_mistakes_in_exporting_are_named(tmp_path):
    env, folder = gym.make("CartPole-v1"), tmp_path / "trajectories"
    with pytest.raises(ConfigError, match="no trajectories"):
        export_to_minari(folder, "a-v0", env)
    with DemonstrationWriter(folder, env.observation_space, env.action_space) as writer:
        writer.add(**play(env, 0))
    with pytest.raises(ConfigError, match="from another env"):
        export_to_minari(folder, "a-v0", "MountainCar-v0")
    for bad_id in ("no version", "a"):
        with pytest.raises(ConfigError, match="not a Minari id"):
            export_to_minari(folder, bad_id, env)
    assert export_to_minari(folder, "a-v0", "CartPole-v1").env_spec.id == "CartPole-v1"
    with pytest.raises(ConfigError, match="exists already"):
        export_to_minari(folder, "a-v0", env)


def test_actions_keep_their_units_in_an_env_with_other_bounds(tmp_path):
    env = gym.make("Pendulum-v1", max_episode_steps=3)
    source, (played,) = collect(env)
    with DemonstrationWriter(tmp_path / "demos", env.observation_space, env.action_space) as writer:
        writer.add(**played)
    env.action_space = spaces.Box(-10, 10, (1,))
    dataset = load(source, env)
    dataset.expect_actions(env.action_space)
    for actions in (dataset[0].actions, dataset.sample_batch(BatchSize(1), 0).actions[0]):
        np.testing.assert_allclose(10 * actions, played["actions"], atol=1e-5)
    exported = export_to_minari(tmp_path / "demos", "test/wide-v0", env)
    np.testing.assert_allclose(exported[0].actions, played["actions"], atol=1e-5)
    with pytest.raises(ConfigError, match="does not fit the env.*is outside"):
        dataset.expect_actions(spaces.Box(5, 6, (1,)))
