"""The score of a run is that of whole, fresh episodes, played in the better way."""

import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import Experiment, load_policy, train
from amago_like.engine import EvaluationSuite
from amago_like.envs.attempts import KAttempts
from amago_like.envs.wrappers.time_limit import declared_time_limit
from amago_like.errors import AmagoWarning
from tests.probes import Counter
from tests.support import metric_rows

QUICK = {
    "epochs": 2,
    "seed": 0,
    "parallel_actors": 4,
    "train_timesteps_per_epoch": 24,
    "train_batches_per_epoch": 2,
    "Evaluator.final_episodes": 12,
}


class Blank(gym.Env):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.last_action = 0, None
        return np.float32([0]), {}


class Lottery(Blank):
    def step(self, action):
        return np.float32([0]), self.np_random.normal(), True, False, {}


class Changeable(Blank):
    """Pays for each change of action, or with `steady`, for each repeat."""

    def __init__(self, steady=False):
        self.steady = steady

    def step(self, action):
        pays, self.last_action = (action == self.last_action) == self.steady, action
        self.steps += 1
        return np.float32([0]), float(pays), self.steps == 8, False, {}


class Doors(Blank):
    """Only one door of three leads on, and trying another changes nothing."""

    longest = 0

    def step(self, action):
        self.last_action = self.last_action or 0  # the room
        moved = bool(action == self.last_action)
        self.last_action, self.steps = self.last_action + moved, self.steps + 1
        Doors.longest = max(Doors.longest, self.steps)
        return np.float32([self.last_action]), float(moved), self.last_action == 3, False, {}


class Corridor(Blank):
    """Nothing changes for 400 steps, and then it pays."""

    def step(self, action):
        self.steps += 1
        return np.float32([0]), float(self.steps == 400), self.steps == 400, False, {}


def lottery(experiment, **options):
    options |= {"train_timesteps_per_epoch": 1, "train_batches_per_epoch": 0, "val_interval": 1}
    (run := experiment(make_train_env=Lottery, ckpt_interval=None, **options)).learn()
    return run


def test_the_episodes_that_confirm_a_target_are_not_those_of_the_score(experiment):
    run = lottery(experiment, target_score=-0.5, epochs=50)
    *_, confirmation, final = metric_rows(run.folder.path, "val/Score")
    assert run.outcome["stopped_by"] == "target_score"
    assert confirmation["val/Episodes"] == final["val/Episodes"] == 8
    assert final["val/Score"] == run.outcome["score"] != confirmation["val/Score"]


def test_retries_do_not_confirm_a_target_that_only_luck_reaches(experiment):
    """One confirmation in 13 passes by chance, and a run makes about 20."""
    runs = [lottery(experiment, target_score=0.5, epochs=120, seed=seed) for seed in range(5)]
    assert sum(run.outcome["stopped_by"] == "target_score" for run in runs) <= 2


class RareCrash(Blank):
    """Pays 1, but -100 in one episode of 20, so its mean is below 0."""

    def step(self, action):
        return np.float32([0]), -100.0 if self.np_random.random() < 0.05 else 1.0, True, False, {}


def test_a_cheap_confirmation_is_repeated_so_that_rare_failures_show(experiment):
    def stops_at_target(seed):
        options = {"train_timesteps_per_epoch": 1, "train_batches_per_epoch": 0, "val_interval": 1}
        options |= {"make_train_env": RareCrash, "ckpt_interval": None, "target_score": 0.5}
        bindings = ("Evaluator.final_episodes = 30", "Evaluator.max_time_share = 0.5")
        run = experiment(*bindings, epochs=4, seed=seed, **options)
        run.progress.updates = 1  # since no time is spent on an untrained policy
        run.started_at = time.monotonic() - 1000
        run.learn()
        assert metric_rows(run.folder.path, "val/Score")[0]["Epoch"] == 0
        return run.outcome["stopped_by"] == "target_score"

    # One evaluation in five has no crash, but only one in 500 runs of four evaluations.
    assert not any(map(stops_at_target, range(8)))


def test_the_interval_is_that_of_the_final_evaluation_whatever_follows_it(experiment):
    suite = EvaluationSuite("other", lambda: Changeable(steady=True), episodes=4)
    (run := experiment(make_train_env=Lottery, callbacks=[suite], epochs=1)).learn()
    assert np.mean(run.outcome["interval"]) == pytest.approx(run.outcome["score"])


