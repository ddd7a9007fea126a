import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import load_policy
from amago_like.errors import ConfigError
from amago_like.loading import DoNothingDataset
from amago_like.methods.ppo import FragmentDataset
from amago_like.nets.traj_encoders import TformerTrajEncoder
from tests.probes import Counter, Noise
from tests.support import ACTION_SPACES, same_weights

ENCODERS = ["GRUTrajEncoder", "MambaTrajEncoder", "TformerTrajEncoder", "FFTrajEncoder"]
MASKS = spaces.Dict(action_mask=spaces.MultiBinary(3))
SINKS = """TformerTrajEncoder.attention_type = @ClippedSlidingSinkAttention
ClippedSlidingSinkAttention.window_size = 4
ClippedSlidingSinkAttention.sink_size = 1"""


def prepare(run, collections=3):
    """Recompute over several epochs' fragments. Returns each target, over all steps."""
    for _ in range(collections):
        run.collect_new_training_data()
    run.dataset.on_end_of_collection(run)
    run.dataset.on_start_of_training(run)
    return run.dataset.slices.targets


def one_batch(run):
    run.dataset.minibatches = 1
    return run.dataset.numbered_batch(None, 0, run.progress.batches)


def long_episodes():
    return Noise(longest=30)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_recomputed_log_probs_equal_the_recorded_ones(ppo, encoder):
    """Episodes end inside fragments, and outlast both them and the Transformer's cache."""
    bindings = [f"Experiment.traj_encoder_type = @{encoder}", "TformerTrajEncoder.n_layers = 2"]
    bindings += ["Experiment.max_seq_len = 4", "FragmentDataset.recompute_batch_size = 5"]
    targets = prepare(ppo(*bindings, make_train_env=long_episodes), collections=5)
    assert len(targets["log_prob"]) == 5 * 7 * 4 and targets["log_prob"].std() > 0.01
    np.testing.assert_allclose(targets["old_log_probs"], targets["log_prob"], atol=1e-5)


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_they_do_so_for_every_action_space_and_a_saved_policy_acts_in_it(ppo, actions):
    space = ACTION_SPACES[actions]
    run = ppo("PPOAgent.kl_coeff = 1", make_train_env=lambda: Noise(action_space=space))
    targets = prepare(run)
    np.testing.assert_allclose(targets["old_log_probs"], targets["log_prob"], atol=1e-4)
    updates = [row for row in run.learn() if "train-update/Loss" in row]
    assert run.progress.updates == 12 and updates[-1]["train-update/KL to Reference"] > 0
    assert load_policy(run.folder.path).act(np.zeros(4, np.float32)) in space


def test_a_joint_log_prob_is_the_sum_over_every_part_and_bit(ppo):
    bindings = [
        "Actor.zero_output = True",
        "TanhGaussian.std_low = 0.5",
        "TanhGaussian.std_high = 2",
    ]
    run = ppo(*bindings, make_train_env=lambda: Noise(action_space=ACTION_SPACES["dict"]))
    family = run.policy.actor.policy_dist
    action = torch.tensor([0.0, 1, 0, 0, 0, 1, 0])
    found = family.log_prob(family(torch.zeros(family.input_dimension)), action)
    assert found.item() == pytest.approx(math.log(1 / 3 / 4 / (2 * math.pi)))


@pytest.mark.parametrize("encoder", ENCODERS[:3])
def test_sliced_and_unsliced_passes_agree(ppo, encoder):
    found = []
    for length in (2, 100):
        bindings = [f"Experiment.traj_encoder_type = @{encoder}"]
        run = ppo(*bindings, f"FragmentDataset.context_length = {length}")
        torch.nn.init.ones_(run.policy.value_head.output.weight)
        found.append(prepare(run))
    assert found[0]["old_values"].std() > 0.01
    for key in found[0]:
        np.testing.assert_allclose(found[0][key], found[1][key], atol=1e-4)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_equal_weights_give_a_ratio_of_one_and_no_divergence(ppo, encoder):
    bindings = [f"Experiment.traj_encoder_type = @{encoder}", "PPOAgent.kl_coeff = 1"]
    run = ppo(*bindings, make_train_env=long_episodes)
    prepare(run)
    run.policy.train()(one_batch(run), log_step=True)
    assert abs(run.policy.update_info["Approximate KL"]) < 1e-6
    assert abs(run.policy.update_info["KL to Reference"]) < 1e-6


def test_later_iterations_start_from_a_ratio_of_one_too_however_wide_the_action(ppo):
    run = ppo(make_train_env=lambda: Noise(action_space=spaces.MultiBinary(20)), ckpt_interval=None)
    run.learn()
    assert run.policy.tstep_encoder.in_norm.mu.any()
    targets = prepare(run, collections=1)
    np.testing.assert_allclose(targets["old_log_probs"], targets["log_prob"], atol=1e-4)
    run.policy.train()(one_batch(run), log_step=True)
    assert abs(run.policy.update_info["Approximate KL"]) < 1e-6


