"""The update against values worked out by hand, and where its gradients may go."""

import copy
import math

import numpy as np
import pytest
import torch

from amago_like.agent import Agent, MultiTaskAgent, binary_filter, exp_filter, leaky_relu_filter
from amago_like.agent.steps import Steps
from amago_like.errors import ConfigError
from amago_like.hindsight import Trajectory
from amago_like.nets.traj_encoders import FFTrajEncoder, GRUTrajEncoder, TformerTrajEncoder
from amago_like.trajectory import build_rl2s
from tests.support import ACTION_SPACES, collate, make_agent, random_batch, same_weights


def two_steps(terminated=True):
    """Action 0 earns 1, then action 2 earns 2."""
    rl2s = build_rl2s(np.array([1, 2]), np.eye(3)[[0, 2]])
    obs = {"observation": np.zeros((3, 4), np.float32)}
    return collate([Trajectory(obs, rl2s, terminated=terminated, truncated=True)])


def constant_agent(*bindings):
    """Everywhere, pi = (0.5, 0.25, 0.25), Q = (1, 2, 3), and the target critic's Q = (4, 0, 0)."""
    settings = ["use_multigamma = False", "num_critics = 1", "gamma = 0.5", "reward_multiplier = 2"]
    agent = make_agent(bindings=[*(f"Agent.{setting}" for setting in settings), *bindings])
    with torch.no_grad():
        agent.actor.mlp.output.weight.zero_()
        agent.actor.mlp.output.bias.copy_(torch.tensor([0.5, 0.25, 0.25]).log())
        agent.critics.net.weights[-1].zero_()
        agent.critics.net.biases[-1].copy_(torch.tensor([1.0, 2, 3]))
        agent.hard_sync_targets()
        agent.target_critics.net.biases[-1].copy_(torch.tensor([4.0, 0, 0]))
    return agent


@pytest.mark.parametrize(
    ("terminated", "n_step", "targets"),
    [(True, 1, (3, 4)), (False, 1, (3, 5)), (True, 2, (4, 4)), (False, 5, (4.5, 5))],
)
def test_losses_equal_those_worked_out_by_hand(terminated, n_step, targets):
    agent = constant_agent("Agent.popart = False", f"Agent.n_step = {n_step}")
    total = agent(two_steps(terminated), log_step=False)
    critic = ((1 - targets[0]) ** 2 + (3 - targets[1]) ** 2) / 2
    actor = -1.75 + 0.1 * -math.log(0.25) / 2  # only action 2 beats V = 1.75
    assert agent.update_info["Critic Loss"].item() == pytest.approx(critic)
    assert agent.update_info["Actor Loss"].item() == pytest.approx(actor)
    assert total.item() == pytest.approx(actor + 10 * critic)


def test_scales_from_the_data_make_the_update_blind_to_the_unit_of_reward():
    def loss(unit):
        bindings = ["Agent.reward_multiplier = None", "NCritics.dueling = True"]
        batch = random_batch([2, 5])
        batch.rews *= unit
        return make_agent(bindings=bindings)(batch).item()

    assert loss(1e-4) == pytest.approx(loss(1e4), rel=1e-4) and math.isfinite(loss(0))


def test_an_override_of_the_state_embedding_shapes_training_too():
    class Blind(Agent):
        def get_state_embedding(self, *args, **kwargs):
            state, hidden_state = super().get_state_embedding(*args, **kwargs)
            return state.detach(), hidden_state

    grads = gradients(make_agent(agent=Blind), random_batch([2, 5]))[1]
    assert {name.split(".")[0] for name in grads} == {"actor", "critics"}


def test_popart_scales_the_losses_by_the_updated_statistics():
    agent = constant_agent("Agent.offline_coeff = 0", "Agent.entropy_coeff = 0.1")
    agent(two_steps(), log_step=True)
    targets, rate = np.array([2 + 0.5 * 20, 4]), 5e-4 / (1 - (1 - 5e-4) ** 2)
    mu, nu = rate * targets.mean(), 100 + rate * ((targets**2).mean() - 100)
    sigma, entropy = math.sqrt(nu - mu**2), 1.5 * math.log(2)
    critic = (((np.array([10, 30]) - targets) / sigma) ** 2).mean()
    info = agent.update_info
    assert info["Critic Loss"].item() == pytest.approx(critic, rel=1e-5)
    assert info["Actor Loss"].item() == pytest.approx(
        -(17.5 - mu) / sigma - 0.1 * entropy, rel=1e-5
    )
    assert info["Policy Entropy"].item() == pytest.approx(entropy)


