"""`AutoAgent` against values worked out by hand, and its acting against its training."""

import math

import pytest
import torch

from amago_like.agent import Agent, MultiTaskAgent, relative_filter
from amago_like.agent.auto import AutoAgent
from amago_like.agent.steps import Steps
from amago_like.contract import EXPLORER_ACTION, StepInput
from amago_like.nets.traj_encoders import GRUTrajEncoder, LSTMTrajEncoder
from tests.agent.test_actor_critic import two_steps
from tests.support import ACTION_SPACES, make_agent, random_batch


def constant_agent(*bindings):
    """Everywhere, pi = (0.5, 0.25, 0.25), Q = (1, 2, 3), and the target critic's Q = (4, 0, 0)."""
    settings = ["use_multigamma = False", "num_critics = 1", "gamma = 0.5", "reward_multiplier = 2"]
    settings = [f"Agent.{setting}" for setting in (*settings, "popart = False")]
    settings.append("NCritics.dueling = True")
    agent = make_agent(agent=AutoAgent, bindings=[*settings, *bindings])
    with torch.no_grad():
        agent.actor.mlp.output.weight.zero_()
        agent.actor.mlp.output.bias.copy_(torch.tensor([0.5, 0.25, 0.25]).log())
        agent.critics.net.weights[-1].zero_()
        agent.critics.net.biases[-1].copy_(torch.tensor([2.0, 1, 2, 3]))  # V, then advantages
        agent.critics.advantage_scales.fill_(1)
        agent.target_critics.advantage_scales.fill_(1)
        agent.hard_sync_targets()
        agent.target_critics.net.biases[-1].copy_(torch.tensor([4 / 3, 4, 0, 0]))
    return agent


@pytest.mark.parametrize(
    ("terminated", "setting", "targets"),
    [
        (True, "td_lambda = 0", (3, 4)),  # the rewards are 2 and 4, and the target V is 2
        (True, "td_lambda = 1", (4, 4)),
        (False, "td_lambda = 0.5", (2 + 0.5 * (1 + 2.5), 5)),
        (False, "n_step = 1", (3, 5)),
        (False, "n_step = 2", (2 + 0.5 * (0.2 * 2 + 0.8 * 5), 5)),
    ],
)
def test_critic_loss(terminated, setting, targets):
    metrics = constant_agent(f"AutoAgent.{setting}").loss(two_steps(terminated)).metrics
    expected = ((1 - targets[0]) ** 2 + (3 - targets[1]) ** 2) / 2
    assert metrics["Critic Loss"].item() == pytest.approx(expected)


def test_the_actor_is_fitted_to_the_softmax_of_gaps_over_their_spread():
    agent = constant_agent("AutoAgent.greedy_temperature = 2", "Agent.offline_coeff = 0")
    metrics = agent.loss(two_steps()).metrics
    wanted = (torch.tensor([-1.0, 0, 1]) / (2 * math.sqrt(2 / 3))).softmax(0)
    expected = -(wanted * torch.tensor([0.5, 0.25, 0.25]).log()).sum()
    assert metrics["Actor Loss"].item() == pytest.approx(expected.item())


def test_without_that_the_actor_maximises_q_and_clones_what_has_an_advantage():
    metrics = constant_agent("AutoAgent.greedy_temperature = None").loss(two_steps()).metrics
    assert metrics["Actor Loss"].item() == pytest.approx(-1.75 + 0.1 * -math.log(0.25) / 2)


def test_get_values():
    values = constant_agent().get_values(two_steps())
    assert values["q_sa"].flatten().tolist() == pytest.approx([1, 3])
    assert values["advantage"].flatten().tolist() == pytest.approx([-0.75, 1.25])


@pytest.mark.parametrize("n_step", [None, 7])
def test_lambda_targets_equal_the_recursion_and_never_cross_into_another_row(n_step):
    batch = random_batch([7, 1, 4])
    steps, values = Steps(batch), torch.randn(1, 15, 1, 1)
    rewards = torch.randn(1, 15, 1, 1) * steps.acted
    found = steps.targets(rewards, values, torch.tensor([0.9]), n_step, 0.7).flatten()
    for first, length in [(0, 7), (8, 1), (10, 4)]:
        target = rewards.flatten()[first + length - 1]  # each row terminates
        for t in reversed(range(first, first + length - 1)):
            target = rewards.flatten()[t] + 0.9 * (0.3 * values.flatten()[t + 1] + 0.7 * target)
        assert found[first].item() == pytest.approx(target.item(), abs=1e-5)


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_every_parameter_learns_whatever_the_actions(actions):
    agent = make_agent(actions, agent=AutoAgent, bindings=["AutoAgent.action_memory = 4"])
    agent.loss(random_batch([5, 2], actions), True).loss.backward()
    assert all(one.grad is not None and one.grad.isfinite().all() for one in agent.trainable_params)


