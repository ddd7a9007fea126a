"""Stopping and resuming, within one process."""

import os
import shutil
import signal
import warnings

import numpy as np
import pytest
import torch

from amago_like import Agent, Experiment
from amago_like.engine import Callback
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading import DiskTrajDataset, TrajectoryWriter
from amago_like.nets.traj_encoders import GRUTrajEncoder
from tests.support import fingerprint, metric_rows, random_trajectory, same_weights, stored

pytestmark = pytest.mark.filterwarnings("ignore:Settings have changed")


@pytest.fixture
def offline(experiment, tmp_path):
    with TrajectoryWriter(tmp_path / "data" / "buffer" / "protected") as writer:
        writer.write([random_trajectory(2 + seed % 12, seed=seed) for seed in range(40)])

    def make(**options):
        fixed = {"dataset": DiskTrajDataset(tmp_path, "data"), "train_timesteps_per_epoch": 0}
        return experiment(**fixed | {"epochs": 4, "lr_decay_after": 12} | options)

    return make


def rates(run):
    rows = metric_rows(run.folder.path, "train-update/Learning Rate")
    return [(row["gradient_steps"], row["train-update/Learning Rate"]) for row in rows]


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer_type": "muon"}, {"batches_per_update": 3}, {"mixed_precision": "fp16"}],
    ids=str,
)
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(offline, options):
    unbroken = offline(**options)
    unbroken.learn()
    for epochs, seed in [(1, 0), (3, None), (4, None)]:
        resumed = offline(run_name="r", resume=True, epochs=epochs, seed=seed, **options)
        resumed.learn()
    assert same_weights(resumed.policy.state_dict(), unbroken.policy.state_dict())
    assert (
        rates(resumed) == rates(unbroken) and resumed.outcome["score"] == unbroken.outcome["score"]
    )


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_finishes_the_update_and_the_rest_of_the_epoch_is_not_lost(
    offline, number, raised
):
    class Signalled(Experiment):
        def train_step(self, batch, log_step):
            if self.progress.batches == 4:
                os.kill(os.getpid(), number)
            return super().train_step(batch, log_step)

    handler, options = signal.getsignal(number), {"batches_per_update": 2, "ckpt_interval": 100}
    unbroken, stopped = offline(**options), offline(cls=Signalled, run_name="r", **options)
    unbroken.learn()
    with pytest.raises(raised):
        stopped.learn()
    assert stopped.progress.batches == 6 and signal.getsignal(number) is handler
    resumed = offline(run_name="r", resume=True, **options)
    resumed.learn()
    assert same_weights(resumed.policy.state_dict(), unbroken.policy.state_dict())


def test_counters_and_exploration_go_on_and_no_episode_is_stored_twice(experiment):
    for epochs in (1, 2, 3):
        run = experiment(run_name="r", resume=True, epochs=epochs)
        assert run.epoch == epochs - 1
        assert run.train_envs._exploration.global_step == 25 * (epochs - 1)
        run.learn()
    shutil.rmtree(run.folder.states_by_epoch()[2])  # as if killed just before that checkpoint
    run = experiment(run_name="r", resume=True, epochs=3)
    run.learn()
    assert (run.outcome["total_frames"], run.outcome["gradient_steps"]) == (300, 12)
    firsts = [trajectory.obs["observation"][0].tobytes() for trajectory in stored(run.folder.path)]
    assert len(set(firsts)) == len(firsts) > 50
    assert [step for step, _ in rates(run)] == list(range(1, 13))
    assert metric_rows(run.folder.path, "train-update/Loss", "metrics.abandoned.jsonl")


def test_resuming_an_empty_folder_is_a_plain_start_and_a_finished_run_trains_no_more(experiment):
    plain, resumed = experiment(), experiment(run_name="r", resume=True)
    plain.learn()
    resumed.learn()
    again = experiment(run_name="r", resume=True)
    again.learn()
    assert list(map(fingerprint, stored(again.folder.path))) == list(
        map(fingerprint, stored(plain.folder.path))
    )
    assert same_weights(again.policy.state_dict(), plain.policy.state_dict())


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = bytes(200 * [7])
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        flip_a_byte,
        lambda path: os.truncate(path, 999),
        lambda path: torch.save(os.getcwd, path),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_for_a_whole_one(experiment, damage):
    first = experiment(run_name="r")
    first.learn()
    damage(first.folder.states_by_epoch()[2] / "state.pt")
    with pytest.warns(AmagoWarning, match="r_epoch_2.*Falling back"):
        resumed = experiment(run_name="r", resume=True)
    assert (resumed.epoch, resumed.grad_update_counter) == (2, 8)


def test_a_run_never_quietly_starts_over_or_reads_a_newer_format(experiment):
    first = experiment(run_name="r", epochs=1, val_interval=None)
    first.learn()
    path = first.folder.states_by_epoch()[0] / "state.pt"
    torch.save({"format_version": 2}, path)
    with pytest.raises(ConfigError, match="format version 2"):
        experiment(run_name="r", resume=True)
    path.unlink()
    with pytest.warns(AmagoWarning), pytest.raises(ConfigError, match="No checkpoint.*is whole"):
        experiment(run_name="r", resume=True)


