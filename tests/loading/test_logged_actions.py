"""Logged actions reach an env in its own units and order, and a resume sees the present logs."""

import functools
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import load_policy, train
from amago_like.cli import main
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading import (
    DemonstrationWriter,
    DiskTrajDataset,
    MixtureOfDatasets,
    read_trajectories,
)
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.importers.adoption import adopt_episodes
from amago_like.nets.traj_encoders import FFTrajEncoder
from amago_like.spaces import action_codec
from tests.support import TINY

SEEN = spaces.Box(-9, 9, (2,))
NARROW, WIDE = spaces.Box(0, 1, (1,)), spaces.Box(-10, 10, (1,))
BRIEF = {"epochs": 1, "train_timesteps_per_epoch": 0, "make_train_env": None}


class Echo(gym.Env):
    """It pays its action, once."""

    observation_space = SEEN

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), float(np.sum(action)), True, False, {}


def demonstrate(folder, space, action, episodes=2, **settings):
    with DemonstrationWriter(folder, SEEN, space, **settings) as writer:
        for _ in range(episodes):
            writer.add(np.ones((3, 2)), [action] * 2, [0, 1], terminated=True)


def in_env_units(stored, space):
    codec = action_codec(space)
    return codec.to_env_list(codec.from_stored(np.asarray(stored)))[0]


def adopted(source, run, space):
    data = DiskTrajDataset(run.parent, run.name)
    adopt_episodes(source, SEEN, space, data)
    return read_trajectories(data.protected_path)


def log(tmp_path, actions, *flags, episodes=2):
    """Import a log whose episodes all play `actions`, in place of any earlier import."""
    count = episodes * len(actions)
    ends = np.arange(1, count + 1) % len(actions) == 0
    arrays = {"observations": np.ones((count, 2)), "rewards": np.ones(count), "terminals": ends}
    np.savez(tmp_path / "log.npz", actions=actions * episodes, **arrays)
    shutil.rmtree(tmp_path / "data", ignore_errors=True)
    assert not main(["import", str(tmp_path / "log.npz"), "--out", str(tmp_path / "data"), *flags])
    return tmp_path / "data"


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.parametrize("save_trajs_as", ["traj", "npz"])
def test_a_dataset_converts_demonstrations_with_other_bounds(tmp_path, save_trajs_as, cache_bytes):
    dataset = DiskTrajDataset(tmp_path, "demos", cache_bytes=cache_bytes)
    demonstrate(dataset.protected_path, NARROW, [0.75], save_trajs_as=save_trajs_as)
    mixture = MixtureOfDatasets([dataset], [1])
    mixture.configure(1, 8, "none", True)
    assert mixture.ready_for_training  # which reads the files before the env is known
    mixture.expect_actions(WIDE)
    batch = mixture.sample_batch(BatchSize(2), seed=0)
    np.testing.assert_allclose(batch.rl2s[0], [[0, 0], [0, 0.075], [1, 0.075]], atol=1e-6)


def test_a_run_tells_its_dataset_the_envs_bounds(experiment, tmp_path):
    dataset = DiskTrajDataset(tmp_path, "demos")
    demonstrate(dataset.protected_path, NARROW, [0.75])
    run = experiment(make_train_env=functools.partial(Echo, WIDE), dataset=dataset)
    assert in_env_units(run.data.sample_random_trajectory().actions, WIDE) == pytest.approx(0.75)


def test_nested_actions_are_converted_by_key_and_survive_a_change_of_format(tmp_path):
    def nested(box, order):
        parts = {"aim": spaces.Tuple([box, spaces.Discrete(2)]), "push": box}
        return spaces.Dict([(key, parts[key]) for key in order])

    action = {"aim": ([0.25], 1), "push": [1.0]}
    demonstrate(tmp_path / "a", nested(NARROW, ["aim", "push"]), action)
    assert not main(["data", str(tmp_path / "a"), "--convert", "npz", "--out", str(tmp_path / "b")])
    space = nested(WIDE, ["push", "aim"])
    played = in_env_units(adopted(tmp_path / "b", tmp_path / "run", space)[0].actions, space)
    assert [*played["aim"][0], played["aim"][1], *played["push"]] == pytest.approx([0.25, 1, 1])


def test_actions_that_the_env_cannot_take_are_refused_and_the_copies_stay(tmp_path):
    demonstrate(tmp_path / "a", WIDE, [0.5])
    adopted(tmp_path / "a", tmp_path / "run", NARROW)
    demonstrate(tmp_path / "a", WIDE, [5])
    with pytest.raises(ConfigError, match=r"does not fit the env.*\[5\.\], is outside"):
        adopted(tmp_path / "a", tmp_path / "run", NARROW)
    assert len(read_trajectories(tmp_path / "run/buffer/protected")) == 2


