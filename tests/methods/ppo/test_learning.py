import pytest
from gymnasium import spaces

from amago_like.envs import AMAGOEnv
from tests.probes import Endless, MaskedRecall, Recall

pytestmark = pytest.mark.probe

QUICK = (
    "Experiment.parallel_actors = 32",
    "Experiment.train_timesteps_per_epoch = 8",
    "Experiment.train_batches_per_epoch = 8",
    "Experiment.learning_rate = 3e-3",
    "Experiment.val_interval = 1",
    "Experiment.ckpt_interval = None",
    "Experiment.log_interval = 1000",
    "Experiment.sample_actions_val = False",
    "Evaluator.final_episodes = 200",
    "FFTstepEncoder.hide_rl2s = True",  # or the last action would serve as a notepad
    "Actor.zero_output = True",
    "PPOAgent.gamma = 0.9",
)


def score(ppo, encoder="GRUTrajEncoder", env=Recall, epochs=40):
    binding = f"Experiment.traj_encoder_type = @{encoder}"
    run = ppo(*QUICK, binding, make_train_env=env, target_score=0.95, epochs=epochs)
    run.learn()
    return run.outcome["score"]


@pytest.mark.parametrize("encoder", ["GRUTrajEncoder", "MambaTrajEncoder", "TformerTrajEncoder"])
def test_recall_is_learned_with_memory(ppo, encoder):
    assert score(ppo, encoder) >= 0.95


def test_recall_stays_at_chance_without_it(ppo):
    assert score(ppo, "FFTrajEncoder", epochs=20) < 0.65


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Box(-1, 1, (1,)),
        spaces.MultiBinary(2),
        spaces.MultiDiscrete([3, 2]),
        spaces.Dict(answer=spaces.Discrete(2), other=spaces.Box(0, 5, (2,))),
    ],
    ids=str,
)
def test_recall_is_learned_in_every_action_space(ppo, actions):
    assert score(ppo, env=lambda: Recall(2, actions)) >= 0.95


def test_recall_is_learned_without_ever_taking_a_masked_action(ppo):
    assert score(ppo, env=lambda: AMAGOEnv(MaskedRecall(False), mask_key="legal")) >= 0.95


@pytest.mark.parametrize(("bootstrap", "value"), [(True, 10), (False, 1 / (1 - 0.9 * 7 / 8))])
def test_a_time_limit_is_bootstrapped_unless_told_otherwise(ppo, bootstrap, value):
    bindings = [f"Experiment.truncated_is_done = {not bootstrap}", "PPOAgent.gae_lambda = 0"]
    bindings += ["Experiment.traj_encoder_type = @FFTrajEncoder"]
    options = {"epochs": 60, "val_interval": None, "parallel_actors": 4}
    run = ppo(*QUICK, *bindings, make_train_env=lambda: Endless(False, True), **options)
    run.learn()
    found = run.dataset.slices.targets["old_values"]
    assert found.mean() == pytest.approx(value, abs=0.3)