def test_get_values_shows_what_the_filter_sees():
    values = constant_agent().get_values(two_steps())
    assert values["advantage"].flatten().tolist() == pytest.approx([-0.75, 1.25])
    assert values["filter_weights"].flatten().tolist() == [0, 1]


def test_get_values_marks_the_real_steps():
    mask = make_agent().get_values(random_batch([2, 5]))["state_mask"]
    assert mask.shape == (2, 5, 2, 1) and mask[:, :, 0, 0].sum(1).tolist() == [2, 5]


@pytest.mark.parametrize(("online_coeff", "expected"), [(1, 0.25), (0, 0.5)])
def test_targets_take_the_minimum_of_two_draws_only_with_an_online_term(online_coeff, expected):
    settings = [f"online_coeff = {online_coeff}", "num_critics = 2", "popart = False", "gamma = 1"]
    agent = make_agent(bindings=[f"Agent.{setting}" for setting in settings])
    with torch.no_grad():
        agent.target_critics.net.weights[-1].zero_()
        agent.target_critics.net.biases[-1].copy_(torch.tensor([0.0, 1]).view(2, 1, 1))
    batch = random_batch([8] * 500)
    batch.rews.zero_()
    batch.dones.zero_()
    agent(batch, log_step=True)
    assert agent.update_info["TD Target"].item() == pytest.approx(expected, abs=0.02)


def test_n_step_sums_never_cross_into_the_next_row():
    steps = Steps(random_batch([1, 2]))
    steps.dones.zero_()
    values = torch.tensor([0.0, 10, 0, 0, 100]).view(1, 5, 1, 1)
    targets = steps.targets(torch.ones(1, 5, 1, 1), values, torch.tensor([0.5]), n_step=3)
    assert steps.pad(targets).flatten().tolist() == [6, 0, 26.5, 51]


def gradients(agent, batch, loss=None):
    agent = copy.deepcopy(agent)
    torch.manual_seed(1)
    total = agent(batch, log_step=False)
    (total if loss is None else agent.update_info[loss]).backward()
    grads = {name: p.grad for name, p in agent.named_parameters() if p.grad is not None}
    return total, grads, agent.state_dict()


@pytest.mark.parametrize("agent_type", [Agent, MultiTaskAgent])
@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("encoder", [FFTrajEncoder, GRUTrajEncoder, TformerTrajEncoder])
def test_padding_moves_no_loss_gradient_or_statistic(agent_type, actions, encoder):
    agent, batch = make_agent(actions, encoder, agent_type), random_batch([2, 5], actions)
    spoiled = copy.deepcopy(batch)
    for tensor in (spoiled.obs["observation"], spoiled.rl2s):
        tensor[0, 3:] = math.nan
    spoiled.rews[0, 2:], spoiled.actions[0, 2:], spoiled.time_idxs[0, 3:] = math.inf, -9, 777
    (total, grads, state), (total2, grads2, state2) = (
        gradients(agent, b) for b in (batch, spoiled)
    )
    assert total == total2 and same_weights(grads, grads2) and same_weights(state, state2)
    assert len(grads) == len(agent.trainable_params)  # as data-parallel training needs


def test_a_batchs_loss_is_the_mean_over_its_real_steps():
    agent = make_agent(bindings=["Agent.num_critics = 1"]).eval()
    short, long, both = (agent(random_batch(rows)).item() for rows in ([2], [5], [2, 5]))
    assert both == pytest.approx((2 * short + 5 * long) / 7, rel=1e-5)


@pytest.mark.parametrize("agent_type", [Agent, MultiTaskAgent])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_each_loss_trains_its_own_head_and_the_encoders(agent_type, actions):
    name = agent_type.__name__
    bindings = [f"{name}.online_coeff = 1", f"{name}.offline_coeff = 0"]
    agent, batch = (
        make_agent(actions, agent=agent_type, bindings=bindings),
        random_batch([5], actions),
    )

    def trained(loss):
        grads = gradients(agent, batch, loss)[1]
        return {name.split(".")[0] for name, grad in grads.items() if grad.any()}

    assert trained("Actor Loss") == {"actor", "tstep_encoder", "traj_encoder"}
    assert trained("Critic Loss") == {"critics", "tstep_encoder", "traj_encoder"}
    torch.nn.init.zeros_(agent.actor.mlp.output.weight)  # leaves only the way through the critic
    assert trained("Actor Loss") == {"actor"}


