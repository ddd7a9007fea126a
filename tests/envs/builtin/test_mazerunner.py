import pytest

from amago_like.envs.builtin.mazerunner import MazeRunnerAMAGOEnv, MazeRunnerGymEnv
from amago_like.errors import ConfigError

WEST, NORTH, EAST, SOUTH, STAY = range(5)


def routes_from_agent(env):
    routes, queue = {env.position: []}, [env.position]
    for cell in queue:
        for action, move in enumerate(env.moves):
            there = (cell[0] + move[0], cell[1] + move[1])
            if not env.walls[there] and there not in routes:
                routes[there] = [*routes[cell], action]
                queue.append(there)
    return routes


@pytest.mark.parametrize("dim", [7, 9, 15])
def test_every_maze_is_connected_and_its_goals_pay_in_order(dim):
    env, mazes = MazeRunnerGymEnv(dim, 3, 1000, randomized_action_space=True), set()
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        mazes.add(env.walls.tobytes())
        assert len(routes_from_agent(env)) == (~env.walls).sum()
        goals = observation["goals"].tolist()
        assert len({*map(tuple, goals), env.start}) == 4
        for done, goal in enumerate(goals, start=1):
            steps = [env.step(action) for action in routes_from_agent(env)[tuple(goal)]]
            assert [step[1] for step in steps] == (len(steps) - 1) * [0] + [1]
            after, _, terminated, truncated, _ = steps[-1]
            assert after["goals"].tolist() == done * [[-1, -1]] + goals[done:]
            assert after["achieved"].tolist() == [goal]
            assert (terminated, truncated) == (done == 3, False)
        assert observation["goals"].tolist() == goals, "earlier observations stay as they were"
    assert len(mazes) > 1


def test_the_start_is_a_lane_that_opens_into_a_yard():
    env = MazeRunnerGymEnv(11, 3, 10)
    env.reset(seed=0)
    blocked = env.step(WEST)[0]["obs"]
    assert blocked[[0, 1, 2, 4, 5, 6]] == pytest.approx([9 / 11, 5 / 11, 0, 0, 0, 0.1])
    env.step(NORTH)
    yard = env.step(NORTH)[0]["obs"]
    assert yard[[0, 1, 2, 4, 5, 6]] == pytest.approx([7 / 11, 5 / 11, 4 / 11, 4 / 11, 2 / 11, 0.3])


def test_the_time_limit_sets_both_flags():
    env = MazeRunnerAMAGOEnv(11, 2, 3, False)
    assert env.env_name == "MazeRunner-11x11-k2"
    env.reset(seed=0)
    flags = [[bool(flag[0]) for flag in env.step(STAY)[2:4]] for _ in range(3)]
    assert flags == [[False, False], [False, False], [True, True]]


def test_sizes_are_checked():
    assert MazeRunnerGymEnv(10).walls.shape == (11, 11)
    assert len(MazeRunnerGymEnv(7, num_goals=18).goals) == 18
    with pytest.raises(ConfigError, match="num_goals is 19"):
        MazeRunnerGymEnv(7, num_goals=19)
    with pytest.raises(ConfigError, match="maze_dim is 5"):
        MazeRunnerGymEnv(5)
