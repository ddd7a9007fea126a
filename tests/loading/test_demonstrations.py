import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformAction

from amago_like.errors import ConfigError
from amago_like.loading import DemonstrationWriter, DiskTrajDataset, read_trajectories
from amago_like.spaces.text import tokenize

LINE, CHOICE = spaces.Box(0, 9, (1,), np.uint8), spaces.Discrete(2, start=5)
GOOD = {"observations": [[0], [1], [2]], "actions": [5, 6], "rewards": [0, 3], "terminated": True}


@pytest.mark.parametrize("save_trajs_as", ["traj", "npz"])
def test_a_dataset_samples_what_was_written(tmp_path, save_trajs_as):
    dataset = DiskTrajDataset(tmp_path, "demos")
    with DemonstrationWriter(dataset.protected_path, LINE, CHOICE, "a", save_trajs_as) as writer:
        writer.add(**GOOD)
    data = dataset.sample_random_trajectory()
    assert data.obs["observation"].tolist() == [[0], [1], [2]]
    assert data.rl2s.tolist() == [[0, 0, 0], [0, 1, 0], [3, 0, 1]]
    assert data.dones.tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("space", "action", "stored"),
    [
        (spaces.Box(0, 10, (2,)), [2.5, 10], [-0.5, 1]),
        (spaces.MultiDiscrete([2, 3]), [1, 2], [0, 1, 0, 0, 1]),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
    ],
)
def test_actions_are_stored_as_the_agent_sees_them(tmp_path, space, action, stored):
    with DemonstrationWriter(tmp_path, LINE, space) as writer:
        writer.add(np.array([[0], [1]]), [action], [1.0], terminated=False)
    (trajectory,) = read_trajectories(tmp_path)
    assert trajectory.actions.tolist() == [stored]
    assert trajectory.truncated and not trajectory.terminated


def test_nested_observations_may_be_listed_or_stacked(tmp_path):
    space = spaces.Dict(task=spaces.Text(9), pair=spaces.Tuple([spaces.Discrete(3), LINE]))
    listed = [{"task": "go", "pair": (0, [7])}, {"task": "stop", "pair": (2, [8])}]
    stacked = {"task": ["go", "stop"], "pair": (np.array([0, 2]), np.array([[7], [8]]))}
    with DemonstrationWriter(tmp_path, space, CHOICE) as writer:
        for observations in (listed, stacked):
            writer.add(observations, [5], [0], terminated=True)
    expected = {"task": [tokenize("go"), tokenize("stop")], "pair/0": [0, 2], "pair/1": [[7], [8]]}
    np.testing.assert_equal([t.obs for t in read_trajectories(tmp_path)], [expected] * 2)


JOINED = spaces.Dict(
    aim=spaces.Box(0, 10, (1,)), keys=spaces.Tuple([CHOICE, spaces.MultiBinary(1)])
)


def test_nested_actions_may_be_listed_or_stacked(tmp_path):
    listed = [{"keys": (5, [1]), "aim": [2.5]}, {"aim": [10], "keys": (6, [0])}]
    stacked = {"aim": np.array([[2.5], [10]]), "keys": (np.array([5, 6]), np.array([[1], [0]]))}
    with DemonstrationWriter(tmp_path, LINE, JOINED) as writer:
        for actions in (listed, stacked):
            writer.add(**GOOD | {"actions": actions})
    stored = [one.actions.tolist() for one in read_trajectories(tmp_path)]
    assert stored == [[[-0.5, 1, 0, 1], [1, 0, 1, 0]]] * 2


def test_a_tuple_of_steps_is_not_taken_for_the_parts(tmp_path):
    def stored(space, actions):
        folder, steps = tmp_path / str(len(list(tmp_path.iterdir()))), len(actions)
        with DemonstrationWriter(folder, LINE, space) as writer:
            writer.add([[0]] * (steps + 1), actions, [0] * steps, terminated=True)
        return next(iter(read_trajectories(folder))).actions.tolist()

    pair, steps = spaces.Tuple([CHOICE, CHOICE]), [(5, 6), (5, 5), (6, 5)]
    assert stored(pair, tuple(steps)) == stored(pair, steps)
    named = [{"aim": [2], "keys": (5, [1])}] * 2
    assert stored(JOINED, tuple(named)) == stored(JOINED, named)
    with pytest.raises(ConfigError, match="may be steps or parts"):
        stored(pair, tuple(steps[:2]))


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([{"aim": [1]}] * 2, "needs the parts"),
        ([[1, 5, 0]] * 2, "needs the parts"),
        ({"aim": [[1]], "keys": ([5, 6], [[0], [1]])}, r"have \[1, 2\] steps"),
        ([{"aim": [1], "keys": (7, [0])}] * 2, "step 0.*outside"),
    ],
)
def test_bad_nested_actions_are_refused(tmp_path, actions, message):
    writer = DemonstrationWriter(tmp_path, LINE, JOINED)
    with writer, pytest.raises(ConfigError, match=message):
        writer.add(**GOOD | {"actions": actions})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"observations": [[0]]}, "need 3 observations, not 1"),
        ({"observations": [[0, 0]] * 3}, "does not fit its space"),
        ({"observations": [[0.5]] * 3}, "uint8 cannot hold"),
        ({"observations": np.full((3, 1), 300)}, "uint8 cannot hold"),
        ({"actions": [5, 1]}, "step 1.*outside"),
        ({"actions": [5.5, 5]}, "step 0.*outside"),
        ({"actions": [[1, 0], [0, 1]]}, "as the env's step takes them"),
        ({"actions": []}, "at least one action"),
        ({"rewards": [0]}, "need 2 rewards"),
        ({"rewards": [0, np.nan]}, "NaN"),
        ({"terminated": [False, True]}, "one flag"),
    ],
)
def test_a_bad_episode_is_refused_whole(tmp_path, mistake, message):
    with DemonstrationWriter(tmp_path, LINE, CHOICE) as writer:
        with pytest.raises(ConfigError, match=message):
            writer.add(**GOOD | mistake)
        writer.add(**GOOD)
    assert len(read_trajectories(tmp_path)) == 1


def test_box_actions_outside_the_space_are_clipped_only_on_request(tmp_path):
    box, episode = spaces.Box(0, 1, (1,)), GOOD | {"actions": [0.5, 2]}
    with pytest.raises(ConfigError, match="step 1.*outside"):
        DemonstrationWriter(tmp_path, LINE, box).add(**episode)
    with DemonstrationWriter(tmp_path, LINE, box, clip_actions=True) as writer:
        writer.add(**episode)
    assert read_trajectories(tmp_path)[0].actions.tolist() == [[0], [1]]


def test_a_run_with_other_nested_actions_is_refused_as_data(experiment):
    def acting_in(space):
        return lambda: TransformAction(gym.make("CartPole-v1"), lambda _: 0, space)

    source = experiment(make_train_env=acting_in(JOINED), epochs=2)
    source.learn()
    other = acting_in(spaces.Dict(aim=JOINED["aim"]))
    with pytest.raises(ConfigError, match="Its actions are Dict"):
        experiment(make_train_env=other, data_from=source.folder.path, run_name="other")
