"""Schedules, named optimizers, held-out loss, streams and the history, for any agent."""

import pytest
import torch
from torch.utils.data import DataLoader

from amago_like import Agent
from amago_like.engine.learning.learner import RateSchedule
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.hindsight import FrozenTraj
from amago_like.loading import RLData, StreamDataset
from tests.support import metric_rows, random_batch, random_trajectory, same_weights

OFFLINE = {"train_timesteps_per_epoch": 0}


def test_cosine_decay_by_hand():
    schedule = RateSchedule(warmup_updates=2, cosine_until=6, final_share=0.2)
    quarter = 0.4 * 0.5**0.5
    wanted = [0.5, 1, 1, 0.6 + quarter, 0.6, 0.6 - quarter, 0.2, 0.2]
    assert [schedule(done) for done in range(8)] == pytest.approx(wanted)


class TwoRates(Agent):
    scheduled = "actor"

    def make_optimizers(self):
        return {"actor": torch.optim.SGD(self.actor.parameters(), 0.5)}

    def make_schedules(self):
        return {self.scheduled: lambda done: 0.5**done}


def test_each_named_optimizer_follows_its_own_schedule_across_a_resume(experiment):
    for _ in range(2):
        run = experiment(agent_type=TwoRates, run_name="run", resume=True, steps_per_run=2)
        rows = [row for row in run.learn() if "train-update/Loss" in row]
    assert [row["train-update/Learning Rate of actor"] for row in rows] == [
        0.5,
        0.25,
        0.125,
        0.0625,
    ]
    rates = [row["train-update/Learning Rate"] for row in rows]
    assert rates == pytest.approx([1e-4, 2e-4, 3e-4, 4e-4])
    with pytest.raises(ConfigError, match="schedule for 'actr', but the optimizers are"):
        experiment(agent_type=type("Typo", (TwoRates,), {"scheduled": "actr"}))


def test_the_history_is_the_runs_rows_and_a_paused_run_ends_with_a_validation(experiment):
    run = experiment(steps_per_run=6, ckpt_interval=None)
    history = run.learn()
    assert list(history) == metric_rows(run.folder.path)
    assert "val/Score" in history[-1] and history[-1]["gradient_steps"] == 6
    assert run.folder.states_by_epoch() and run.outcome["stopped_by"] == "steps_per_run"
    assert len(run.learn()) > len(history) and run.outcome["stopped_by"] == "epochs"


class LossIsLength(Agent):
    def forward(self, batch, log_step):
        return 0 * super().forward(batch, log_step) + float(batch.lengths.max())


def test_held_out_loss_is_weighted_by_steps_and_changes_nothing(experiment):
    held_out = StreamDataset([random_batch([2]), random_batch([5, 5])])
    run, plain = experiment(val_dataset=held_out), experiment()
    losses = [row["val/Loss"] for row in run.learn() if "val/Loss" in row]
    plain.learn()
    assert len(set(losses)) == 3 and same_weights(
        run.policy.state_dict(), plain.policy.state_dict()
    )
    metrics = experiment(agent_type=LossIsLength, val_dataset=held_out).evaluator.held_out()
    assert (metrics["Loss"], metrics["Held-out Windows"]) == (pytest.approx(54 / 12), 3)
    with pytest.raises(ConfigError, match="no batch to validate on"):
        experiment(val_dataset=StreamDataset([])).learn()


def shuffled():
    rows = [
        RLData.from_frozen(FrozenTraj.copy_of(random_trajectory(n, seed=n))) for n in range(1, 7)
    ]
    return StreamDataset(DataLoader(rows, 2, shuffle=True, collate_fn=list))


def test_a_stream_is_restarted_and_two_runs_equal_one_bit_for_bit(experiment):
    whole = experiment(dataset=shuffled(), **OFFLINE, epochs=4)
    whole.learn()
    assert whole.progress.trained_timesteps > 5 * 21
    for _ in range(2):
        options = {"run_name": "parts", "resume": True, "steps_per_run": 8, "epochs": 4}
        part = experiment(dataset=shuffled(), **OFFLINE, **options)
        part.learn()
    assert same_weights(whole.policy.state_dict(), part.policy.state_dict())
    passes = [[whole.data.numbered_batch(None, 0, 3 * p + k) for k in range(3)] for p in range(4)]
    orders = [tuple(n for batch in batches for n in batch.lengths) for batches in passes]
    assert all(sorted(order) == [1, 2, 3, 4, 5, 6] for order in orders) and len(set(orders)) > 1


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (list, "gives no batches"),
        (iter([random_batch([3])]), "ran dry, and gave nothing when it was started again"),
        ([{"obs": 1}], "gave a dict, not a Batch"),
    ],
)
def test_a_useless_loader_is_named(experiment, loader, message):
    with pytest.raises(ConfigError, match=message):
        experiment(dataset=StreamDataset(loader), **OFFLINE).learn()


@pytest.mark.extras
def test_tensorboard_has_the_same_curve_across_a_resume(experiment):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        options = {"run_name": "run", "resume": True, "steps_per_run": 6}
        with experiment(log_to_tensorboard=True, **options) as run:
            rows = [row for row in run.learn() if "train-update/Loss" in row]
    events = EventAccumulator(str(run.folder.path / "tensorboard")).Reload()
    points = events.Scalars("train-update/Loss")
    assert [point.step for point in points] == list(range(1, 13))
    assert [p.value for p in points] == pytest.approx([row["train-update/Loss"] for row in rows])


def test_resuming_keeps_the_closing_evaluations_and_a_met_target_stays_met(experiment):
    options = {"run_name": "run", "resume": True, "val_interval": 99}
    for _ in range(4):
        history = experiment(**options, steps_per_run=5).learn()
    assert [row["gradient_steps"] for row in history if "val/Score" in row] == [0, 5, 10, 12]
    options |= {"run_name": "target", "target_score": -99}
    first, again = (experiment("Evaluator.final_episodes = 0", **options).learn() for _ in range(2))
    assert list(first) == list(again)


def test_a_cosine_ends_with_the_budget_or_says_that_it_has_ended(experiment):
    options = {"budget": "8 updates", "lr_warmup_steps": 0}
    assert experiment(lr_cosine_until="budget", **options).rate_schedule(4) == pytest.approx(0.5)
    with pytest.warns(AmagoWarning, match="learning rate has fallen to 0"):
        experiment(lr_cosine_until=4, **options).learn()
    with pytest.raises(ConfigError, match="budget must be in updates"):
        experiment(lr_cosine_until="budget")
