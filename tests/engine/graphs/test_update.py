"""Training by replays is eager training."""

import pytest
import torch

from amago_like import Experiment
from amago_like.engine import Callback
from amago_like.engine.graphs import update
from tests import simulated_cuda
from tests.engine.graphs.cases import (
    AUTO,
    BOX,
    EAGER,
    METHODS,
    QUIET,
    RECORDING,
    ReadsOnTheHost,
    Undeclared,
    encoder,
    shake,
)

pytestmark = pytest.mark.gpu
SCHEDULE = ("Experiment.lr_warmup_steps = 12", "Experiment.lr_decay_after = 16")
EIGHT_AN_EPOCH = ("Experiment.train_batches_per_epoch = 8", "FragmentDataset.minibatches = 2")
CASES = {
    **METHODS,
    "auto, bf16, accumulating": (
        *(*AUTO, *BOX, *encoder("Identity")),
        *("Experiment.mixed_precision = 'bf16'", "Experiment.batches_per_update = 3"),
    ),
}


class Spoiling(Experiment):
    """Batch 20 has NaNs."""

    def train_step(self, batch, log_step):
        if self.progress.batches == 20:
            batch.obs["observation"][0] = torch.nan
        return super().train_step(batch, log_step)


def outcome(run):
    counts = run.progress.updates, run.progress.trained_timesteps, run.learner.skipped
    return run.policy.state_dict(), counts, run.lr_schedule.get_last_lr()


def assert_same(first, second):
    # A GPU sums in no fixed order, and Adam turns a gradient's last digit into a whole step.
    close = {"rtol": 1e-4, "atol": 2e-5 if simulated_cuda.is_installed() else 5e-3}
    torch.testing.assert_close(outcome(first), outcome(second), **close)


@pytest.mark.filterwarnings("ignore:The loss or its gradient was NaN", "ignore:Settings have")
@pytest.mark.parametrize("case", CASES)
def test_replays_follow_the_schedule_a_skipped_step_and_a_resume(experiment, monkeypatch, case):
    def trained(name):
        bindings = (*CASES[case], *RECORDING, *QUIET, *SCHEDULE, *EIGHT_AN_EPOCH)
        for epochs in (6, 8):
            run = experiment(*bindings, cls=Spoiling, run_name=name, resume=True, epochs=epochs)
            run.learn()
            assert run.update_graph.why_off is None
            assert run.update_graph.replays >= {6: 20, 8: 5}[epochs]
        return run

    replayed = trained("replayed")
    monkeypatch.setattr(update, "record", lambda work, _: work)
    assert_same(replayed, trained("eager"))
    assert replayed.learner.skipped == 1


@pytest.mark.filterwarnings("ignore:The loss or its gradient was NaN")
@pytest.mark.parametrize("method", METHODS)
def test_a_flat_gradient_makes_the_usual_update(experiment, method):
    usual = (*METHODS[method], *SCHEDULE, *EIGHT_AN_EPOCH, "Experiment.batches_per_update = 2")
    runs = [
        experiment(*usual, *more, cls=Spoiling, val_interval=None) for more in (EAGER, RECORDING)
    ]
    for run in runs:
        shake(run.policy)  # or some gradients are only rounding errors, which Adam would blow up
        run.learn()
    assert runs[1].update_graph.replays == 0 < runs[1].learner.skipped  # every step is logged
    torch.testing.assert_close(*map(outcome, runs), rtol=1e-3, atol=1e-3)


SMALL = (*AUTO, *encoder("Identity"), *QUIET, *EIGHT_AN_EPOCH, "Agent.use_multigamma = False")


def test_a_graphed_run_equals_a_plain_one_though_settings_and_weights_change(experiment):
    class Meddler(Callback):
        def __call__(self, run):
            if run.epoch == 1:
                run.policy.critic_loss_weight = 0.1
            if run.epoch == 3:
                run.load_checkpoint_from_path(run.folder.state_of(2))

    runs = [experiment(*SMALL, *on, callbacks=[Meddler()], epochs=8) for on in (EAGER, RECORDING)]
    for run in runs:
        run.learn()
    assert runs[1].update_graph.recordings >= 3
    torch.testing.assert_close(*map(outcome, runs), rtol=1e-3, atol=1e-3)


class CountsInPython(Undeclared):
    pure = fixed_shapes = True
    calls = []

    def inner_forward(self, *args, **kwargs):
        self.calls.append(None)
        return super().inner_forward(*args, **kwargs) * (1 + len(self.calls) % 2 * 9)


class OwnLoss(Experiment):
    def compute_loss(self, batch, log_step):
        return super().compute_loss(batch, log_step)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tstep_encoder_type": Undeclared}, "nothing is graphed, since Undeclared"),
        ({"tstep_encoder_type": ReadsOnTheHost}, "Updates are not graphed: "),
        ({"tstep_encoder_type": CountsInPython}, "differed from eager ones"),
        ({"cls": OwnLoss}, "but not updates, since `compute_loss` is overridden"),
        ({"mixed_precision": "fp16"}, "but not updates, since fp16"),
    ],
)
def test_what_cannot_be_graphed_trains_and_is_named(experiment, capsys, options, said):
    run = experiment(*SMALL, *RECORDING, epochs=2, verbose=True, **options)
    run.learn()
    assert said in capsys.readouterr().out
    assert run.progress.updates + run.learner.skipped == 16
    assert run.update_graph is None or run.update_graph.replays == 0
