import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import Experiment
from amago_like.engine import Callback
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading import DoNothingDataset
from tests.probes import Noise
from tests.support import fingerprint, metric_rows, same_weights, stored, summary


def outcome(run):
    run.learn()
    return (
        run.policy.state_dict(),
        list(map(fingerprint, stored(run.folder.path))),
        run.outcome["score"],
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"env_mode": "async"},
        {"dloader_workers": 2},
        {"save_trajs_as": "npz"},
        {"log_interval": 1000, "val_interval": 1},
    ],
)
def test_the_same_seed_gives_the_same_run(experiment, change):
    options = {"make_train_env": lambda: Noise(action_space=spaces.Box(0, 1, (2,)))}
    (weights, *rest), (weights2, *rest2) = (
        outcome(experiment(**options | c)) for c in ({}, change)
    )
    assert same_weights(weights, weights2) and rest == rest2


def test_an_unset_seed_is_drawn_from_torch_and_recorded(experiment):
    def seed_after(torch_seed):
        torch.manual_seed(torch_seed)
        return experiment(seed=None)

    first, again, other = map(seed_after, (1, 1, 2))
    assert first.seed == again.seed != other.seed
    assert outcome(first)[1] != outcome(other)[1]
    assert summary(first.folder.path)["seed"] == first.seed


def test_an_epoch_calls_the_public_phases_in_order(experiment):
    calls = []
    names = "read_latest_policy evaluate_val interact collect_new_training_data train_step "
    names += "compute_loss save_checkpoint write_latest_policy"

    def spy(name):
        def method(self, *args, **kwargs):
            if calls[-1:] != [name]:
                calls.append(name)
            return getattr(Experiment, name)(self, *args, **kwargs)

        return method

    spying = type("Spying", (Experiment,), {name: spy(name) for name in names.split()})
    run = experiment(
        "Evaluator.final_episodes = 0",
        cls=spying,
        epochs=1,
        train_batches_per_epoch=1,
        always_load_latest=True,
    )
    with pytest.warns(AmagoWarning, match="no weights"):
        run.learn()
    assert calls == [*names.split()[:4], "interact", *names.split()[4:]]


def test_a_run_folder_holds_what_is_promised(experiment):
    run = experiment(epochs=4, ckpt_interval=2)
    run.learn()
    ckpts = run.folder.ckpts
    assert sorted(p.name for p in (ckpts / "training_states").iterdir()) == [
        f"run0_epoch_{e}" for e in (0, 2, 3)
    ]
    for path in ("latest/policy.pt", "policy_weights/policy_epoch_3.pt"):
        assert same_weights(torch.load(ckpts / path, weights_only=True), run.policy.state_dict())
    assert "Experiment.max_seq_len = 8" in (ckpts / "config.txt").read_text()
    rows = metric_rows(run.folder.path)
    assert all({"seconds", "total_frames", "gradient_steps", "Epoch"} <= row.keys() for row in rows)
    assert [row["gradient_steps"] for row in rows if "val/Episodes" in row] == [0, 8, 16]
    result = summary(run.folder.path)
    assert (result["total_frames"], result["gradient_steps"], result["world_size"]) == (400, 16, 1)
    assert result["final_evaluation"]["Episodes"] == 8 and result["seconds"] > 0
    assert {"env", "acting", "loading", "update", "evaluation"} == result[
        "seconds_by_activity"
    ].keys()


def test_without_intervals_nothing_is_validated_or_saved(experiment):
    run = experiment(val_interval=None, ckpt_interval=None)
    run.learn()
    assert not run.folder.states_by_epoch() and not metric_rows(run.folder.path, "val/Episodes")
    assert summary(run.folder.path)["score"] is None and run.folder.latest.exists()


def test_phases_start_at_their_epochs_and_learn_can_be_called_again(experiment):
    run = experiment(start_collecting_at_epoch=1, start_learning_at_epoch=2)
    run.learn()
    assert (run.progress.frames.total(), run.grad_update_counter) == (200, 4)
    run.epoch, run.epochs = 7, 8
    run.learn()
    assert (run.progress.frames.total(), run.grad_update_counter) == (300, 8)


