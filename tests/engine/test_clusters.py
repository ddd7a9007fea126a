"""Clocks that differ, network file systems, launchers and hosts that share nothing."""

import builtins
import errno
import math
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

from amago_like.engine.distributed.actors import place_actors
from amago_like.engine.distributed.exchange import DiskWeights, LearnerStatus
from amago_like.engine.run.role import Role
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import BatchSize, DiskTrajDataset, TrajectoryWriter, read_trajectories
from amago_like.loading.replay import folder as watching
from tests.methods.presets import PPO
from tests.support import (
    CHILD_ENVIRONMENT,
    ROOT,
    TINY,
    random_trajectory,
    rank_environment,
    stored,
    summary,
    train_arguments,
    two_ranks,
)

LEARNER = {"start_collecting_at_epoch": math.inf, "val_interval": None, "run_name": "run"}


@pytest.fixture
def shift_clock(monkeypatch):
    def shift(seconds, real=time.time_ns):
        monkeypatch.setattr(time, "time_ns", lambda: real() + seconds * 10**9)
        monkeypatch.setattr(time, "time", lambda: real() / 1e9 + seconds)

    return shift


def add_file(writer, length):
    writer.write([random_trajectory(length)])
    writer.flush()


@pytest.mark.parametrize("seconds", [-7200, -600, 600, 7200])
def test_each_file_is_counted_once_whatever_the_clocks(experiment, tmp_path, shift_clock, seconds):
    def resumed(epochs):
        shift_clock(0)
        (run := experiment(**LEARNER, resume=True, epochs=epochs)).learn()
        return run.progress.frames.total()

    shift_clock(seconds)
    fifo = tmp_path / "run/buffer/fifo"
    early, late = TrajectoryWriter(fifo), TrajectoryWriter(fifo)
    add_file(early, 1000)
    shift_clock(0)
    experiment(run_name="run", epochs=1).learn()  # a trainer, which counts its own 100 frames
    for epochs, (writer, shift) in enumerate([(late, -seconds), (early, seconds), (late, 0)], 2):
        shift_clock(shift)
        add_file(writer, 7)
        assert resumed(epochs) == 100 + 7 * (epochs - 1)


@pytest.mark.parametrize("seconds", [-7200, 7200])
def test_an_actor_knows_which_of_its_files_are_counted(experiment, shift_clock, seconds):
    class Actor(Experiment):
        def start(self):
            self.take_role(Role.ACTOR)
            super().start()

    learner = experiment("Pacing.min_replay_ratio = 1e-9", **LEARNER, epochs=1)
    learner.write_latest_policy()
    actors = [experiment(cls=Actor, run_name="run") for _ in range(2)]
    for actor, shift in zip(actors, (seconds, 0), strict=True):
        shift_clock(shift)
        actor.collect_new_training_data()
        actor.read_latest_policy()
    learner.learn()
    shift_clock(seconds)
    actors[0].collect_new_training_data()
    actors[0].read_latest_policy()
    unread = sum(file.frames for file in actors[0].pacing._uncounted)
    written = sum(map(len, stored(learner.folder.path)))
    assert 0 < unread == written - learner.progress.frames.total()


def test_files_keep_their_order_on_a_machine_whose_clock_is_behind(tmp_path, shift_clock):
    for length, seconds in enumerate([7200, 0, -7200], 1):
        shift_clock(seconds)
        add_file(TrajectoryWriter(tmp_path), length)
    assert list(map(len, read_trajectories(tmp_path))) == [1, 2, 3]


def test_a_partial_file_goes_only_once_it_has_been_watched_for_long(tmp_path, monkeypatch):
    (partial := tmp_path / ".a.partial").touch()
    os.utime(partial, (0, 0))
    monkeypatch.setattr(watching, "ABANDONED_AFTER_SECONDS", 0.05)
    (watch := watching.FolderWatch(tmp_path)).names_if_changed()
    assert partial.exists()
    time.sleep(0.06)
    assert watch.names_if_changed() == set() and not partial.exists()


