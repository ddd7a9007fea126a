"""The LSTM and the minGRU."""

import gin
import pytest
import torch

from amago_like import cli_utils, get_traj_encoder_cls, load_config, load_policy
from amago_like.nets import check_traj_encoder
from amago_like.nets.traj_encoders.min_gru import linear_recurrence
from tests import test_learning
from tests.methods.ppo import test_learning as test_ppo_learning
from tests.methods.presets import PPO
from tests.nets.test_acting import assert_replays
from tests.probes import Recall
from tests.support import make_agent

SMALL = [
    f"{name}TrajEncoder.{setting}"
    for name in ("LSTM", "MinGRU")
    for setting in ("d_hidden = 32", "d_output = 32", "n_layers = 1")
]
both = pytest.mark.parametrize("cls", [get_traj_encoder_cls(name) for name in ("lstm", "mingru")])


def step_by_step(decays, inputs, state):
    states = []
    for decay, value in zip(decays.unbind(1), inputs.unbind(1), strict=True):
        states.append(state := decay * state + value)
    return torch.stack(states, 1)


def test_the_recurrence_by_hand():
    decays, inputs = torch.tensor([[0.5, 0, 1], [1, 2, 3]]).view(2, 1, 3, 1)
    assert linear_recurrence(decays, inputs, torch.tensor([[4.0]])).flatten().tolist() == [3, 2, 5]


@pytest.mark.parametrize("length", [1, 2, 7, 3000])
def test_the_scan_and_its_gradients_stay_accurate_at_any_length_and_timescale(length):
    torch.manual_seed(0)
    gates = (torch.randn(2, length, 6) + torch.tensor([-30, -9, -5, 0, 5, 30])).sigmoid()
    inputs = [1 - gates, gates * torch.randn_like(gates), torch.randn(2, 6)]
    weights, results = torch.randn_like(gates), []
    for function, dtype in (linear_recurrence, torch.float32), (step_by_step, torch.float64):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        states = function(*leaves)
        results.append([states, *torch.autograd.grad(states, leaves, weights.to(dtype))])
    for found, exact in zip(*results, strict=True):
        assert (found - exact).abs().max() < 2e-5 * exact.abs().max()


@both
def test_it_keeps_the_contract_and_its_acting_step_can_be_recorded(cls):
    check_traj_encoder(cls, d_hidden=8, d_output=6, n_layers=2)
    agent = make_agent(encoder=cls, bindings=[*SMALL, "Agent.store_states = True"]).eval()
    assert agent.is_pure and agent.why_not("fixed_shapes") is None
    assert_replays(agent)


@both
@pytest.mark.parametrize(
    "bindings",
    [["Agent.store_states = True"], [*PPO, "PPOAgent.kl_coeff = 0.1"]],
    ids=["actor-critic", "ppo"],
)
def test_it_trains_from_stored_states_in_bf16_and_loads(experiment, cls, bindings):
    deeper = f"{cls.__name__}.n_layers = 2"
    options = {"traj_encoder_type": cls, "mixed_precision": "bf16", "epochs": 2}
    (run := experiment(*bindings, *SMALL, deeper, **options)).learn()
    assert run.outcome["gradient_steps"] == 8 and run.hidden_state.dtype == torch.float32
    policy = load_policy(run.folder.path)
    assert policy.action_space.contains(policy.act(policy.observation_space.sample()))


@pytest.mark.parametrize(("name", "rows"), [("lstm", 2), ("mingru", 1)])
def test_the_recipes_and_the_switch_size_it(name, rows):
    def state_shape():
        return get_traj_encoder_cls(name)(4, 8).init_hidden_state(5, "cpu").shape

    load_config("popgym")
    assert state_shape() == (rows, 5, 64)
    gin.clear_config()
    cli_utils.switch_traj_encoder(config := {}, name, memory_size=24, layers=3)
    cli_utils.use_config(config, finalize=False)
    assert state_shape() == (3 * rows, 5, 24)


@both
@pytest.mark.parametrize(
    "bindings",
    [(*test_learning.QUICK, "FFTstepEncoder.hide_rl2s = True"), (*PPO, *test_ppo_learning.QUICK)],
    ids=["actor-critic", "ppo"],
)
@pytest.mark.probe
def test_it_learns_to_recall(experiment, cls, bindings):
    options = {"make_train_env": Recall, "target_score": 0.95, "epochs": 60}
    (run := experiment(*bindings, *SMALL, traj_encoder_type=cls, **options)).learn()
    assert run.outcome["score"] >= 0.95