@pytest.mark.parametrize("agent_type", [Agent, MultiTaskAgent])
def test_actions_exactly_at_the_bounds_give_finite_gradients(agent_type):
    batch = random_batch([5], "box")
    batch.actions.sign_()
    total, grads, _ = gradients(make_agent("box", agent=agent_type), batch)
    assert total.isfinite() and all(grad.isfinite().all() for grad in grads.values())


def test_plain_cloning_skips_the_critics():
    agent = constant_agent("Agent.fake_filter = True", "Agent.online_coeff = 0")
    assert agent(two_steps()).item() == pytest.approx(0.1 * -(math.log(0.5) + math.log(0.25)) / 2)
    assert agent.update_info["Critic Loss"] == 0
    assert not any(parameter.requires_grad for parameter in agent.critics.parameters())


def test_a_mask_hook_sees_padded_losses_and_picks_the_steps_that_count():
    class LastStepOnly(Agent):
        def edit_critic_mask(self, batch, critic_loss, pad_mask):
            self.seen = critic_loss.detach(), pad_mask.clone()
            pad_mask[:, :-1] = False
            return pad_mask

    agent = make_agent(agent=LastStepOnly)
    agent(random_batch([2, 5]))
    losses, mask = agent.seen
    assert losses.shape == mask.shape == (2, 5, 4, 2, 1) and mask.sum() == 7 * 4 * 2
    assert agent.update_info["Critic Loss"].item() == pytest.approx(
        losses[1, -1].mean().item(), rel=1e-5
    )


def test_targets_are_frozen_in_eval_mode_and_move_by_tau():
    agent = constant_agent("Agent.tau = 0.25").train()
    assert not agent.target_critics.training and not agent.target_actor.training
    assert not any(parameter.requires_grad for parameter in agent.target_critics.parameters())
    agent.after_optimizer_step(torch.tensor(0.0))
    agent.after_optimizer_step(1.0)
    assert agent.target_critics.net.biases[-1].flatten().tolist() == [3.25, 0.5, 0.75]


@pytest.mark.parametrize("agent_type", [Agent, MultiTaskAgent])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_only_the_last_discount_acts(agent_type, actions):
    agent, batch = make_agent(actions, agent=agent_type).eval(), random_batch([5], actions)
    inputs = (batch.obs, batch.rl2s, batch.time_idxs)
    before, _ = agent.get_actions(*inputs, sample=False)
    with torch.no_grad():
        agent.actor.mlp.output.weight.chunk(2)[0].normal_()
    assert torch.equal(agent.get_actions(*inputs, sample=False)[0], before)


def test_filters():
    advantages = torch.tensor([-1.0, 0, 2.01])
    assert binary_filter(advantages).tolist() == [False, False, True]
    weights = exp_filter(advantages, beta=2, clip_weights_high=5)
    assert weights.tolist() == pytest.approx([math.exp(-2), 1, 5])
    assert leaky_relu_filter(advantages).tolist() == pytest.approx([1e-7, 0.01, 2.01025])


def test_a_binding_on_agent_reaches_the_multitask_agent():
    bindings = ["Agent.reward_multiplier = 3", "Agent.tau = 0.1", "MultiTaskAgent.tau = 0.2"]
    agent = make_agent(agent=MultiTaskAgent, bindings=bindings)
    assert (agent.reward_multiplier, agent.tau, agent.online_coeff) == (3, 0.2, 0)
    with pytest.raises(ConfigError, match="Did you mean 'tau'"):
        make_agent(bindings=["MultiTaskAgent.taus = 1"])


def test_settings_that_cannot_work_together_are_refused():
    with pytest.raises(ConfigError, match="GMM.*online_coeff = 0"):
        make_agent("box", bindings=["Actor.continuous_dist_type = @GMM"])
    with pytest.raises(ConfigError, match="Agent cannot use NCriticsTwoHot"):
        make_agent(bindings=["Agent.critic_type = @NCriticsTwoHot"])
