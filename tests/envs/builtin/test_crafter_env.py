import pytest
from gymnasium.utils.env_checker import data_equivalence

from amago_like.envs.builtin.crafter_env import Crafter, crafter_score


def test_the_score_is_the_geometric_mean_of_percentages_plus_one():
    rates = {f"Average Achievement {n} in Crafter": r for n, r in enumerate([0.99, 0.03, 0, 0])}
    assert crafter_score(rates | {"Episodes": 9}) == {"Crafter Score": pytest.approx(400**0.25 - 1)}
    assert crafter_score({}) == {}


def play(env, seed):
    env.action_space.seed(0)
    steps = [(env.reset(seed=seed)[0], 0, False, False, {})]
    while not any(steps[-1][2:4]):
        steps.append(env.step(env.action_space.sample()))
    return tuple(steps)


@pytest.mark.extras
def test_a_seed_repeats_an_episode_which_ends_in_death_or_at_the_limit():
    env = Crafter()
    episode = play(env, 1)
    assert episode[-1][2:4] == (True, False) and len(unlocked := episode[-1][4]) == 22
    assert 0 < sum(step[1] for step in episode) == pytest.approx(sum(unlocked.values()) - 0.9)
    assert not data_equivalence(play(env, 2)[0], episode[0])
    assert data_equivalence(play(env, 1), episode, exact=True)
    assert play(Crafter(max_steps=5), 1)[5][2:4] == (False, True)


@pytest.mark.extras
def test_an_evaluation_has_the_score(experiment):
    bindings = ("Crafter.max_steps = 60", "Evaluator.derive_metrics = @crafter_score")
    run = experiment(*bindings, make_train_env=Crafter, parallel_actors=2)
    assert 0 < run.evaluator.validate()["Crafter Score"] < 100