def test_a_resume_goes_on_choosing_how_to_act(tmp_path, capsys):
    train(
        Changeable, env_kwargs={"steady": True}, config="popgym", settings=QUICK, run_dir=tmp_path
    )
    run = train(run_dir=tmp_path, resume=True, settings={"epochs": 3})
    changes = [line for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert changes == ["  Experiment.epochs: 2 -> 3"] and not run.summary["sampled_actions"]


def test_a_budget_gets_all_its_episodes_and_the_last_line_counts_them(tmp_path, capsys):
    settings = QUICK | {"budget": "2 updates", "Evaluator.final_episodes": 100}
    run = train(
        Lottery,
        config="popgym",
        bind="Evaluator.max_time_share = 0.001",
        settings=settings,
        run_dir=tmp_path,
    )
    low, high = run.summary["interval"]
    assert run.summary["episodes"] == 100 and 0.3 < high - low < 0.5 and low < run.score < high
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert f"95% interval {low:.4g} to {high:.4g}, 100 episodes" in last_line


def test_a_declared_time_limit_is_played_out(experiment, monkeypatch):
    monkeypatch.setattr("amago_like.engine.acting.cutoff.USUAL_STEP_LIMIT", 100)
    limited = lambda: gym.wrappers.TimeLimit(Counter((10**9,)), 150)  # noqa: E731
    run = experiment(make_train_env=limited, val_interval=None)
    assert run.evaluate_test(limited, None)["Episode Length"] == 150


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (Blank, None),
        (lambda: gym.make("CartPole-v1", max_episode_steps=12_000), 12_000),
        (lambda: gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")]), 500),
        (lambda: KAttempts("CartPole-v1", k_episodes=30), 30 * 501),
    ],
)
def test_a_time_limit_is_found_at_any_depth(make, limit):
    assert declared_time_limit(make()) == limit


@pytest.mark.parametrize("steady", [False, True])
def test_the_better_way_to_act_is_scored_and_exported(steady, tmp_path):
    settings = QUICK | {"learning_rate": 0, "verbose": False}  # so that the policy stays uniform
    options = {"env_kwargs": {"steady": steady}, "config": "popgym", "run_dir": tmp_path / "run"}
    run = train(Changeable, settings=settings, seed=0, **options)
    assert run.summary["sampled_actions"] == run.evaluate(20)["sampled_actions"] == (not steady)
    assert run.score > 4
    policy = load_policy(run.export(tmp_path / "export"))
    actions = {int(policy.act(np.float32([0]))) for _ in range(50)}
    assert len(actions) == (1 if steady else 3)


@pytest.mark.extras
def test_an_onnx_graph_samples_if_the_run_did(tmp_path):
    import onnxruntime

    settings = QUICK | {"learning_rate": 0, "verbose": False, "traj_encoder_type": "identity"}
    run = train(Changeable, config="popgym", settings=settings, seed=0, run_dir=tmp_path / "run")
    session = onnxruntime.InferenceSession(run.export(tmp_path / "out", "onnx") / "policy.onnx")
    inputs = {one.name: np.zeros(one.shape, np.float32) for one in session.get_inputs()}
    actions = [int(session.run(["action"], inputs)[0]) for _ in range(600)]
    assert np.bincount(actions) / 600 == pytest.approx([1 / 3] * 3, abs=0.1)


def test_a_validation_samples_once_that_is_better(tmp_path):
    settings = QUICK | {"learning_rate": 0, "verbose": False, "epochs": 9, "val_interval": 1}
    settings |= {"train_batches_per_epoch": 128, "traj_encoder_type": "identity"}
    settings |= {"batch_timesteps": 16}
    run = train(Changeable, config="popgym", settings=settings, target_score=4, run_dir=tmp_path)
    assert run.summary["stopped_by"] == "target_score" and run.summary["sampled_actions"]


def test_a_stuck_episode_is_cut_and_its_env_still_plays_its_share(experiment):
    Doors.longest = 0
    options = {"make_train_env": Doors, "sample_actions_val": False, "learning_rate": 0}
    run = experiment("Actor.zero_output = True", epochs=1, **options)
    with pytest.warns(AmagoWarning, match="8 evaluation episodes had not ended after 3.. steps"):
        run.learn()
    assert Doors.longest < 400 and (run.outcome["score"], run.outcome["episodes"]) == (1, 8)


@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_an_episode_that_waits_as_those_of_training_did_is_not_cut(experiment):
    options = {"train_timesteps_per_epoch": 400, "epochs": 1, "val_interval": 5}
    run = experiment("Evaluator.final_episodes = 4", make_train_env=Corridor, **options)
    run.learn()
    assert run.outcome["score"] == 1


def test_the_choice_between_policies_has_episodes_of_its_own(experiment):
    class NotesSeeds(Experiment):
        purposes = ()

        def seed_for(self, *labels):
            self.purposes = [*self.purposes, labels[0]]
            return super().seed_for(*labels)

    run = experiment("Evaluator.end_with_best = True", cls=NotesSeeds, make_train_env=Lottery)
    run.progress.best_score = 1e6
    run.write_latest_policy()
    run.checkpointer.save_as_best(0)
    run.learn()
    assert [one for one in run.purposes if one in ("trial", "final")] == ["trial", "trial", "final"]


class Motor(Blank):
    """Pays the amount of its one action."""

    def __init__(self, high):
        self.action_space = spaces.Box(0, high, (1,))

    def step(self, action):
        return np.float32([0]), float(action[0]), True, False, {}


def test_an_env_with_other_bounds_gets_the_amounts_that_the_loaded_policy_gives(tmp_path):
    options = {"env_kwargs": {"high": 1}, "config": "popgym", "run_dir": tmp_path}
    run = train(Motor, settings=QUICK | {"sample_actions_val": False}, **options)
    amount = run.policy().act(np.float32([0]))[0]
    assert run.evaluate(2, env_kwargs={"high": 10})["score"] == pytest.approx(amount, abs=1e-4)
