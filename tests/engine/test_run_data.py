"""What a run folder keeps when files go missing, the disk fills, or the folder is used again."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from amago_like import Run
from amago_like.engine.checkpoints.weights import read_weights
from amago_like.errors import AmagoWarning, ConfigError, EnvError
from amago_like.system.files import write_tensors
from tests.support import (
    CHILD_ENVIRONMENT,
    ROOT,
    metric_rows,
    same_weights,
    summary,
    train_arguments,
)


def weights(path):
    return read_weights(path)[0]


def test_without_its_states_a_run_goes_on_from_the_best_and_keeps_its_policies(experiment):
    (first := experiment(make_train_env="tests.probes:Counter", epochs=4)).learn()
    folder = first.folder
    first.progress.best_score = 1e9
    first.load_checkpoint(1)
    first.checkpointer.save_as_best(0)
    names = {"latest.pt": folder.latest, "policy_epoch_3.pt": folder.weights_of(3)}
    before = {name: weights(path) for name, path in names.items()}
    shutil.rmtree(folder.states)
    with pytest.warns(AmagoWarning, match="goes on from the best one.*are kept in"):
        again = experiment(make_train_env=first.make_train_env, run_name="run0", resume=True)
    assert again.progress.updates == 8
    again.learn()
    for name, saved in before.items():
        assert same_weights(weights(folder.ckpts / "kept/1" / name), saved)


@pytest.mark.parametrize("keep", [1, 5])
def test_without_any_checkpoint_a_trained_run_is_refused(experiment, keep):
    (first := experiment(val_interval=None, keep_checkpoints=keep)).learn()
    before = first.folder.latest.read_bytes()
    for place in first.folder.states.iterdir():
        shutil.rmtree(place)
    with pytest.raises(ConfigError, match="No checkpoint .* give --init-from"):
        experiment(run_name="run0", resume=True)
    assert first.folder.latest.read_bytes() == before and Run(first.folder.path).summary["epochs"]


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_over(experiment):
    (first := experiment(ckpt_interval=None)).learn()
    with pytest.warns(AmagoWarning, match="starts over"):
        experiment(run_name="run0", resume=True, seed=1).learn()
    kept = weights(first.folder.ckpts / "kept/1/latest.pt")
    assert same_weights(kept, first.policy.state_dict())


def test_a_run_may_learn_twice_and_be_continued_but_not_begun_again(experiment):
    (first := experiment(epochs=1)).learn()
    first.epochs = 2
    first.learn()
    (loaded := experiment(run_name="run0", epochs=3)).load_checkpoint(1)
    loaded.learn()
    with pytest.raises(ConfigError, match="already holds a run"):
        experiment(run_name="run0", epochs=1).learn()
    assert same_weights(weights(first.folder.latest), loaded.policy.state_dict())


def test_the_summary_is_never_stale_and_names_a_failure(experiment, train, tmp_path):
    def paused():
        experiment(run_name="run", resume=True, epochs=99, steps_per_run=4, **counts).learn()
        assert summary(run)["stopped_by"] == "steps_per_run"

    run, counts = tmp_path / "run", {"make_train_env": "tests.probes:Counter"}
    faulty = {"run_name": "run", "resume": True, "make_train_env": "tests.probes:Faulty"}
    for fault, error in (("constructor", OSError), ("reward", EnvError)):
        paused()
        with pytest.raises(error):
            experiment(**faulty, epochs=99, env_kwargs={"fault": fault}).learn()
        assert summary(run)["stopped_by"] == "error" and error.__name__ in summary(run)["error"]
    paused()
    rows = len(metric_rows(run))
    child = train(run, "--resume", epochs=10**6, steps_per_run=None)
    child.wait_for(lambda: len(metric_rows(run)) > rows + 5)
    child.process.send_signal(signal.SIGKILL)
    child.finish(status=None)
    assert not (run / "summary.json").exists()


@pytest.mark.parametrize("content", [[], {"format_version": 1}, {"stopped_by": []}])
def test_a_damaged_summary_is_replaced(experiment, content):
    (first := experiment(epochs=1)).learn()
    sound = summary(first.folder.path) if "stopped_by" in content else None
    first.folder.summary.write_text(json.dumps(sound | content if sound else content))
    with pytest.warns(AmagoWarning, match="summary.json is damaged.* It will be replaced"):
        experiment(run_name="run0", resume=True, epochs=1).learn()
    assert summary(first.folder.path)["stopped_by"] == "epochs"


@pytest.mark.parametrize("change", [{"parts": {}}, {"agent": []}, {"seed": torch.zeros(2)}])
def test_a_state_of_the_wrong_form_is_passed_over(experiment, change):
    (first := experiment(epochs=2)).learn()
    path = first.folder.state_of(1) / "state.pt"
    write_tensors(path, torch.load(path) | change)
    with pytest.warns(AmagoWarning, match="Falling back"):
        assert experiment(run_name="run0", resume=True).progress.updates == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_run_goes_on_when_its_output_cannot_be_written(launch, tmp_path):
    (script := tmp_path / "full.py").write_text(
        "import os, sys\nfrom amago_like.cli import main\n"
        "os.dup2(os.open('/dev/full', os.O_WRONLY), 1)\nsys.exit(main())"
    )
    said = launch(script, "train", *train_arguments(tmp_path / "run"), fork=True).finish()
    assert said.count("Cannot print (No space left on device)") == 1 and "Traceback" not in said
    assert summary(tmp_path / "run")["epochs"] == 3


ON_A_SMALL_DISK = """
import shutil, sys
from pathlib import Path
from gymnasium.spaces import Box
from amago_like import Experiment, load_config
from amago_like.errors import RunError
from tests.probes import Noise
from tests.support import TINY

def learn(name, limit, epochs):
    load_config(TINY, bindings=[f"DiskTrajDataset.dset_max_bytes = {limit}"])
    options = dict(epochs=epochs, keep_checkpoints=1, train_batches_per_epoch=1, val_interval=None)
    with Experiment(name, sys.argv[1], make_train_env=env, resume=True, **options) as run:
        run.learn()
    print("reached", run.progress.next_epoch)

env = lambda: Noise(Box(-1, 1, (400,)))
try:
    learn("greedy", 10**9, 1000)
except RunError as error:
    print(error)
    try:
        Path(sys.argv[1], "rest").write_bytes(bytes(10**7))
    except OSError:
        assert not shutil.disk_usage(sys.argv[1]).free
learn("greedy", 10**6, 50)
shutil.rmtree(Path(sys.argv[1], "greedy"))
Path(sys.argv[1], "rest").unlink()
learn("usual", None, 50)
"""


@pytest.mark.extras
def test_on_a_real_small_disk(tmp_path):
    """A run that has filled it resumes with a smaller buffer, and by default none fills it."""
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("needs to mount a tmpfs")
    command = [*mount, tmp_path, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path]
    done = subprocess.run(command, env=CHILD_ENVIRONMENT, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No space left on device" in done.stdout and done.stdout.count("reached 50") == 2
    assert "a step" in done.stdout and "of memory and 4.1" in done.stdout
    assert done.stderr.count("has filled its share of the disk, 4 MB") == 1