def test_a_damaged_file_is_refused_and_the_copies_stay(tmp_path):
    demonstrate(tmp_path / "a", WIDE, [0.5])
    adopted(tmp_path / "a", tmp_path / "run", WIDE)
    (tmp_path / "a/more.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="more.safetensors is damaged.*move it away"):
        adopted(tmp_path / "a", tmp_path / "run", WIDE)
    assert len(read_trajectories(tmp_path / "run/buffer/protected")) == 2


def test_a_runs_buffer_keeps_its_units(experiment, tmp_path):
    source = experiment(make_train_env=functools.partial(Echo, NARROW), epochs=1)
    source.learn()
    dataset = DiskTrajDataset(source.folder.path.parent, source.folder.path.name)
    dataset.expect_actions(WIDE)
    copies = adopted(source.folder.path / "buffer/fifo", tmp_path / "copy", WIDE)
    for one in [*copies, dataset.sample_random_trajectory()]:
        assert in_env_units(one.actions, WIDE) == pytest.approx(float(one.rews[0, 0]), abs=1e-5)


def test_a_clone_without_an_env_keeps_its_units_in_one(tmp_path):
    data, env = log(tmp_path, [0.25, 0.5]), functools.partial(Echo, WIDE)
    run = train(config=TINY, data=data, run_dir=tmp_path / "clone", settings=BRIEF)
    assert 0.25 <= run.evaluate(env=env, episodes=1)["score"] <= 0.5
    validated = train(
        config=TINY,
        data=data,
        run_dir=tmp_path / "validated",
        settings=BRIEF | {"make_val_env": env},
    )
    assert 0.25 <= validated.score <= 0.5
    for low, high in [(-10, 10), (-np.inf, np.inf), (0, np.inf)]:
        env = functools.partial(Echo, spaces.Box(low, high, (1,)))
        with pytest.raises(ConfigError, match=f"env in .*{high}.*both --data and --env"):
            train(env, config=TINY, init_from=run, run_dir=tmp_path / f"tuned{low}")


@pytest.mark.parametrize(
    ("actions", "space", "scores"),
    [
        ([1, 2], spaces.Discrete(3), (1, 2)),
        ([[2, 1], [2, 2]], spaces.MultiDiscrete([3, 4]), (3, 4)),
    ],
)
def test_a_clone_acts_in_an_env_with_more_choices(tmp_path, actions, space, scores):
    env = functools.partial(Echo, space)
    settings = BRIEF | {"make_val_env": env}
    run = train(
        config=TINY, data=log(tmp_path, actions), run_dir=tmp_path / "run", settings=settings
    )
    for score in (run.score, run.evaluate(env=env, episodes=2)["score"]):
        assert scores[0] <= score <= scores[1]
    with pytest.raises(ConfigError):
        run.evaluate(env=functools.partial(Echo, spaces.Discrete(2)), episodes=1)


@pytest.mark.parametrize("env", [None, functools.partial(Echo, spaces.Discrete(2))])
def test_a_resume_refuses_other_words_and_keeps_its_copies(tmp_path, env):
    options = {"config": TINY, "run_dir": tmp_path / "run", "resume": True}
    options["settings"] = BRIEF | {"make_train_env": env}
    run = train(data=log(tmp_path, ["buy", "hold"], "--action-labels", "buy", "hold"), **options)
    copies = sorted(run.path.glob("buffer/protected/*"))
    with pytest.raises(ConfigError, match=r"learned the words \['buy', 'hold'\]"):
        train(data=log(tmp_path, ["hold", "sell"], "--action-labels", "hold", "sell"), **options)
    assert sorted(run.path.glob("buffer/protected/*")) == copies


def test_words_under_the_name_of_a_secret_are_exported(tmp_path):
    arrays = {"token": ["USDC", "WETH"] * 2, "actions": [0, 1] * 2, "terminals": [0, 1] * 2}
    np.savez(path := tmp_path / "log.npz", rewards=np.ones(4), **arrays)
    assert not main(
        ["import", str(path), "--out", str(tmp_path / "data"), "--observations", "token"]
    )
    run = train(config=TINY, data=tmp_path / "data", run_dir=tmp_path / "run", settings=BRIEF)
    policy = load_policy(run.export(tmp_path / "export"))
    assert policy.observation_labels == {"token": ["USDC", "WETH"]}


def test_an_env_asks_for_the_order_of_words(tmp_path):
    space, run = spaces.Discrete(2, start=5), tmp_path / "run"
    data = log(tmp_path, ["heat", "off"])
    with pytest.raises(ConfigError, match="--action-labels heat off"):
        adopted(data, run, space)
    with pytest.raises(ConfigError, match="--action-labels heat off"):
        DiskTrajDataset(tmp_path, "data").expect_actions(space)
    clone = train(config=TINY, data=data, run_dir=tmp_path / "clone", settings=BRIEF)
    assert clone.policy().action_labels == ["heat", "off"]
    with pytest.raises(ConfigError, match="--action-labels heat off"):
        clone.evaluate(env=functools.partial(Echo, spaces.Discrete(2)))

    log(tmp_path, ["heat", "off"], "--action-labels", "off", "heat")
    assert adopted(data, run, space)[0].actions.argmax(1).tolist() == [1, 0]
    with pytest.raises(ConfigError, match="a word for each"):
        adopted(data, run, spaces.Discrete(3))


@pytest.mark.extras
def test_an_env_asks_for_the_order_of_observed_words(tmp_path):
    (tmp_path / "log.csv").write_text("sky,a,r,end\nsun,0,1,0\nrain,1,1,1\n")
    flags = ["--observations", "sky", "--actions", "a", "--reward", "r", "--terminated", "end"]
    command = ["import", str(tmp_path / "log.csv"), *flags, "--out"]
    assert not main([*command, str(tmp_path / "a")])
    assert not main([*command, str(tmp_path / "b"), "--observation-labels", "sky", "sun", "rain"])
    env, data = (spaces.Discrete(2, start=1), spaces.Discrete(2)), DiskTrajDataset(tmp_path, "run")
    with pytest.raises(ConfigError, match="--observation-labels sky rain sun"):
        adopt_episodes(tmp_path / "a", *env, data)
    adopt_episodes(tmp_path / "b", *env, data)
    assert read_trajectories(data.protected_path)[0].obs["observation"].tolist() == [1, 2, 2]


@pytest.mark.extras
def test_the_words_reach_both_exports(tmp_path):
    import onnxruntime

    words = ["off", "Heat"]
    data = log(tmp_path, ["heat", "off"], "--action-labels", *words)
    settings = BRIEF | {"traj_encoder_type": FFTrajEncoder}
    run = train(config=TINY, data=data, run_dir=tmp_path / "run", settings=settings)
    run.export(tmp_path / "plain")
    assert load_policy(tmp_path / "plain").action_labels == words
    run.export(tmp_path / "onnx", format="onnx")
    model = onnxruntime.InferenceSession(tmp_path / "onnx/policy.onnx").get_modelmeta()
    assert json.loads(model.custom_metadata_map["action_labels"]) == words


def test_copies_follow_logs_that_are_added_changed_removed_or_moved(tmp_path):
    run, data = tmp_path / "run", tmp_path / "data"
    demonstrate(run / "buffer/protected", WIDE, [9], episodes=1)  # the user's own, which stays

    def first_actions(source):
        return sorted(round(10 * one.actions[0, 0]) for one in adopted(source, run, WIDE))

    for action, episodes in [(1, 2), (1, 3), (2, 3), (2, 1)]:
        log(tmp_path, [action, 0.5], episodes=episodes)
        assert first_actions(data) == [action] * episodes + [9]
    assert first_actions(moved := data.rename(tmp_path / "moved")) == [2, 9]
    shutil.rmtree(moved)
    with pytest.warns(AmagoWarning, match="goes on with its copy"):
        assert first_actions(moved) == [2, 9]


def test_a_resume_without_an_env_keeps_its_bounds_and_takes_the_new_logs(tmp_path):
    options = {"config": TINY, "run_dir": tmp_path / "run", "resume": True}
    first = train(data=log(tmp_path, [-2.5, 2.5]), settings=BRIEF, **options).policy().action_space
    data = log(tmp_path, [0.5, 1.5], episodes=3)
    run = train(data=data, settings=BRIEF | {"epochs": 2}, **options)
    assert run.policy().action_space == first
    copies = read_trajectories(run.path / "buffer/protected")
    assert [in_env_units(one.actions, first)[0] for one in copies] == pytest.approx([0.5] * 3)


def test_copies_without_a_fingerprint_need_no_labels_until_their_logs_change(tmp_path):
    data, run, space = log(tmp_path, ["heat", "off"]), tmp_path / "run", spaces.Discrete(2)
    adopt_episodes(data, SEEN, space, DiskTrajDataset(tmp_path, "run"), has_env=False)
    for path in list(run.rglob("from-*")):
        path.rename(path.with_name(path.name[:13] + path.name[30:]))
    record = json.loads((data / "import.json").read_text())
    record["categories"] = {record.pop("alphabetical_labels")[0]: record.pop("action_labels")}
    (data / "import.json").write_text(json.dumps(record))
    assert len(adopted(data, run, space)) == 2
    with pytest.raises(ConfigError, match="--action-labels heat off"):
        adopted(data, tmp_path / "new", space)
    log(tmp_path, ["heat", "off"], "--action-labels", "off", "heat", episodes=3)
    assert len(adopted(data, run, space)) == 3


def test_demonstrations_without_a_final_observation_keep_their_last_reward(tmp_path):
    with DemonstrationWriter(tmp_path, SEEN, NARROW) as writer:
        writer.add(np.ones((2, 2)), [[0], [1]], [0, 7], terminated=False)
    assert read_trajectories(tmp_path)[0].rews[:, 0].tolist() == [0, 7]
