import gymnasium as gym
import numpy as np
import popgym  # noqa: F401  (registers the ids)
import pytest
from gymnasium.utils.env_checker import check_env

from amago_like.envs.builtin.popgym_envs import (
    MULTI_DOMAIN_GAMES,
    MultiDomainPOPGym,
    MultiDomainPOPGymAMAGO,
    POPGym,
    POPGymAMAGO,
)
from amago_like.errors import ConfigError

ALL_IDS = [name for name in gym.registry if name.startswith("popgym-")]


def start_game(env, name):
    for seed in range(1000):
        observation, _ = env.reset(seed=seed)
        if env.current_game == name:
            return observation
    raise AssertionError(f"{name} was never drawn")


@pytest.mark.parametrize("env_id", ALL_IDS)
def test_every_game_fits_its_space_and_repeats_with_its_seed(env_id):
    def play():
        env = POPGym(env_id)
        env.action_space.seed(0)
        seen, done = [env.reset(seed=1)[0]], False
        while not done and len(seen) < 30:
            observation, _, done, _, _ = env.step(env.action_space.sample())
            assert observation in env.observation_space
            seen.append(observation)
        return np.stack(seen)

    np.testing.assert_array_equal(play(), play())


def test_remembering_the_first_card_scores_one():
    env = POPGymAMAGO("popgym-RepeatFirstEasy-v0")
    assert env.env_name == "popgym-RepeatFirstEasy-v0"
    first = env.reset(seed=0)[0].obs["observation"][0]
    assert sorted(first) == [0, 0, 0, 0, 1]
    steps = [env.step(first.argmax()) for _ in range(51)]
    assert sum(step[1][0] for step in steps) == pytest.approx(1)
    assert [bool(step[2][0]) for step in steps] == 50 * [False] + [True]
    assert steps[-1][0].obs["observation"][0, -1] == pytest.approx(0.051)


def test_a_grid_of_moves_is_numbered_row_by_row():
    env, plain = POPGym("popgym-BattleshipEasy-v0"), gym.make("popgym-BattleshipEasy-v0")
    assert env.action_space == gym.spaces.Discrete(64)
    env.reset(seed=3)
    plain.reset(seed=3)
    for action in range(30):
        assert env.step(action)[1] == plain.step(np.array(divmod(action, 8)))[1]


@pytest.mark.parametrize("truncated_is_done", [True, False])
def test_the_time_limit_can_be_a_true_end(truncated_is_done):
    env = POPGym("popgym-MultiarmedBanditEasy-v0", truncated_is_done)
    env.reset(seed=0)
    flags = [env.step(0)[2:4] for _ in range(200)]
    assert flags[-2:] == [(False, False), (truncated_is_done, True)]


def test_an_unknown_game_is_refused():
    with pytest.raises(ConfigError, match="popgym-Nothing-v0"):
        POPGymAMAGO("popgym-Nothing-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_multi_domain_passes_the_checker():
    check_env(MultiDomainPOPGym())


def test_all_27_games_fit_the_shared_spaces():
    env = MultiDomainPOPGym()
    assert len(set(MULTI_DOMAIN_GAMES)) == 27
    for name in MULTI_DOMAIN_GAMES:
        start_game(env, name)
        assert env.step(25)[0] in env.observation_space


def test_only_the_episode_after_the_warm_up_pays():
    env = MultiDomainPOPGym(warmup_episodes=2)
    observation = start_game(env, "RepeatFirstEasy")
    returns = []
    for episode in range(3):
        assert observation[26:28].tolist() == [0, episode / 2]
        card = observation[:4].argmax()
        steps = [env.step(card) for _ in range(51)]
        observation, _, terminated, _, _ = steps[-1]
        assert terminated == (episode == 2)
        assert sum(step[0][29] for step in steps) == pytest.approx(1)
        returns.append(sum(step[1] for step in steps))
    assert returns == pytest.approx([0, 0, 1])


def test_an_action_that_the_game_lacks_is_flagged():
    env = MultiDomainPOPGymAMAGO()
    start_game(env.unwrapped, "RepeatFirstEasy")
    assert env.env_name == "MultiDomainPOPGym-RepeatFirstEasy"
    assert [env.step(action)[0].obs["observation"][0, 28] for action in (3, 4)] == [1, 0]