def test_the_loss_by_hand(ppo):
    bindings = ["Actor.zero_output = True", "PPOAgent.entropy_coeff = 0.1"]
    bindings += [
        "PPOAgent.kl_coeff = 2",
        "PPOAgent.kl_decay = 0.5",
        "PPOAgent.value_clip_range = 1",
    ]
    run = ppo(*bindings, make_train_env=Counter, parallel_actors=1, train_timesteps_per_epoch=3)
    prepare(run, collections=1)
    agent, batch = run.policy, one_batch(run)
    agent.value_scale.mu.fill_(1)
    agent.value_scale.nu.fill_(5)  # a deviation of 2
    ratios, stale_weights = torch.tensor([1.5, 1.5, 0.9]), torch.tensor([1, 5, 0.5])
    old = (1 / 3 / ratios).log()
    agent.iteration, batch.targets = (
        3,
        {
            "old_log_probs": old,
            "log_prob": old - stale_weights.log(),
            "advantages": torch.tensor([1.0, -1, 2]),
            "returns": torch.tensor([3.0, 1, 1]),
            "old_values": torch.tensor([1.0, 7, 1]),
            "reference_outputs": torch.tensor([0.5, 0.25, 0.25]).log().expand(3, 3),
        },
    )
    policy = -(1.2 * 1 + 2 * 1.5 * -1 + 0.5 * 0.9 * 2) / 3
    value = 0.5 * (1**2 + 2**2 + 0) / 3  # the second is held within 1 of its old value, 3
    kl = math.log(2 / 3 * 4 / 3 * 4 / 3) / 3
    expected = policy - 0.1 * math.log(3) + 2 * 0.5**3 * kl + 0.5 * value
    assert agent(batch, log_step=False).item() == pytest.approx(expected, abs=1e-5)


def test_value_statistics_are_those_of_the_first_iterations_returns(ppo):
    run = ppo()
    targets, scale = prepare(run), run.policy.value_scale
    assert (scale.mu, scale.sigma) == pytest.approx(
        (targets["returns"].mean(), targets["returns"].std()), abs=1e-4
    )
    assert (targets["advantages"].mean(), targets["advantages"].std()) == pytest.approx(
        (0, 1), abs=1e-5
    )


def policy_weights(agent):
    parts = ("tstep_encoder", "traj_encoder", "actor")
    return {k: v.clone() for k, v in agent.state_dict().items() if k.startswith(parts)}


def test_warm_up_trains_the_value_head_alone(ppo):
    run = ppo("PPOAgent.value_warmup_iterations = 2", epochs=2, l2_coeff=0.1)
    before = policy_weights(run.policy)
    run.learn()
    assert same_weights(before, policy_weights(run.policy))
    assert run.policy.value_head.output.weight.any()
    run.epochs = 3
    run.learn()
    assert not same_weights(before, policy_weights(run.policy))


def test_a_cloned_policy_is_taken_over_and_becomes_the_reference(experiment, ppo):
    cloning = ("Agent.fake_filter = True", "Agent.online_coeff = 0")
    source = experiment(*cloning, "Experiment.traj_encoder_type = @GRUTrajEncoder")
    source.learn()
    run = ppo("PPOAgent.kl_coeff = 1", init_from=source.folder.path, seed=1)
    assert same_weights(policy_weights(run.policy), run.policy.reference.state_dict())
    inputs = ({"observation": torch.randn(50, 1, 4)}, torch.zeros(50, 1, 4), torch.zeros(50, 1, 1))
    ours, theirs = (
        agent.eval().get_actions(*inputs, agent.init_hidden_state(50, "cpu"), sample=False)[0]
        for agent in (run.policy, source.policy)
    )
    assert torch.equal(ours, theirs) and len(ours.unique()) > 1

    held = policy_weights(run.policy)
    run.learn()
    resumed = ppo("PPOAgent.kl_coeff = 1", run_name=run.run_name, resume=True, seed=1)
    assert same_weights(held, resumed.policy.reference.state_dict())
    assert resumed.dataset.iterations == 3


@pytest.mark.parametrize(
    ("binding", "options", "message"),
    [
        ("Experiment.exploration_wrapper_type = @EpsilonGreedy", {}, "own sampled actions"),
        ("Experiment.sample_actions_train = False", {}, "own sampled actions"),
        ("Experiment.traj_save_len = 100", {"train_timesteps_per_epoch": 128}, "own fragments"),
        (SINKS, {"traj_encoder_type": TformerTrajEncoder}, "sinks cannot be replayed"),
        ("", {"make_train_env": lambda: Noise(MASKS, ACTION_SPACES["dict"])}, "mask does not fit"),
        ("", {"dataset": DoNothingDataset()}, "learns from a FragmentDataset"),
        (
            "Experiment.agent_type = @Agent",
            {"dataset": FragmentDataset()},
            "needs Experiment.agent",
        ),
    ],
)
def test_settings_that_would_spoil_the_ratio_are_refused(ppo, binding, options, message):
    with pytest.raises(ConfigError, match=message):
        ppo(binding, **options)