@pytest.mark.parametrize("actions", ["discrete", "multidiscrete"])
def test_the_memory_of_actions_is_the_same_step_by_step(actions):
    agent = make_agent(actions, agent=AutoAgent, bindings=["AutoAgent.action_memory = 4"]).eval()
    batch = random_batch([7], actions)
    steps = Steps(batch)
    whole, state = agent._encode(steps, None).keys, None
    for t in range(8):
        obs = {key: value[:, t : t + 1] for key, value in batch.obs.items()}
        now = StepInput(obs, batch.rl2s[:, t : t + 1], batch.time_idxs[:, t : t + 1])
        with torch.no_grad():
            state = agent.act(now, state, torch.tensor([t == 0])).state
        assert torch.allclose(state[1][0, :, :-1], whole[t], atol=1e-4)


@pytest.mark.parametrize(("target", "sign"), [(5, 1), (-5, -1)])
def test_the_temperature_moves_towards_the_target_entropy(target, sign):
    agent = make_agent("box", agent=AutoAgent, bindings=[f"AutoAgent.target_entropy = {target}"])
    agent.loss(random_batch([5], "box"))
    assert agent.log_temperature.item() == pytest.approx(math.log(0.01) + sign * 0.02)


@pytest.mark.parametrize("encoder", [GRUTrajEncoder, LSTMTrajEncoder])
def test_a_table_of_actions_trains_from_stored_states(experiment, encoder):
    run = experiment("Agent.store_states = True", agent_type=AutoAgent, traj_encoder_type=encoder)
    run.learn()
    states = run.dataset.sample_batch(run.size_of_batches, 0).states
    assert states.abs().sum() > 0


@pytest.mark.parametrize(("last_q", "decay"), [(3, 1), (0.9, math.exp(-0.1 * 0.75 / 0.1))])
def test_a_trace_is_cut_at_an_action_that_is_worse_than_the_policy(last_q, decay):
    agent = constant_agent("AutoAgent.td_lambda = 1", "AutoAgent.cut_traces = True")
    with torch.no_grad():  # the second step takes the last action
        agent.critics.net.biases[-1].copy_(torch.tensor([(2 + last_q) / 3, 1, 1, last_q]))
    target = 2 + 0.5 * ((1 - decay) * 2 + decay * 4)
    loss = agent.loss(two_steps()).metrics["Critic Loss"].item()
    assert loss == pytest.approx(((1 - target) ** 2 + (last_q - 4) ** 2) / 2, rel=1e-5)


@pytest.mark.parametrize("owner", ["Agent", "AutoAgent"])
def test_a_setting_holds_on_either_class_and_changes_no_other(owner):
    plain = make_agent(agent=AutoAgent)
    changed = make_agent(agent=AutoAgent, bindings=[f"{owner}.td_lambda = 0.3"])
    numbers = {k: v for k, v in vars(plain).items() if isinstance(v, int | float | None)}
    assert {k: vars(changed)[k] for k in numbers} == numbers | {"td_lambda": 0.3}


WHOLE = ["transition_width = 8", "explorer = True", "reward_model = True", "action_memory = 4"]
WHOLE = [f"Agent.{setting}" for setting in WHOLE]


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("agent_type", [Agent, AutoAgent, MultiTaskAgent])
def test_every_part_learns_and_acts_in_every_agent(actions, agent_type):
    agent = make_agent(actions, agent=agent_type, bindings=WHOLE)
    batch = random_batch([5, 2], actions)
    agent.loss(batch, True).loss.backward()
    assert all(one.grad is not None and one.grad.isfinite().all() for one in agent.trainable_params)
    acted = agent.eval().act(step_of(batch, 0), None, torch.ones(2, dtype=torch.bool))
    assert acted.extras[EXPLORER_ACTION].shape == (2, agent.action_dim)