@pytest.mark.parametrize(
    ("budget", "frames", "updates"), [("150 frames", 200, 8), ("6 updates", 200, 6)]
)
def test_a_budget_ends_the_run(experiment, budget, frames, updates):
    run = experiment(budget=budget)
    run.learn()
    assert [run.outcome[k] for k in ("stopped_by", "total_frames", "gradient_steps")] == [
        "budget",
        frames,
        updates,
    ]


def test_a_time_limit_cuts_even_a_long_epoch_short(experiment):
    run = experiment(max_minutes=0.01, train_timesteps_per_epoch=10**9)
    run.learn()
    assert run.outcome["stopped_by"] == "max_minutes" and run.outcome["score"] is not None


def test_callbacks_keep_their_interval_and_their_state(experiment):
    class Diary(Callback):
        def __init__(self):
            super().__init__(every="250 frames")
            self.epochs = []

        def __call__(self, experiment):
            self.epochs.append(experiment.epoch)

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    experiment(callbacks=[Diary()], epochs=6, run_name="r").learn()
    assert experiment(callbacks=[Diary()], epochs=6, run_name="r", resume=True).callbacks[
        0
    ].epochs == [0, 2, 4]


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(300, start=-3),
        spaces.MultiDiscrete([2, 3], start=[1, -1]),
        spaces.MultiBinary(3),
        spaces.Box(0, 5, (2, 2)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_kind_of_space_trains(experiment, actions):
    leaves = [
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 4]),
        spaces.MultiBinary(2),
        spaces.Text(5),
    ]
    observations = spaces.Dict(
        parts=spaces.Tuple(leaves), deep=spaces.Dict(x=spaces.Box(0, 1, (), np.float64))
    )
    run = experiment(make_train_env=lambda: Noise(observations, actions), epochs=1)
    run.learn()
    assert run.grad_update_counter == 4 and np.isfinite(run.outcome["score"])


def test_only_the_env_is_required(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with Experiment(make_train_env="CartPole-v1") as run:
        assert run.accelerator.device == run.DEVICE
        run.start()
        assert run.folder.path.parent.name == "runs" and run.folder.config.exists()
    assert "12 x CartPole-v1 (async)" in capsys.readouterr().out


def test_options_edited_after_construction_are_checked(tmp_path):
    run = Experiment(make_train_env="CartPole-v1", ckpt_base_dir=tmp_path)
    run.env_mode = "asink"
    with pytest.raises(ConfigError, match="env_mode is 'asink', but must be one of"):
        run.start()


def test_the_older_sampling_flag_sets_both_newer_ones(experiment):
    run = experiment(sample_actions=False)
    assert not run.sample_actions_train and not run.sample_actions_val
    assert run.critic_loss_weight == 10
    run.sample_actions, run.critic_loss_weight = True, 3
    assert run.sample_actions_val and run.policy.critic_loss_weight == 3


def test_a_run_that_never_gets_to_train_says_so(experiment):
    with pytest.warns(AmagoWarning, match="too little to train on"):
        experiment("DiskTrajDataset.dset_min_size = 1e6").learn()


def test_a_time_limit_cuts_a_validation_short_but_not_the_final_evaluation(experiment):
    run = experiment(max_minutes=0.01, val_timesteps_per_epoch=10**9)
    run.learn()
    assert [row["val/Episodes"] for row in metric_rows(run.folder.path, "val/Episodes")] == [8]


def test_a_run_can_evaluate_without_a_dataset(experiment):
    run = experiment(dataset=DoNothingDataset(), train_batches_per_epoch=0)
    run.learn()
    assert run.grad_update_counter == 0 and not (run.folder.path / "buffer").exists()


def test_wandb_gets_the_metrics_and_keeps_its_run_across_a_resume(experiment):
    import wandb

    options = {"log_to_wandb": True, "wandb_project": "tests", "run_name": "r", "resume": True}
    first = experiment(**options)
    first.learn()
    assert wandb.run.offline and wandb.run.summary["total_frames"] == 300
    assert wandb.run.summary["train-update/Critic Loss"] > 0
    run_id = wandb.run.id
    first.close()
    gin.clear_config()
    experiment(**options)
    assert wandb.run.id == run_id