@pytest.fixture
def failures(monkeypatch):
    """Each error number in this list fails one opening of a file for reading."""
    numbers, real = [], builtins.open

    def opening(path, mode="r", *args, **kwargs):
        if numbers and mode == "rb" and str(path).endswith((".safetensors", ".pt")):
            raise OSError(number := numbers.pop(), os.strerror(number))
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", opening)
    return numbers


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_no_file_is_given_up_for_an_error_that_passes(tmp_path, failures, number, monkeypatch):
    monkeypatch.setattr(watching, "_TRUST_SECONDS", 0)
    data = DiskTrajDataset(tmp_path, "run", cache_bytes=0)
    data.configure(1, 4, "none", True)
    for length in (3, 4):
        add_file(TrajectoryWriter(data.fifo_path), length)
    failures += [number] * 2
    assert len(data.store) == 2 and not failures
    failures += [number] * 4
    with pytest.warns(AmagoWarning, match="for now .* will be tried again"):
        data.sample_batch(BatchSize(8, 1), 0)
    assert len(data.store) == 1
    data.on_end_of_collection()
    assert len(data.store) == 2 and data.arrivals.frames.total() == 7

    layer, weights = torch.nn.Linear(1, 1), DiskWeights(tmp_path / "policy.pt")
    weights.publish(layer, LearnerStatus(5))
    assert weights.fetch(layer) and not weights.has_new_weights()
    weights.publish(layer, LearnerStatus(6))
    failures += [number] * 5
    with pytest.warns(AmagoWarning, match="Cannot read the latest weights"):
        assert weights.fetch(layer) is None
    assert weights.has_new_weights() and weights.fetch(layer).updates == 6


def test_a_file_that_shrinks_under_a_reader_is_dropped(tmp_path):
    data = DiskTrajDataset(tmp_path, "run", cache_bytes=0)
    data.configure(1, 4, "none", True)
    for length in (3, 4):
        add_file(TrajectoryWriter(data.fifo_path), length)
    os.truncate(data.store.fifo.shards[1].path, 0)
    with pytest.warns(AmagoWarning, match="cut short"):
        assert data.sample_batch(BatchSize(8, 1), 0).lengths.tolist() == [3] * 8


def test_ppo_says_when_most_of_its_actors_data_is_too_old(experiment):
    actor = experiment(*PPO, run_name="run", always_load_latest=True, train_batches_per_epoch=0)
    learner = experiment(*PPO, **LEARNER)
    learner.progress.updates = 50
    with pytest.warns(AmagoWarning, match="Most of the actors' fragments arrive too old"):
        for _ in range(6):
            actor.collect_new_training_data()
            learner.data.on_end_of_collection(learner)


