import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs.builtin.ale_retro import ALE, AtariAMAGOWrapper, AtariGame
from amago_like.envs.builtin.drawing import resize
from amago_like.errors import ConfigError

pytestmark = pytest.mark.extras

NOOP, FIRE, UP, RIGHT, LEFT = range(5)
UP_LEFT_FIRE = 15


def test_resizing_averages():
    frame = np.array([[0, 10, 20, 20], [10, 20, 40, 40]], np.uint8)
    assert resize(frame, 1, 2).tolist() == [[10, 30]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_passes_the_checker():
    env = AtariGame("Pong")
    check_env(env)
    assert (env.observation_space.shape, env.action_space.n) == ((3, 84, 84), 18)


def test_gray_frames_are_the_brighter_of_the_last_two():
    settings = {"resolution": (210, 160), "sticky_action_prob": 0, "channels_last": True}
    env = AtariGame("Asteroids", grayscale=True, **settings)
    plain = gym.make(
        "ALE/Asteroids-v5", frameskip=1, obs_type="grayscale", repeat_action_probability=0
    )
    env.reset(seed=0)
    plain.reset(seed=0)
    for _ in range(10):
        frames = [plain.step(NOOP)[0] for _ in range(4)]
        np.testing.assert_array_equal(env.step(NOOP)[0][..., 0], np.maximum(*frames[2:]))
    assert (frames[2] != frames[3]).any()


def test_the_three_forms_of_action_agree():
    def memory_after(form, actions):
        env = AtariGame("Boxing", action_space=form, sticky_action_prob=0)
        env.reset(seed=0)
        for action in actions:
            for _ in range(3):
                env.step(action)
        return env.ale.getRAM().tolist()

    expected = memory_after("discrete", [RIGHT, UP_LEFT_FIRE, NOOP])
    assert expected != memory_after("discrete", [LEFT, UP, NOOP])
    bits = [[1, 1, 0, 1, 0], [1, 0, 1, 0, 1], [0, 0, 1, 1, 0]]
    assert memory_after("multibinary", bits) == expected
    assert memory_after("continuous", [[1, 0, 0], [1, 0.75 * np.pi, 1], [0, 0, 0]]) == expected


def test_the_time_limit_counts_emulator_frames_and_any_game_takes_all_18_actions():
    env = AtariGame("Skiing", time_limit=70, resolution=(32, 48))
    assert env.reset(seed=0)[0].shape == (3, 32, 48)
    flags = [env.step(action)[2:4] for action in range(18)]
    assert flags == 17 * [(False, False)] + [(False, True)]


def test_a_lost_life_can_end_the_episode_and_rewards_can_be_clipped():
    env = AtariGame("MsPacman", terminal_on_life_loss=True, clip_rewards=True, frame_skip=8)
    env.reset(seed=0)
    rewards, terminated = set(), False
    while not terminated:
        _, reward, terminated, _, _ = env.step(LEFT)
        rewards.add(reward)
    assert rewards == {0, 1} and env.ale.lives() == 2


def test_each_episode_is_named_by_its_game():
    env, names = AtariAMAGOWrapper(ALE(["Pong", "Boxing"])), []
    for seed in (0, 1, 0):
        env.reset(seed=seed)
        assert env.step(FIRE)[0].obs["observation"].shape == (1, 3, 84, 84)
        names.append(env.env_name)
    assert names == ["Boxing", "Pong", "Boxing"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ALE(["Pong", "Brakeout"]), "Did you mean 'ALE/Breakout-v5'"),
        (lambda: ALE([]), "empty"),
        (lambda: AtariGame("Pong", resolution=(84,)), "resolution"),
        (lambda: AtariGame("Pong", action_space="keys"), "action_space"),
        (lambda: AtariAMAGOWrapper(gym.make("CartPole-v1")), "AtariGame or an ALE"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises(ConfigError, match=words):
        make()
