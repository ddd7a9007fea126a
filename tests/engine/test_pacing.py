"""Actors and a learner as separate processes."""

import os
import signal
import threading
import time

import pytest

from amago_like.engine.checkpoints.weights import read_weights
from amago_like.errors import AmagoWarning
from amago_like.loading import TrajectoryWriter
from tests.support import is_gone, metric_rows, random_trajectory, stored, summary, wait_until

RATIO = "dataset/Replay Ratio"
BOUNDS = ("--bind", "Pacing.min_replay_ratio = 1", "--bind", "Pacing.max_replay_ratio = 2")


def actor_rows(run, number, key=None):
    return metric_rows(run, key, f"actors/metrics-{number}.jsonl")


@pytest.mark.extras
def test_actors_may_start_first_and_wait_for_a_slower_learner(train, tmp_path):
    run, flags = tmp_path / "run", ("--seed", 0, *BOUNDS)
    actors = [train(run, "--mode", "collect", *flags) for _ in range(2)]
    actors[0].wait_for(
        lambda: (
            actor_rows(run, 0, "time/env (seconds)") and actor_rows(run, 1, "time/env (seconds)")
        )
    )
    time.sleep(0.5)
    assert sum(map(len, stored(run))) <= 2 * 100  # an epoch each, and then they wait
    # Tiny batches make it the slow side by far.
    train(run, "--mode", "learn", *flags, epochs=80, batch_size=2, ckpt_interval=50).finish()
    for actor in actors:
        assert "Stopped after" in actor.finish()

    trajectories, rows = stored(run), metric_rows(run, RATIO)
    firsts = [trajectory.obs["observation"][0].tobytes() for trajectory in trajectories]
    assert len(set(firsts)) == len(firsts) and max(t.weights_version for t in trajectories) > 100
    slack = 4 * 100  # two epochs of each actor
    assert all(row[RATIO] * row["total_frames"] >= row["total_frames"] - slack for row in rows)
    assert 0 <= sum(map(len, trajectories)) - summary(run)["total_frames"] <= slack
    assert all(row["dataset/Policy Lag (updates)"] >= 0 for row in rows)
    assert actor_rows(run, 0, "time/waiting (seconds)")


@pytest.mark.extras
def test_the_learner_may_start_first_and_waits_for_slower_actors_that_come_and_go(train, tmp_path):
    run, slow = tmp_path / "run", ("--bind", "Noise.step_seconds = 0.002", *BOUNDS)
    learner = train(run, "--mode", "learn", *BOUNDS, epochs=25)
    learner.wait_for((run / "ckpts/latest/policy.pt").exists)
    leaver = train(run, "--mode", "collect", *slow)
    learner.wait_for(lambda: metric_rows(run, "train-update/Loss"))
    leaver.process.kill()
    joiner = train(run, "--mode", "collect", *slow)
    learner.finish()
    joiner.finish()
    assert (
        summary(run)["gradient_steps"] == 100 and summary(run)["seconds_by_activity"]["waiting"] > 1
    )
    assert all(row[RATIO] <= 2 for row in metric_rows(run, RATIO))


@pytest.mark.extras
def test_one_command_supervises_the_group_and_leaves_no_process(train, tmp_path):
    run = tmp_path / "run"
    learner = train(run, "--actors", 2, *BOUNDS, epochs=10**6, ckpt_interval=100)
    learner.wait_for(lambda: actor_rows(run, 1) and actor_rows(run, 2))
    actors = [child for child in learner.descendants() if "spawn_main" in " ".join(child.cmdline())]
    assert len(actors) == 2
    actors[0].kill()
    learner.wait_for(lambda: actor_rows(run, 3))
    family = learner.descendants()
    os.killpg(learner.process.pid, signal.SIGINT)
    output = learner.finish(status=130)
    assert "is being replaced" in output and "Traceback" not in output
    wait_until(lambda: all(map(is_gone, family)), 10)
    assert summary(run)["stopped_by"] == "SIGINT"


def test_an_actor_warns_when_weights_stop_coming_and_never_floods_the_disk(experiment):
    bindings = ("Pacing.stale_seconds = 0.2", "DiskTrajDataset.dset_max_size = 40")
    roles = {"always_load_latest": True, "always_save_latest": False, "train_batches_per_epoch": 0}
    actor = experiment(*bindings, **roles, ckpt_interval=None, epochs=10**6, max_minutes=0.02)
    with pytest.warns(AmagoWarning) as caught:
        actor.learn()
    assert sum("Is the learner running" in str(warning.message) for warning in caught) == 1
    assert 40 <= len(stored(actor.folder.path)) < 80


def test_a_learner_warns_of_silence_and_lag_and_counts_each_frame_once(experiment, tmp_path):
    def deliver():
        with TrajectoryWriter(tmp_path / "r" / "buffer" / "fifo") as writer:
            writer.write([random_trajectory(5, weights_version=0)] * 4)

    bindings = ("Pacing.stale_seconds = 0.1", "Pacing.max_lag_epochs = 1")
    options = {"train_timesteps_per_epoch": 0, "run_name": "r", "resume": True}
    learner = experiment(*bindings, **options)
    threading.Timer(1, deliver).start()
    with pytest.warns(AmagoWarning, match="Is an actor running"):
        learner.learn()
    deliver()
    with pytest.warns(AmagoWarning) as caught:
        experiment(*bindings, **options, epochs=4).learn()
    assert any("weights 12 updates old" in str(warning.message) for warning in caught)
    facts = read_weights(learner.folder.latest)[1]
    assert (facts["frames"], facts["updates"], facts["finished"]) == (40, 16, True)


def test_a_learner_with_old_data_notices_that_its_actors_are_gone(experiment, tmp_path):
    with TrajectoryWriter(tmp_path / "r" / "buffer" / "fifo") as writer:
        writer.write([random_trajectory(5, weights_version=0)] * 4)
    options = {"train_timesteps_per_epoch": 0, "run_name": "r"}
    learner = experiment("Pacing.stale_seconds = 0.001", **options)
    with pytest.warns(AmagoWarning, match="Is an actor running"):
        learner.learn()
    lag = "dataset/Policy Lag (updates)"
    assert [row[lag] for row in metric_rows(learner.folder.path, lag)] == [0, 4, 8]
