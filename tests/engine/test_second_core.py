"""Collecting an epoch ahead, and validating beside training."""

import copy
import functools
import multiprocessing
import os
import signal
import threading

import numpy as np
import psutil
import pytest
import torch

from amago_like import Experiment, load_policy
from amago_like.engine import EMA, Callback, Collector, Evaluator, ParameterDrift
from amago_like.errors import AmagoWarning, ConfigError, EnvError, RunError
from amago_like.system import forks
from amago_like.system.forks import has_spare_core
from amago_like.system.hardware import available_cores
from tests.probes import Noise
from tests.support import (
    fingerprint,
    is_gone,
    metric_rows,
    same_weights,
    stored,
    summary,
    train_arguments,
    two_ranks,
    wait_until,
)

AHEAD, PACED = "Speedups.second_core = True", "Evaluator.max_time_share = 0.15"
OPEN = "DiskTrajDataset.sample_open_episodes = True"
pytestmark = pytest.mark.skipif(available_cores() < 2, reason="needs two cores")


@pytest.fixture
def forked(experiment):
    def make(*bindings, **options):
        torch.set_num_threads(2)
        if not has_spare_core():
            pytest.skip("this process cannot fork")
        return experiment(AHEAD, *bindings, **options)

    return make


def learn_on_one_core(run):
    """It was built with two threads, since the first weights depend on their number."""
    torch.set_num_threads(1)
    run.learn()
    return run


def helpers():
    return {child for child in psutil.Process().children() if not is_gone(child)}


class DrawsGlobally(Noise):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random(), *rest


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make_train_env": DrawsGlobally},
        {"make_train_env": functools.partial(Noise, longest=90), "traj_save_len": 40},
        {"env_mode": "async"},
        {"force_reset_train_envs_every": 2},
    ],
)
def test_a_seed_gives_the_same_run_on_one_core_and_on_two(forked, options):
    alone = learn_on_one_core(forked(OPEN, epochs=5, **options))
    (beside := forked(OPEN, PACED, epochs=5, **options)).learn()
    assert beside.rollout_worker.fork_has_worked and not alone.rollout_worker.fork_has_worked
    assert same_weights(alone.policy.state_dict(), beside.policy.state_dict())
    assert alone.progress.frames.total() == beside.progress.frames.total() == 5 * 4 * 25
    ours, theirs = (list(map(fingerprint, stored(run.folder.path))) for run in (alone, beside))
    assert ours and ours == theirs


def test_the_first_collection_is_the_usual_one_and_later_ones_lag_by_an_epoch(experiment, forked):
    options = {"make_train_env": functools.partial(Noise, longest=3), "epochs": 4}
    (usual := experiment(**options)).learn()
    (run := forked(**options)).learn()
    ours, theirs = stored(run.folder.path), stored(usual.folder.path)
    assert {one.weights_version for one in theirs} == {0, 4, 8, 12}
    assert {one.weights_version for one in ours} == {0, 4, 8}
    assert list(map(fingerprint, ours[:20])) == list(map(fingerprint, theirs[:20]))


def test_open_episodes_reach_the_replay_whole_across_checkpoints(forked):
    run = forked(OPEN, make_train_env=functools.partial(Noise, longest=10**6), val_interval=None)
    run.learn()
    assert run.progress.updates == 12 and not stored(run.folder.path)
    assert [shard.entries[0].length for shard in run.data.store.open.shards] == [75] * 4


class Failing(Noise):
    steps_taken = 0

    def step(self, action):
        self.steps_taken += 1
        if self.steps_taken == 45:
            raise ZeroDivisionError("at step 45")
        return super().step(action)


def test_an_envs_error_is_raised_with_its_traceback_once_earlier_episodes_are_saved(forked):
    run = forked(make_train_env=functools.partial(Failing, longest=3), val_interval=None)
    with pytest.raises(RunError, match="(?s)in step.*ZeroDivisionError: at step 45"):
        run.learn()
    assert 4 * 41 <= sum(map(len, stored(run.folder.path))) <= 4 * 44
    assert run.folder.states_by_epoch()


def test_an_invalid_observation_keeps_its_kind_of_error(forked):
    class Invalid(Noise):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation * np.nan, *rest

    with pytest.raises(EnvError, match="NaN"):
        forked(make_train_env=Invalid, val_interval=None).learn()