def step_of(batch, t):
    obs = {key: value[:, t : t + 1] for key, value in batch.obs.items()}
    return StepInput(obs, batch.rl2s[:, t : t + 1], batch.time_idxs[:, t : t + 1])


def test_transitions_are_encoded_alike_in_training_and_over_two_episodes_of_acting():
    agent = make_agent(agent=AutoAgent, bindings=["Agent.transition_width = 8"]).eval()
    batch, state = random_batch([6]), agent.init_hidden_state(1, "cpu")
    whole = agent._encode(Steps(batch), None).states
    with torch.no_grad():
        for t in [*range(4), *range(7)]:
            state = agent.reset_state(state, torch.tensor([t == 0]))
            features, state = agent.get_state_embedding(*step_of(batch, t), state)
            torch.testing.assert_close(features[0, 0], whole[0, t], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("binding", "changed"),
    [("hide_rewards = True", 0), ("hide_rl2s = True", 1), ("specify_obs_keys = []", None)],
)
def test_what_the_timestep_encoder_hides_never_reaches_the_memory(binding, changed):
    def is_noticed(*bindings):
        agent = make_agent(agent=AutoAgent, bindings=["Agent.transition_width = 8", *bindings])
        batch = random_batch([4])
        before = agent.eval()._encode(Steps(batch), None).states
        for values in batch.obs.values() if changed is None else [batch.rl2s[..., changed]]:
            values[:, 2] += 0.5
        return not torch.equal(before, agent._encode(Steps(batch), None).states)

    assert is_noticed() and not is_noticed(f"FFTstepEncoder.{binding}")


def test_the_relative_filter_ignores_the_level_and_scale_of_advantages():
    weights = relative_filter(torch.tensor([-500.0, -300]).view(1, 2, 1, 1))
    assert weights.flatten().tolist() == pytest.approx([1 / math.e, math.e])


@pytest.mark.parametrize("parent", [Agent, AutoAgent])
def test_an_auxiliary_loss_gets_the_features_of_the_one_pass_and_trains_the_encoders(parent):
    class Auxiliary(parent):
        def auxiliary_loss(self, features, batch):
            self.features = features
            return 3 * features[0, 1, 0]

    batch, passes = random_batch([2, 5]), []
    plain, agent = (make_agent(agent=cls).eval() for cls in (parent, Auxiliary))
    agent.traj_encoder.forward_packed = lambda *inputs, own=agent.traj_encoder.forward_packed: (
        passes.append(1) or own(*inputs)
    )
    losses = []
    for one in (plain, agent):
        torch.manual_seed(0)
        losses.append(one.loss(batch))
    features = agent.get_state_embedding(batch.obs, batch.rl2s, batch.time_idxs)[0]
    assert len(passes) == 1 and not agent.features[0, 3:].any()
    torch.testing.assert_close(agent.features[1], features[1], atol=1e-4, rtol=1e-4)
    added = losses[1].metrics["Auxiliary Loss"]
    torch.testing.assert_close(losses[1].loss, losses[0].loss + added)
    added.backward()
    assert agent.get_grad_norms()["TstepEncoder Grad Norm"] > 0


@pytest.mark.parametrize(
    ("binding", "weight"),
    [
        ("tau = 0.5", 0),
        ("fbc_filter_func = @binary_filter", 0),
        ("online_coeff = 0", 0.3),
        ("fake_filter = True", 0.3),
        ("fbc_filter_func = @exp_filter", 0.3),
    ],
)
def test_cloning_has_a_weight_whenever_a_setting_asks_for_it(binding, weight):
    agent = make_agent(agent=AutoAgent, bindings=["Agent.offline_coeff = None", f"Agent.{binding}"])
    assert agent.offline_coeff == weight


def test_a_subclass_may_encode_with_the_two_encoders_alone():
    class Own(AutoAgent):
        def get_state_embedding(self, obs, rl2s, time_idxs, hidden_state=None):
            return self.traj_encoder(self.tstep_encoder(obs, rl2s), time_idxs, hidden_state)

    agent, batch = make_agent(agent=Own, bindings=WHOLE), random_batch([5, 2])
    assert agent.loss(batch).loss.isfinite()
    assert len(agent.eval().act(step_of(batch, 0), None, torch.ones(2) > 0).action) == 2
