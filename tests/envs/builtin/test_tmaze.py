import pytest

from amago_like.envs.builtin.tmaze import TMazeAltActive, TMazeAltPassive
from amago_like.errors import ConfigError

RIGHT, UP, LEFT, DOWN = range(4)


@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("active", [False, True])
def test_following_the_cue_scores_one_with_no_step_to_spare(length, active):
    env, sides = (TMazeAltActive if active else TMazeAltPassive)(length, penalty=-0.1), set()
    for seed in range(8):
        observation, _ = env.reset(seed=seed)
        if active:
            assert observation.tolist() == [0, 0]
            observation, reward, *_ = env.step(LEFT)
            assert reward == 0
        side = observation[1]
        sides.add(side)
        walk = [env.step(RIGHT) for _ in range(length + active)]
        assert [step[0].tolist() for step in walk] == (len(walk) - 1) * [[0, 0]] + [[1, 0]]
        assert not any(any(step[1:4]) for step in walk)
        observation, *rest = env.step(UP if side == 1 else DOWN)
        assert (observation.tolist(), rest) == ([1, side], [1, True, True, {}])
    assert sides == {-1, 1}


def test_guessing_scores_a_half():
    env, total = TMazeAltPassive(1), 0
    env.reset(seed=0)
    for _ in range(1000):
        env.reset()
        total += env.step(RIGHT)[1] + env.step(UP)[1]
    assert total / 1000 == pytest.approx(0.5, abs=0.05)


def test_the_cue_shows_once_and_dawdling_is_paid_for():
    env = TMazeAltPassive(4, penalty=-0.25, distract_reward=2)
    steps = [env.step(action) for action in (UP, RIGHT, DOWN, LEFT, LEFT)]
    assert [step[0].tolist() for step in steps] == 5 * [[0, 0]]
    assert [step[1] for step in steps] == [1.75, 0, -0.25, 1.75, 0]


def test_the_arms_have_walls():
    env = TMazeAltActive(1)
    seen = [env.step(action)[0].tolist() for action in (RIGHT, UP, UP, LEFT)]
    assert seen == [[1, 0], [1, 1], [1, 1], [1, 1]]
    assert env.render().splitlines()[:2] == ["##A", "..."]


def test_a_positive_penalty_is_refused():
    with pytest.raises(ConfigError, match="TMazeAltPassive.penalty"):
        TMazeAltPassive(penalty=0.1)