FATES = {"died": lambda: os._exit(3), "gave nothing": threading.Event().wait, "zero": lambda: 1 / 0}


@pytest.mark.parametrize("where", ["__init__", "step"])
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.extras
def test_an_env_that_cannot_work_in_a_fork_is_stepped_here(forked, monkeypatch, fate, where):
    home = os.getpid()

    def only_at_home(self, *args):
        if os.getpid() != home:
            FATES[fate]()
        return getattr(Noise, where)(self, *args)

    Rooted = type("Rooted", (Noise,), {where: only_at_home})
    forked = functools.partial(forked, "FFTstepEncoder.d_hidden = 4000")  # more than a pipe holds
    monkeypatch.setattr(forks, "SILENT_SECONDS", 0.3 if fate == "gave nothing" else 60)
    monkeypatch.setattr(forks, "_CLOSE_SECONDS", 0.3 if fate == "gave nothing" else 5)
    alone = learn_on_one_core(forked(make_train_env=Rooted))
    with pytest.warns(AmagoWarning, match=f"(?s){fate}.*Speedups.second_core = False"):
        (run := forked(make_train_env=Rooted)).learn()
    assert same_weights(alone.policy.state_dict(), run.policy.state_dict())


def test_a_fork_that_is_killed_later_ends_the_run_with_a_checkpoint(forked):
    before, run = helpers(), forked(epochs=2, val_interval=None)
    run.learn()
    (collector,) = helpers() - before
    collector.send_signal(signal.SIGKILL)
    run.epochs = 9
    with pytest.raises(RunError, match="collects died with exit code -9"):
        run.learn()


def test_closing_leaves_no_process_and_closes_every_env(forked, tmp_path):
    class Counted(Noise):
        def __init__(self):
            super().__init__()
            self.mark = tmp_path / f"open-{os.getpid()}-{id(self)}"
            self.mark.touch()

        def close(self):
            self.mark.unlink()

    before, run = helpers(), forked(PACED, make_train_env=Counted, epochs=6, val_interval=1)
    run.learn()
    run.close()
    assert helpers() == before and not list(tmp_path.glob("open-*"))


def test_a_slow_validation_holds_nothing_up_and_is_logged_where_it_began(forked):
    slow = functools.partial(Noise, longest=9, step_seconds=0.02)
    bindings = (PACED, "Evaluator.final_episodes = 0")
    run = forked(*bindings, make_val_env=slow, val_interval=1, epochs=10**4, ckpt_interval=10**6)
    weights_at = {}

    def collect_until_a_score():
        weights_at[run.progress.updates] = copy.deepcopy(run.policy.state_dict())
        if metric_rows(run.folder.path, "val/Score"):
            run.stopper.stop("epochs")
        return type(run.collector).collect(run.collector)

    run.collector.collect = collect_until_a_score
    run.learn()
    (row,) = metric_rows(run.folder.path, "val/Score")
    assert row["gradient_steps"] == 4 < run.progress.updates - 4 and row["total_frames"] == 100
    assert run.val_envs.steps == 0
    best = load_policy(run.folder.path, "best").agent.state_dict()
    assert same_weights(best, weights_at[4]) and not same_weights(best, run.policy.state_dict())
    parts = torch.load(run.folder.best / "state.pt")["parts"]
    moments = parts["learner"]["optimizers"]["optimizer"]["state"][0]
    assert parts["progress"]["updates"] == moments["step"] == 4


def test_a_target_that_the_fork_sees_is_confirmed_here(forked):
    run = forked(PACED, val_interval=1, epochs=10**4, target_score=-1e9)
    run.learn()
    assert run.outcome["stopped_by"] == "target_score"
    assert run.outcome["final_evaluation"]["Episodes"] >= 4


def test_code_that_watches_the_envs_step_keeps_them_here(forked):
    class Watching(Experiment):
        def collect_new_training_data(self):
            super().collect_new_training_data()

    (run := forked(cls=Watching)).learn()
    assert run.train_envs.steps == 75


def test_an_empty_subclass_of_the_collector_still_collects_ahead(forked):
    (run := forked(collector_type=type("Mine", (Collector,), {}))).learn()
    assert run.rollout_worker.fork_has_worked


def test_envs_that_a_script_rebuilds_are_collected_from(forked):
    (run := forked(epochs=1, val_interval=None)).learn()
    run.make_train_env, run.epochs = DrawsGlobally, 2
    run.init_envs()
    run.learn()
    assert run.progress.frames == {"Noise": 100, "DrawsGlobally": 100}