@pytest.mark.extras
def test_the_launchers_precision_and_accumulation_are_honoured(launch, tmp_path):
    flags = ("--mixed_precision", "bf16", "--gradient_accumulation_steps", 4, "--num_processes", 1)
    script = (ROOT / "examples/train.py", *train_arguments(tmp_path / "run"))
    said = launch("-m", "accelerate.commands.launch", *flags, *script).finish()
    assert "mixed precision: bf16" in said and summary(tmp_path / "run")["gradient_steps"] == 3


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("USE_FSDP", "true", "--use_fsdp"),
        ("USE_DEEPSPEED", "true", "--use_deepspeed"),
        ("DYNAMO_BACKEND", "INDUCTOR", "--dynamo_backend"),
        ("MIXED_PRECISION", "fp8", "--mixed_precision fp8"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(experiment, monkeypatch, name, value, flag):
    monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(ConfigError, match=f"{flag}.* not supported"):
        experiment()


def test_a_binding_wins_over_the_launcher_and_says_so(experiment, monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    with pytest.warns(AmagoWarning, match="--gradient_accumulation_steps 4 is not used"):
        (run := experiment(batches_per_update=2, epochs=1)).learn()
    assert run.progress.updates == 2


def test_actors_take_the_gpus_that_the_learner_leaves(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert place_actors(3, None, gpus=3) == ["5", "7", "5"]
    assert place_actors(2, [0, 2], gpus=3) == ["4", "7"] and place_actors(1, [], gpus=3) == [""]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert place_actors(4, None, gpus=3) == ["4", "5", "7", "4"]
    assert place_actors(1, None, gpus=0) == [None]
    with pytest.raises(ConfigError, match="actor_gpus has 3, but there are 3"):
        place_actors(1, [3], gpus=3)


def test_a_mac_trains_on_its_cpu(launch, tmp_path):
    (script := tmp_path / "mac.py").write_text(
        "import accelerate.state, torch\nfrom amago_like import Experiment\n"
        "accelerate.state.is_mps_available = torch.backends.mps.is_available = lambda: True\n"
        "print('device', Experiment().DEVICE)"
    )
    assert "device cpu" in launch(script, fork=True, CUDA_VISIBLE_DEVICES="").finish()


SLOW_RANK = """
import os, sys, time, torch
from amago_like import Experiment, load_config

class Slow(Experiment):
    def init_dsets(self):
        time.sleep(4 * self.ranks.is_main)
        return super().init_dsets()

    def collect_new_training_data(self):
        if sys.argv[2] == "fails" and self.ranks.is_main:
            torch.distributed.destroy_process_group = lambda: time.sleep(600)  # as NCCL's does
            raise ArithmeticError("on one rank")
        super().collect_new_training_data()

load_config(sys.argv[1])
limit = {"hangs": 0.04}.get(sys.argv[2])
Slow(ckpt_base_dir=sys.argv[2], rank_timeout_minutes=limit, epochs=1).learn()
"""


@pytest.mark.extras
def test_a_wait_has_a_limit_only_if_asked_and_a_failed_rank_exits_at_once(launch, tmp_path):
    (script := tmp_path / "slow.py").write_text(SLOW_RANK)
    ranks = {
        fate: [launch(script, TINY, fate, fork=True, **variables) for variables in two_ranks()]
        for fate in ("fails", "hangs")
    }
    ranks["fails"][0].finish(status=1, seconds=60)
    assert "lost contact" in ranks["fails"][1].finish(status=1, seconds=60)
    assert "Timed out" in ranks["hangs"][1].finish(status=1, seconds=60).replace("timed", "Timed")


TWO_HOSTS = """
set -e
ip link set lo up
unshare -n sleep 300 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
there="nsenter -t $other -n"
ip link add wire type veth peer name wire netns $other
ip address add 10.9.0.1/24 dev wire && ip link set wire up
$there sh -c 'ip link set lo up && ip address add 10.9.0.2/24 dev wire && ip link set wire up'
(cd b && RANK=1 exec $there "$@") & second=$!
(cd a && exec "$@")
wait $second
"""


@pytest.mark.extras
def test_two_hosts_with_their_own_folders_train_and_resume(tmp_path):
    """Each host is a network namespace, and nothing but a wire joins them."""

    def on_both(*command):
        own = {"MASTER_ADDR": "10.9.0.1", "GLOO_SOCKET_IFNAME": "wire", "LOCAL_WORLD_SIZE": 1}
        variables = {k: str(v) for k, v in (rank_environment(0, 2, 29500) | own).items()}
        options = {"env": CHILD_ENVIRONMENT | variables, "cwd": tmp_path, "timeout": 200}
        command = ["unshare", "-rn", "bash", "-c", TWO_HOSTS, "hosts", *command]
        return subprocess.run(command, capture_output=True, text=True, **options)

    for host in "ab":
        (tmp_path / host).mkdir()
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or on_both("true").returncode:
        pytest.skip("needs network namespaces")
    for epochs in (2, 4):
        arguments = train_arguments("run", "--resume", "--config=popgym", epochs=epochs)
        done = on_both(sys.executable, "-m", "amago_like", "train", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        outcome = summary(tmp_path / "a/run")
        assert (outcome["world_size"], outcome["gradient_steps"]) == (2, 4 * epochs)
    assert "Resuming" in done.stdout and not list((tmp_path / "b").rglob("*.pt"))
    assert stored(tmp_path / "a/run") and stored(tmp_path / "b/run")
    arguments = train_arguments("tuned", "--init-from", "run", epochs=1)
    done = on_both(sys.executable, "-m", "amago_like", "train", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
