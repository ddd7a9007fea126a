"""A run's wall time. The envs sleep, so these hold on a busy machine too."""

import functools
import math
import time
from types import SimpleNamespace

import pytest

from amago_like import Experiment, load_policy
from amago_like.cli import main
from amago_like.engine.run.schedule import Stopwatch
from amago_like.loop.budget import EvaluationBudget
from amago_like.loop.validation import Validator
from tests.probes import Counter, Noise, Recall
from tests.support import metric_rows, same_weights, summary, train_arguments

SLOW = functools.partial(Noise, longest=9, step_seconds=0.002)


def evaluation_share(run):
    return run.outcome["seconds_by_activity"]["evaluation"] / run.outcome["wall_seconds"]


@pytest.mark.extras
def test_evaluation_keeps_to_its_share_and_leaves_training_as_it_was(experiment):
    options = {"make_train_env": SLOW, "val_interval": 1, "epochs": 12, "ckpt_interval": None}
    (free := experiment("Evaluator.final_episodes = 40", **options)).learn()
    (held := experiment("Evaluator.max_time_share = 0.15", **options)).learn()
    assert evaluation_share(held) < 0.18 and evaluation_share(free) > 0.25
    assert 1 < len(metric_rows(held.folder.path, "val/Score")) < 12
    assert 4 <= held.outcome["final_evaluation"]["Episodes"] < 40
    assert same_weights(held.policy.state_dict(), free.policy.state_dict())


def test_a_validation_that_would_overrun_is_abandoned_and_not_scored(experiment):
    endless = functools.partial(Noise, longest=10**6, step_seconds=0.002)
    bindings = ("Evaluator.max_time_share = 0.15", "Evaluator.final_episodes = 0")
    run = experiment(*bindings, make_train_env=SLOW, make_val_env=endless, val_interval=1, epochs=8)
    run.learn()
    assert run.val_envs.steps and not metric_rows(run.folder.path, "val/Score")
    assert evaluation_share(run) < 0.18


def test_no_validation_is_begun_that_training_episodes_show_to_be_too_long(experiment):
    long = functools.partial(Noise, longest=10**6, step_seconds=0.002)
    bindings = ("Evaluator.max_time_share = 0.01", "Evaluator.final_episodes = 0")
    bindings += ("DiskTrajDataset.sample_open_episodes = True",)
    (run := experiment(*bindings, make_train_env=long, val_interval=1, epochs=4)).learn()
    assert run.progress.updates > 0
    assert run.val_envs.steps == 0


@pytest.mark.parametrize(("target", "is_near"), [(None, False), (11, False), (9, True)])
def test_validation_gets_more_time_once_training_returns_near_the_target(
    experiment, target, is_near
):
    run = experiment("Evaluator.max_time_share = 0.15", target_score=target)
    validator = Validator(run)
    for returns in ([-1.0], [15.0]):  # their mean has come 8 from its worst
        run.collector.latest_returns.extend(returns)
        found = validator._is_near_target()
    assert found == is_near
    stopper = SimpleNamespace(elapsed=20.0, max_seconds=math.inf, reserve=lambda _: None)
    budget = EvaluationBudget(run.evaluator, stopper)
    budget.note_training(episode_seconds=5.0, is_near_target=found)
    assert budget.allows_validation(updates=1) == is_near


def test_envs_rest_once_they_have_played_their_share(experiment):
    makers = [functools.partial(Stepped, (length,)) for length in (1, 2, 3, 40)]
    run = experiment(make_train_env=makers)
    assert run.evaluator.play(run.val_envs, 0, None, 8)["Episodes"] == 8
    assert run.val_envs.call("steps_taken") == [2, 4, 6, 80]


class Stepped(Counter):
    steps_taken = 0

    def step(self, action):
        self.steps_taken += 1
        return super().step(action)


def test_a_time_limit_leaves_room_for_the_final_evaluation(experiment):
    options = {"make_train_env": SLOW, "val_interval": 1, "epochs": 10**6, "ckpt_interval": None}
    run = experiment("Evaluator.final_episodes = 80", max_minutes=4 / 60, **options)
    run.learn()
    assert run.outcome["final_evaluation"]["Episodes"] == 80  # they take a second
    assert run.outcome["stopped_by"] == "max_minutes" and 2 < run.outcome["wall_seconds"] < 4.6


def test_the_commands_clock_starts_before_its_envs_are_built(tmp_path, capsys):
    start = time.monotonic()
    flags = ("--config=popgym", "--env", f"{__name__}:slow_to_build")  # it builds all 8 at once
    assert main(["train", *train_arguments(tmp_path / "r", *flags)]) == 0
    result = summary(tmp_path / "r")
    assert result["seconds"] + 8 * 0.1 < result["wall_seconds"] < time.monotonic() - start
    assert f"after {result['wall_seconds']:.1f} seconds" in capsys.readouterr().out


def slow_to_build():
    time.sleep(0.1)
    return Noise()


def test_a_validation_has_its_interval(experiment, capsys):
    makers = [functools.partial(Counter, (length,)) for length in (1, 2, 3, 4)]
    experiment(make_train_env=makers, epochs=1, verbose=True).learn()
    # Returns of 1, 3, 6 and 10 have a deviation of 3.916, and t is 3.182 at three degrees.
    assert "validation score 5 ± 6.2" in capsys.readouterr().out


def test_an_evaluation_inside_another_is_counted_once():
    clock, start = Stopwatch(), time.perf_counter()
    with clock.evaluating(), clock.evaluating():
        time.sleep(0.05)
    assert clock.by_activity["evaluation"] == pytest.approx(time.perf_counter() - start, abs=0.03)


class Forgets(Experiment):
    """Its weights are all but wiped in the last epoch."""

    def train_step(self, batch, log_step):
        metrics = super().train_step(batch, log_step)
        if self.epoch == self.epochs - 1:
            for weight in self.policy.parameters():
                weight.data.mul_(1e-3)
        return metrics


@pytest.mark.parametrize("falls_back", [True, False])
@pytest.mark.extras
def test_a_run_that_lost_its_task_ends_with_its_best_policy(experiment, falls_back):
    bindings = (f"Evaluator.end_with_best = {falls_back}", "Evaluator.final_episodes = 100")
    options = {"make_train_env": lambda: Recall(delay=0), "sample_actions_val": False}
    options |= {"train_batches_per_epoch": 30, "val_interval": 1, "learning_rate": 5e-3}
    (run := experiment(*bindings, cls=Forgets, epochs=5, **options)).learn()
    assert (run.outcome["score"] > 0.9) == falls_back
    kept = load_policy(run.folder.path).agent.state_dict()
    assert same_weights(kept, load_policy(run.folder.path, "best").agent.state_dict()) == falls_back


def test_a_lucky_validation_does_not_replace_the_final_policy(experiment):
    run = experiment("Evaluator.end_with_best = True", "Evaluator.final_episodes = 50")
    run.progress.best_score = 1e6
    run.write_latest_policy()
    run.checkpointer.save_as_best(0)
    run.learn()
    ended, best = (load_policy(run.folder.path, one).agent for one in ("latest", "best"))
    assert same_weights(ended.state_dict(), run.policy.state_dict())
    assert not same_weights(ended.state_dict(), best.state_dict())
