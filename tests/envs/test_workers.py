import multiprocessing
import random
import time

import gin
import pytest

from amago_like.errors import EnvError
from amago_like.utils import call_async_env
from tests.probes import Counter, Faulty, tagged_counter
from tests.support import stored


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("constructor", r"(?s)Traceback.*no simulator licence"),
        ("raise", r"(?s)Traceback.*in step.*the physics blew up"),
        ("exit", "died with exit code 17"),
        ("sleep", "no answer in 2 seconds.*step_timeout_seconds"),
    ],
)
def test_a_failing_worker_gives_a_timely_error_and_leaves_nothing(
    experiment, tmp_path, fault, message
):
    start, others = time.monotonic(), set(multiprocessing.active_children())
    with pytest.raises(EnvError, match=message):
        experiment(
            "WorkerProcesses.step_timeout_seconds = 2",
            make_train_env=[Counter, lambda: Faulty(fault)],
            parallel_actors=2,
            env_mode="async",
            val_interval=None,
        ).learn()
    assert time.monotonic() - start < 30
    assert set(multiprocessing.active_children()) == others
    assert [len(t) for t in stored(tmp_path / "run0")] == ([] if fault == "constructor" else [3, 3])


def test_bindings_and_class_references_reach_a_spawned_worker(experiment):
    gin.bind_parameter("Counter.lengths", range(6, 7))  # a value that gin cannot write as text
    run = experiment(
        "tagged_counter.tag = 41",
        "tagged_counter.env_type = @Counter",
        make_train_env=lambda: tagged_counter(),
        env_mode="async",
        async_env_mp_context="spawn",
        parallel_actors=1,
        val_interval=None,
    )
    run.collect_new_training_data()
    assert {(t.obs["observation"][0, 0], len(t)) for t in stored(run.folder.path)} == {(41, 6)}


def test_workers_follow_the_cores_and_draw_different_global_numbers(experiment):
    before = len(multiprocessing.active_children())
    run = experiment(
        "WorkerProcesses.workers = 2",
        make_train_env=lambda: Counter(tag=random.randrange(10**6)),
        env_mode="async",
        parallel_actors=7,
        val_interval=None,
    )
    assert len(multiprocessing.active_children()) == before + 2
    assert len(set(call_async_env(run.train_envs, "tag"))) == 7
