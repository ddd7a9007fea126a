"""What a run does to its folder, its neighbours and its env, when nothing is said about it."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import Experiment, load_policy, train
from amago_like.cli import main
from amago_like.errors import ConfigError
from amago_like.loading import DemonstrationWriter, read_trajectories
from tests.support import metric_rows, summary

QUICK = {
    "epochs": 1,
    "seed": 0,
    "parallel_actors": 4,
    "train_batches_per_epoch": 2,
    "Evaluator.final_episodes": 4,
    "verbose": False,
}


class Signs(gym.Env):
    """Five steps, each with a fresh sign. Naming it pays `pay`."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
    steps_taken = 0

    def __init__(self, pay=1.0, always=False):
        self.pay, self.always = pay, always
        time.sleep(0.01 * always)  # so that threads overlap

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.sign = 0, self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        Signs.steps_taken += 1
        reward = self.pay * (self.always or action == (self.sign > 0))
        self.steps, self.sign = self.steps + 1, self.np_random.choice([-1, 1])
        return np.float32([self.sign]), reward, self.steps == 5, False, {}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "starts" not in path.parts)
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "ckpts/config.txt"])
@pytest.mark.parametrize("resume", [False, True])
def test_a_users_file_in_the_run_folder_is_never_replaced(name, resume, tmp_path, experiment):
    (path := tmp_path / "project" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(ConfigError, match=f"{name} was not written by a run"):
        train(Signs, config="popgym", settings=QUICK, run_dir="project", resume=resume)
    with pytest.raises(ConfigError, match=f"{name} was not written by a run"):
        experiment(run_name="project", resume=resume)
    assert contents(tmp_path / "project") == {path: b"mine"}


@pytest.mark.parametrize(
    "write", ["learn", "collect_new_training_data", "save_checkpoint", "write_latest_policy"]
)
def test_a_second_experiment_is_refused_and_leaves_the_first_as_it_was(experiment, write):
    (first := experiment(run_name="a", epochs=1)).learn()
    (other := experiment(epochs=1)).learn()
    before = contents(first.folder.path)
    second = experiment("Agent.tau = 0.5", run_name="a")
    second.load_checkpoint_from_path(other.folder.latest, False)
    with pytest.raises(ConfigError, match="resume=True or call load_checkpoint"):
        getattr(second, write)()
    assert contents(first.folder.path) == before


@pytest.mark.parametrize("with_state", [False, True])
def test_an_experiment_that_loaded_a_checkpoint_goes_on(experiment, with_state):
    experiment(run_name="a", epochs=1).learn()
    second = experiment(run_name="a", epochs=2)
    second.load_checkpoint(0, resume_training_state=with_state)
    second.learn()
    assert "Experiment.epochs = 2" in second.folder.settings.read_text()


def test_calls_from_several_threads_each_get_their_own_run():
    def trial(number):
        settings = QUICK | {"Agent.gamma": 0.5 + number / 8}
        options = {"env_kwargs": {"pay": number + 1.0, "always": True}, "run_dir": f"t{number}"}
        run = train(Signs, config="popgym", settings=settings, **options)
        return run.path.name, run.score, load_policy(run).agent.gammas[-1].item()

    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(trial, range(3)))
    assert found == [("t0", 5, 0.5), ("t1", 10, 0.625), ("t2", 15, 0.75)]


@pytest.mark.probe
def test_a_run_from_a_good_policy_starts_at_its_level(probe_seed):
    good = train(Signs, settings={"budget": "96 updates", "verbose": False}, seed=probe_seed)
    assert good.score == 5

    def first_returns(settings):
        settings |= {"epochs": 3, "verbose": False, "learning_rate": 0}
        run = train(Signs, init_from=good, settings=settings, seed=probe_seed)
        return np.mean([one.rews.sum() for one in read_trajectories(run.path / "buffer/fifo")])

    assert first_returns({}) > 4.7
    assert first_returns({"EpsilonGreedy.eps_start": 1.0}) < 4.3


@pytest.fixture
def logs(tmp_path):
    folder = tmp_path / "data/buffer/protected"
    with DemonstrationWriter(folder, Signs.observation_space, Signs.action_space) as writer:
        for _ in range(8):
            writer.add(np.ones((6, 1), "f"), np.ones(5, int), np.ones(5), terminated=True)
    return tmp_path / "data"


@pytest.mark.parametrize("config", [(), "popgym", "dreamer", "dagger", "own.gin"])
def test_a_run_on_data_steps_its_env_only_to_be_scored(logs, config, tmp_path):
    (tmp_path / "own.gin").write_text("include 'popgym.gin'")
    Signs.steps_taken = 0
    settings = QUICK | {"val_timesteps_per_epoch": 0, "pretrain_updates": 0, "max_seq_len": 4}
    if config == "dagger":
        settings["DAgger.oracle_type"] = lambda observation: int(observation[0] > 0)
    run = train(Signs, data=logs, config=config, settings=settings)
    assert Signs.steps_taken == run.summary["total_frames"] == 0 < run.summary["gradient_steps"]


def test_a_run_on_data_collects_if_it_is_told_to(logs, tmp_path):
    (tmp_path / "own.gin").write_text("Experiment.train_timesteps_per_epoch = 5")
    run = train(Signs, data=logs, config=["popgym", "own.gin"], settings=QUICK, run_dir="run")
    assert run.summary["total_frames"] == 20
    assert train(run_dir="run", resume=True, settings={"epochs": 2}).summary["total_frames"] == 40


def test_a_second_experiment_on_data_leaves_the_first_ones_copy(logs, experiment, tmp_path):
    (first := experiment(run_name="a", make_train_env=Signs, data_from=logs, epochs=1)).learn()
    before, other = contents(first.folder.path), shutil.copytree(logs, tmp_path / "other")
    with pytest.raises(ConfigError, match="already holds a run"):
        experiment(run_name="a", make_train_env=Signs, data_from=other)
    assert contents(first.folder.path) == before


def test_a_budget_that_cannot_be_reached_is_refused(logs):
    with pytest.raises(ConfigError, match="collects no frames"):
        train(Signs, data=logs, settings={"budget": "100 frames"})
    with pytest.raises(ConfigError, match="makes no updates"):
        Experiment(make_train_env=Signs, train_batches_per_epoch=0, budget="9 updates").start()


def test_binding_callbacks_changes_nothing_that_is_learned():
    options = {"settings": QUICK | {"epochs": 2}, "seed": 0}
    plain = train(Signs, **options)
    watched = train(Signs, bind="Experiment.callbacks = [@ParameterDrift()]", **options)
    assert metric_rows(watched.path, "parameters/Drift")
    weights = [run.policy().agent.state_dict() for run in (plain, watched)]
    assert all(weights[0][name].equal(weights[1][name]) for name in weights[0])


def test_a_budget_of_frames_ends_a_run_and_counts_across_resumes():
    steps = ["--bind=Experiment.train_timesteps_per_epoch = 1", "--config=popgym"]
    steps += ["--bind=Experiment.train_batches_per_epoch = 1", f"--env={__name__}:Signs"]
    assert main(["train", *steps, "--max-frames", "1e2", "--run-dir", "run"]) == 0
    assert (summary("run")["stopped_by"], summary("run")["total_frames"]) == ("budget", 128)
    assert train(run_dir="run", resume=True, max_frames=160).summary["total_frames"] == 160
    assert [main(["train", *steps, "--max-frames", bad]) for bad in ("0", "1.5", "1M")] == [2] * 3
