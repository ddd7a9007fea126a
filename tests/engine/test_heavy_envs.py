"""Simulators that are dear to build, allow one copy, hang or exit."""

import ctypes
import fcntl
import json
import multiprocessing
import signal
import sys
import time

import pytest

from amago_like import Run, train
from amago_like.errors import EnvError
from tests.methods.presets import DREAMER, PPO
from tests.probes import Counter
from tests.support import TINY, stored


class Watched(Counter):
    copies = []

    def __init__(self):
        super().__init__()
        self.steps = 0
        self.copies.append(self)

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Licensed(Counter):
    def __init__(self, file):
        super().__init__(lengths=(30, 5))
        self.licence = open(file, "w")  # noqa: SIM115
        try:
            fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self):
        self.licence.close()


class Quits(Counter):
    def __init__(self, where):
        super().__init__()
        setattr(self, where, lambda *_, **__: sys.exit(0))
        if where == "constructor":
            sys.exit(0)


class Hangs(Counter):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        print("hanging", flush=True)
        if self.how == "in C":  # a lock that is taken twice, which no signal interrupts
            lock, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            for _ in range(2):
                library.pthread_mutex_lock(lock)
        time.sleep(600)


def never_stepped():
    counts, Watched.copies = [copy.steps for copy in Watched.copies], []
    return counts.count(0)


def test_at_most_one_env_is_built_and_never_stepped(experiment, tmp_path):
    never_stepped()
    (run := experiment("Speedups.second_core = True", make_train_env=Watched)).learn()
    assert never_stepped() == 1
    options = {"run_name": run.run_name, "resume": True, "start_collecting_at_epoch": float("inf")}
    experiment(make_train_env=[Watched] * 4, val_interval=None, epochs=4, **options).learn()
    assert len(Watched.copies) == 1
    never_stepped()
    assert Run(run.folder.path).evaluate(1)["score"] == 6
    assert len(Watched.copies) == 2 and never_stepped() == 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_script_may_still_step_the_envs_of_a_run_that_collects_nothing(experiment, mode):
    run = experiment(make_train_env=Counter, train_timesteps_per_epoch=0, env_mode=mode)
    _, (returns, _) = run.interact(run.train_envs, 8)
    assert [history.data for history in returns] == [{"Counter": [6, 15]}] * 4


@pytest.mark.parametrize(
    "method", [(), ("Experiment.env_mode = 'async'",), PPO, DREAMER], ids=range(4)
)
def test_the_one_copy_trains_and_is_scored(tmp_path, method, capsys):
    settings = {"parallel_actors": 1, "train_timesteps_per_epoch": 12, "epochs": 8}
    settings |= {"val_interval": 1, "train_batches_per_epoch": 2, "verbose": False}
    options = {"env_kwargs": {"file": tmp_path / "licence"}, "run_dir": tmp_path / "run"}
    run = train(Licensed, config=TINY, bind=method, settings=settings, **options)
    assert "can be built (BlockingIOError" in capsys.readouterr().err
    assert run.score == (465 + 15) / 2 and run.evaluate(1)["score"] == 465
    assert run.summary["total_frames"] >= 84
    if method != PPO:
        episodes = stored(run.path)
        assert any(len(one) == 30 and one.terminated for one in episodes)
        for one in episodes:  # no step of an evaluation is among them
            assert one.obs["observation"][:, 2].tolist() == list(range(len(one) + 1))


def test_a_second_copy_that_fails_names_the_setting(tmp_path):
    with pytest.raises(EnvError, match="BlockingIOError.*parallel_actors = 1"):
        train(Licensed, config=TINY, env_kwargs={"file": tmp_path / "x"}, run_dir=tmp_path / "a")


@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_an_env_that_exits_is_an_error(experiment, where):
    with pytest.raises(EnvError, match=r"called sys.exit\(0\), in .*test_heavy_envs.py, line"):
        experiment(make_train_env=Quits, env_kwargs={"where": where}).learn()


def test_a_signal_to_an_envs_own_process_is_not_heard_by_the_run(experiment):
    def descriptor_in_a_fork():
        sys.exit(signal.set_wakeup_fd(-1) != -1)

    with experiment().stopper.request.listening():
        (child := multiprocessing.get_context("fork").Process(target=descriptor_in_a_fork)).start()
        child.join()
    assert child.exitcode == 0


@pytest.mark.extras
def test_a_second_signal_ends_a_run_whose_env_hangs(train, tmp_path):
    env = {"make_train_env": f"'{__name__}:Hangs'"}
    children = [
        train(tmp_path / how, "--config=popgym", **env, env_kwargs=json.dumps({"how": how}))
        for how in ("in Python", "in C")
    ]
    for child in children:
        child.wait_for(lambda child=child: "hanging" in child.output)
    for _ in range(2):
        time.sleep(1.2)
        for child in children:
            assert child.process.poll() is None
            child.process.send_signal(signal.SIGTERM)
    for child in children:
        child.finish(status=143, seconds=30)