class Curriculum(ParameterDrift):
    def __call__(self, run):
        assert run.train_envs.call("action_space")


def test_a_callback_that_may_steer_the_envs_keeps_them_here_and_that_is_said(forked, capsys):
    (run := forked(callbacks=[Curriculum(1)], verbose=True)).learn()
    assert run.train_envs.steps == 75
    assert "Curriculum does not declare `only_observes`" in capsys.readouterr().out
    assert type("Renamed", (EMA,), {}).only_observes and not Callback.only_observes


def test_a_script_that_reaches_for_retired_envs_is_told_what_to_set(forked):
    (run := forked(epochs=1)).learn()
    with pytest.raises(ConfigError, match="Speedups.second_core = False"):
        run.train_envs.call("action_space")


def test_envs_that_a_script_has_set_up_are_the_ones_that_collect(forked):
    class Paid(Noise):
        pay = 0.0

        def set_pay(self, pay):
            self.pay = pay

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.pay, *rest

    run = forked(make_train_env=Paid, epochs=2, val_interval=None)
    run.train_envs.call("set_pay", 3.0)
    run.learn()
    assert {pay for one in stored(run.folder.path) for pay in one.rews[:, 0].tolist()} == {3.0}


def test_envs_that_a_script_has_put_in_place_are_the_ones_that_collect(forked):
    run = forked(make_train_env=Noise, epochs=2, val_interval=None)
    run.train_envs = own = run.val_envs
    run.learn()
    assert own.steps == 2 * run.train_timesteps_per_epoch


def test_an_evaluator_of_ones_own_validates_here(forked):
    class Worst(Evaluator):
        def score(self, metrics):
            return min(min(scores) for scores in self.episode_scores.values())

    run = forked(PACED, evaluator_type=Worst, val_interval=1, epochs=10**4, target_score=-1e9)
    run.learn()
    assert run.outcome["stopped_by"] == "target_score"


def test_a_stuck_validation_is_given_up_for_one_here(forked, monkeypatch):
    home = os.getpid()

    def at_home():
        return Noise() if os.getpid() == home else threading.Event().wait()

    monkeypatch.setattr(forks, "SILENT_SECONDS", 1.0)
    run = forked(PACED, make_val_env=at_home, val_interval=1, epochs=10**4, target_score=-1e9)
    with pytest.warns(AmagoWarning, match="validates is stuck"):
        run.learn()
    assert run.outcome["stopped_by"] == "target_score"


def test_a_daemon_does_not_fork(monkeypatch):
    torch.set_num_threads(2)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert not has_spare_core()


RANK_SCRIPT = """
import os, signal, sys
from amago_like.cli import main
from amago_like.engine.acting import second_core

second_core.has_spare_core = lambda: True  # as with two cores for each rank
usual = second_core.SecondCoreWorker.collect

def stopped_while_waiting(self, *arguments):
    if self._run.progress.epoch == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return usual(self, *arguments)

second_core.SecondCoreWorker.collect = stopped_while_waiting
sys.exit(main(["train", *sys.argv[1:]]))
"""


def test_ranks_save_when_one_is_stopped_as_it_waits(launch, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK_SCRIPT)
    arguments = train_arguments(tmp_path / "run", "--bind", AHEAD, epochs=9)
    ranks = [launch(script, *arguments, fork=True, **one) for one in two_ranks()]
    for rank in ranks:
        rank.finish(143)
    assert summary(tmp_path / "run")["gradient_steps"] == 8


@pytest.mark.extras
def test_ctrl_c_saves_and_a_kill_leaves_no_fork_behind(launch, tmp_path):
    flags = ("--bind", AHEAD, "--bind", PACED)
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        arguments = train_arguments(folder := tmp_path / number.name, *flags, epochs=10**6)
        child = launch("-m", "amago_like", "train", *arguments, OMP_NUM_THREADS=2)
        child.wait_for(functools.partial(metric_rows, folder, "val/Score"))
        assert len(others := child.descendants()) == 2
        if number == signal.SIGINT:
            os.killpg(child.process.pid, number)
        else:
            os.kill(child.process.pid, number)
        assert "Traceback" not in child.finish(status)
        wait_until(lambda others=others: all(map(is_gone, others)), 10)
