import gin
import numpy as np
import pytest

from amago_like.envs import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.builtin.toy_gym import MetaFrozenLake, RoomKeyDoor
from amago_like.errors import ConfigError

STAY, DOWN, UP, RIGHT, LEFT = range(5)


def lake_with(holes, **settings):
    env = MetaFrozenLake(3, **settings)
    for seed in range(2000):
        env.reset(seed=seed)
        if env.holes == holes:
            return env
    raise AssertionError(f"no lake has the holes {holes}")


def shortest_crossing(env):
    routes, queue = {(0, 0): []}, [(0, 0)]
    for cell in queue:
        for action, move in enumerate(env.moves):
            there = (cell[0] + move[0], cell[1] + move[1])
            if min(there) >= 0 and max(there) < env.size and there not in {*routes, *env.holes}:
                routes[there] = [*routes[cell], action]
                queue.append(there)
    return routes[env.goal]


@pytest.mark.parametrize("hard_mode", [False, True])
def test_knowing_the_lake_scores_k(hard_mode):
    env = MetaFrozenLake(5, k_episodes=3, hard_mode=hard_mode)
    for seed in range(20):
        env.reset(seed=seed)
        steps = [env.step(action) for action in 3 * shortest_crossing(env)]
        assert sum(step[1] for step in steps) == 3
        assert [step[2] for step in steps] == (len(steps) - 1) * [False] + [True]
        assert steps[-1][4] == {f"{AMAGO_ENV_LOG_PREFIX} Episode 2 Success": True}


def test_a_hole_starts_the_next_attempt_with_fresh_progress():
    env = lake_with({(1, 1)}, k_episodes=4)
    assert env.render() == "A..\n.#.\n..G"
    assert env.step(UP)[0].tolist() == [0, 0, 0, 0]
    assert env.step(DOWN)[0] == pytest.approx([1 / 3, 0, 0, 0])
    observation, *rest = env.step(RIGHT)
    assert observation.tolist() == [0, 0, 1, 0.25]
    assert rest == [0, False, False, {f"{AMAGO_ENV_LOG_PREFIX} Episode 0 Success": False}]


def test_recovering_costs_a_tenth_and_blocks_the_move():
    env = lake_with({(1, 0)}, recover_mode=True)
    observation, *rest = env.step(DOWN)
    assert (observation.tolist(), rest) == ([0, 0, 0, 0], [-0.1, False, False, {}])


def test_standing_still_runs_out_of_time():
    env = MetaFrozenLake(3, k_episodes=2, show_k_progress=False)
    steps = [env.step(STAY) for _ in range(18)]
    assert [step[2] for step in steps] == 17 * [False] + [True]
    assert steps[8][0].tolist() == [0, 0, 1, 0]


def test_the_default_time_limit_allows_for_slips():
    assert MetaFrozenLake(5).max_episode_steps == 25
    assert MetaFrozenLake(5, hard_mode=True, slip_chance=0.3).max_episode_steps == 71


def test_slips_happen_at_their_rate():
    env, stayed = lake_with(set(), slip_chance=0.25, max_episode_steps=10**6), 0
    for _ in range(2000):
        before = env.position
        env.step(LEFT if before[1] else RIGHT)
        stayed += env.position == before
    assert stayed / 2000 == pytest.approx(0.25, abs=0.03)


def test_hard_mode_swaps_misreads_and_cracks_at_its_rates():
    env, events = MetaFrozenLake(4, hard_mode=True), []
    for seed in range(800):
        misread = env.reset(seed=seed)[0][:2].any()
        for _ in range(3):
            env.step(STAY)
        assert env.render().count("#") == len(env.holes), "ice breaks only behind a move"
        env.step(shortest_crossing(env)[0])
        events.append((env.moves[DOWN] == (0, 1), misread, env.render()[0] == "#"))
    assert np.mean(events, axis=0) == pytest.approx([0.5, 0.25 * 8 / 9, 0.33], abs=0.05)


def test_key_then_door_then_one_step_back_to_the_start():
    env = RoomKeyDoor(False, 4, 10, 6, (0, 0), (1, 1), (1, 0))
    assert env.reset()[0].tolist() == [0, 0, 0, 0, 0.25, 0, 0.25, 0.25]
    assert env.render() == "AD..\n.K..\n....\n...."
    steps = [env.step(action) for action in (3, 2, 4, 0, 3, 3)]
    assert [step[1] for step in steps] == [0, 1, 0, 1, 0, 0]
    assert steps[3][0][:4] == pytest.approx([0.25, 0, 1, 0.4])
    assert steps[4][0][:4].tolist() == [0, 0, 0, 0]
    assert [step[2:4] for step in steps] == 5 * [(False, False)] + [(True, True)]


def test_a_room_attempt_runs_out_of_time():
    env = RoomKeyDoor(True, 4, 2, 50, (0, 0), (3, 3), (3, 3))
    assert [env.step(3)[0][0] for _ in range(4)] == [0.25, 0.5, 0, 0.25]


@pytest.mark.parametrize("size", [1, 2, 8])
def test_the_best_route_through_the_room_scores_as_computed(size):
    def distance(one, other):
        return abs(one[0] - other[0]) + abs(one[1] - other[1])

    env = RoomKeyDoor(size=size, meta_rollout_horizon=100, randomize_actions=True)
    for seed in range(10):
        env.reset(seed=seed)
        total = 0
        for _ in range(100):
            (x, y), target = env.position, env.goal if env.has_key else env.key
            gaps = [distance((x + dx, y + dy), target) for dx, dy in env.moves]
            total += env.step(gaps.index(min(gaps)))[1]
        to_key, to_door = max(1, distance(env.start, env.key)), max(1, distance(env.key, env.goal))
        rounds, left = divmod(100, to_key + to_door + 1)
        assert total == 2 * rounds + (left >= to_key) + (left >= to_key + to_door)


def test_gin_can_set_the_arguments():
    with gin.config_scope("toy_gym_test"), gin.unlock_config():
        gin.bind_parameter("toy_gym_test/amago.envs.builtin.toy_gym.MetaFrozenLake.size", 7)
        try:
            assert MetaFrozenLake().size == 7
        finally:
            gin.clear_config()


@pytest.mark.parametrize(
    ("env_type", "settings"),
    [
        (MetaFrozenLake, {"size": 1}),
        (MetaFrozenLake, {"slip_chance": 1}),
        (MetaFrozenLake, {"k_episodes": 0}),
        (RoomKeyDoor, {"key_location": (9, 0)}),
        (RoomKeyDoor, {"goal_location": (1,)}),
        (RoomKeyDoor, {"start_location": "middle"}),
    ],
)
def test_a_bad_setting_is_refused_by_name(env_type, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        env_type(**settings)
