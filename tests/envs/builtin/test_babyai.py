import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from amago_like.envs import AMAGO_ENV_LOG_PREFIX, AMAGOEnv
from amago_like.envs.builtin import babyai
from amago_like.envs.builtin.babyai import VOCABULARY, MultitaskMetaBabyAI
from amago_like.errors import AmagoWarning, ConfigError

pytestmark = pytest.mark.extras

RED_BALL = "BabyAI-GoToRedBallNoDists-v0"
TURN_LEFT = 0


@pytest.mark.filterwarnings("ignore:.*not having a spec")
@pytest.mark.parametrize(
    ("observation_type", "side"),
    [("partial-grid", 7), ("full-grid", 22), ("partial-image", 63), ("full-image", 63)],
)
def test_every_view_passes_the_checker(observation_type, side):
    env = MultitaskMetaBabyAI([RED_BALL, "BabyAI-GoTo-v0"], observation_type=observation_type)
    check_env(env)
    assert env.reset()[0]["image"].shape == (side, side, 3)


def test_the_bot_solves_the_same_layout_twice():
    from minigrid.utils.baby_ai_bot import BabyAIBot

    env = MultitaskMetaBabyAI([RED_BALL], observation_type="full-grid")
    first, _ = env.reset(seed=0)
    assert first["mission"].tolist() == [9, 26, 25, 23, 3, 0, 0, 0, 0]  # go to the red ball
    for attempt in (1, 2):
        bot, reward = BabyAIBot(env.level), 0
        while not reward:
            observation, reward, terminated, truncated, info = env.step(bot.replan())
        assert reward == pytest.approx(1 - 0.9 * env.level.step_count / 64)
        assert info == {f"{AMAGO_ENV_LOG_PREFIX} Episode {attempt} Success": True}
        assert (terminated, truncated, observation["extra"][4]) == (
            attempt == 2,
            False,
            attempt / 2,
        )
        if not terminated:
            again, *rest = env.step(TURN_LEFT)
            assert rest == [0, False, False, {}]
            np.testing.assert_array_equal(again["image"], first["image"])


def test_running_out_of_time_fails_the_attempt_and_never_truncates():
    env = MultitaskMetaBabyAI([RED_BALL], k_episodes=1, seed_range=(1, 1))
    steps = [env.step(6) for _ in range(64)]
    assert steps[-1][1:] == (0, True, False, {f"{AMAGO_ENV_LOG_PREFIX} Episode 1 Success": False})


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_every_listed_level_fits_the_spaces_and_prints_nothing(capsys):
    assert len(VOCABULARY) == 29 and list(VOCABULARY) == sorted(VOCABULARY)
    assert RED_BALL in babyai.ALL_BABYAI_TASKS
    capsys.readouterr()
    for name in babyai.ALL_BABYAI_TASKS:
        env = MultitaskMetaBabyAI([name], seed_range=(0, 0), observation_type="full-grid")
        observation, _ = env.reset()
        assert observation in env.observation_space, name
        # Only "open the red door, then open the blue door" has words outside the vocabulary.
        assert (1 in observation["mission"]) == ("OpenRedBlueDoors" in name), name
        assert data_equivalence(observation, env.reset()[0], True), name
    assert capsys.readouterr().out == ""


def test_tasks_and_layouts_are_drawn_from_what_was_given():
    env = AMAGOEnv(MultitaskMetaBabyAI([RED_BALL, "GoToObj-v0"], seed_range=(3, 4)))
    drawn = set()
    for seed in range(30):
        env.reset(seed=seed)
        drawn.add((env.env.current_task, env.layout_seed))
    assert drawn == {(task, n) for task in ("GoToRedBallNoDists-v0", "GoToObj-v0") for n in (3, 4)}


def test_a_long_mission_is_cut_with_a_warning():
    with pytest.warns(AmagoWarning, match="cut to 9 words"):
        MultitaskMetaBabyAI(["BabyAI-MoveTwoAcrossS5N2-v0"], seed_range=(0, 0))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task_names": []}, "empty"),
        ({"task_names": RED_BALL}, "must be a list"),
        ({"task_names": ["BabyAI-GoToLocl-v0"]}, "Did you mean 'BabyAI-GoToLocal-v0'"),
        ({"task_names": [RED_BALL], "seed_range": (5, 4)}, "seed_range"),
        ({"task_names": [RED_BALL], "observation_type": "pixels"}, "observation_type"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        MultitaskMetaBabyAI(**settings)