def test_changed_settings_are_listed_and_take_effect(experiment):
    experiment(run_name="r").learn()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = experiment("Agent.tau = 0.5", run_name="r", resume=True, learning_rate=0.25)
    (message,) = (str(w.message) for w in caught if w.category is AmagoWarning)
    assert message.splitlines()[1:] == [
        "  Agent.tau: 0.003 -> 0.5",
        "  Experiment.learning_rate: 0.001 -> 0.25",
    ]
    assert run.optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    ("bindings", "options", "named"),
    [
        (["Actor.d_hidden = 16"], {}, "Actor.d_hidden: 32 -> 16"),
        (["TformerTrajEncoder.n_heads = 4"], {}, "n_heads: 2 -> 4"),
        ([], {"optimizer_type": "muon"}, "optimizer_type"),
        ([], {"traj_encoder_type": GRUTrajEncoder}, "traj_encoder_type"),
    ],
)
def test_a_setting_that_cannot_fit_the_checkpoint_is_refused_by_name(
    experiment, bindings, options, named
):
    first = experiment(run_name="r", epochs=1)
    first.learn()
    config = first.folder.config.read_text()
    with pytest.raises(ConfigError, match=f"(?s)does not fit.*{named}"):
        experiment(*bindings, run_name="r", resume=True, **options)
    assert first.folder.config.read_text() == config


def test_the_last_checkpoints_and_the_best_are_kept(experiment):
    class PeaksAtEpochTwo(Experiment):
        def policy_metrics(self, returns, specials):
            return {"Average Total Return (Across All Env Names)": -abs(self.epoch - 2)}

    run = experiment(cls=PeaksAtEpochTwo, epochs=6, keep_checkpoints=2, val_interval=1)
    run.learn()
    assert (
        list(run.folder.states_by_epoch()) == [4, 5]
        and len(list(run.folder.weights.iterdir())) == 2
    )
    run.load_checkpoint_from_path(run.folder.best)
    assert run.grad_update_counter == 8 and run.epoch == 6


def test_the_loaders_restore_what_they_promise_and_tell_the_agent(experiment):
    class Told(Agent):
        def on_checkpoint_loaded(self, is_resume=False):
            self.told = is_resume

    source = experiment(run_name="r")
    source.learn()
    run = experiment(run_name="r", agent_type=Told)
    run.load_checkpoint(1, resume_training_state=False)
    assert (run.epoch, run.grad_update_counter, run.policy.told) == (1, 0, False)
    run.load_checkpoint(1)
    assert (run.epoch, run.grad_update_counter, run.policy.told) == (2, 8, True)
    with pytest.raises(ConfigError, match=r"has epochs \[0, 1, 2\], but not 9"):
        run.load_checkpoint(9)

    fresh = experiment(init_from=source.folder.path, seed=5)
    assert same_weights(fresh.policy.state_dict(), source.policy.state_dict())
    assert fresh.grad_update_counter == fresh.epoch == 0 and not fresh.optimizer.state


def test_a_resume_never_replaces_the_best_policy_with_a_worse_one(experiment):
    class PeaksAtTheFirstEnd(Experiment):
        def policy_metrics(self, returns, specials):
            peak = np.float64(self.grad_update_counter == 12)
            return {"Average Total Return (Across All Env Names)": peak}

    for epochs in (3, 5):
        run = experiment(cls=PeaksAtTheFirstEnd, run_name="r", resume=True, epochs=epochs)
        run.learn()
    run.load_checkpoint_from_path(run.folder.best)
    assert run.grad_update_counter == 12


def test_a_resume_follows_the_branch_that_was_trained_last(experiment):
    run = experiment(run_name="r", epochs=5)
    run.learn()
    run.load_checkpoint(0)
    run.epochs = 2
    run.learn()
    assert experiment(run_name="r", resume=True).epoch == 2
    assert len(list(run.folder.states.iterdir())) == 5


def test_state_that_could_not_be_loaded_is_refused_when_it_is_saved(experiment):
    class Hoarder(Callback):
        __call__ = load_state_dict = print

        def state_dict(self):
            return {"seen": [np.zeros(1)]}

    with pytest.raises(ConfigError, match="Hoarder holds a ndarray"):
        experiment(callbacks=[Hoarder()]).save_checkpoint()


@pytest.mark.parametrize("phase", ["collect_new_training_data", "evaluate_final"])
def test_a_signal_in_any_phase_saves_all_frames_and_is_not_swallowed(experiment, phase):
    def signalled(self):
        if self.epoch == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return getattr(Experiment, phase)(self)

    run = experiment(cls=type("Signalled", (Experiment,), {phase: signalled}), run_name="r")
    with pytest.raises(SystemExit):
        run.learn()
    assert run.outcome["stopped_by"] == "SIGTERM"
    assert experiment(run_name="r", resume=True).progress.frames == run.progress.frames


def test_a_fault_in_validation_saves_the_run(experiment):
    class Unlucky(Experiment):
        def evaluate_val(self):
            assert self.epoch < 2

    with pytest.raises(AssertionError):
        experiment(cls=Unlucky, run_name="r", ckpt_interval=100).learn()
    assert experiment(run_name="r", resume=True).grad_update_counter == 8


def test_a_run_resumed_as_a_learner_does_not_count_its_own_frames_again(experiment):
    experiment(run_name="r").learn()
    learner = experiment(run_name="r", resume=True, epochs=4, train_timesteps_per_epoch=0)
    learner.learn()
    assert learner.outcome["total_frames"] == 300
