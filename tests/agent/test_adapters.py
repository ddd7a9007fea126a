"""A class defines AMAGO's methods or ours, and callers of either style reach all of its code."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from amago_like import Agent
from amago_like.agent import BaseAgent
from amago_like.compat.adapters import ACT, LOSS, RESET
from amago_like.contract import ActOutput, LossOutput, StepInput
from amago_like.nets import check_traj_encoder
from amago_like.nets.traj_encoders import GRUTrajEncoder, IdentityTrajEncoder
from tests.support import make_agent, random_batch

STEP = StepInput(
    {"observation": torch.ones(2, 1, 4)}, torch.ones(2, 1, 4), torch.ones(2, 1, 1).long()
)
SECOND = torch.tensor([False, True])


class Released(BaseAgent):
    """Its state counts steps, and is its action."""

    def reset_hidden_state(self, hidden_state, dones):
        assert isinstance(dones, np.ndarray)
        return hidden_state * torch.from_numpy(~dones)

    def get_actions(self, obs, rl2s, time_idxs, hidden_state=None, sample=True):
        self.step_extras = {"sample": sample}
        return hidden_state + 1, hidden_state + 1

    def forward(self, batch, log_step):
        self.update_info = {"logged": log_step}
        return torch.tensor(1.0)


class Native(BaseAgent):
    def reset_state(self, state, is_first):
        return state * ~is_first

    def act(self, observation, state, is_first, sample=True):
        state = self.reset_state(state, is_first) + 1
        return ActOutput(state, state, {"sample": sample})

    def loss(self, batch, log_step=False):
        return LossOutput(torch.tensor(1.0), {"logged": log_step}, {})


def layer(style, digit, *parents):
    """A class that appends a digit to the action and the loss of the next one in line."""

    class InReleasedStyle(*parents):
        def get_actions(self, *args, **kwargs):
            action, state = super().get_actions(*args, **kwargs)
            return 10 * action + digit, state

        def forward(self, batch, log_step):
            return 10 * super().forward(batch, log_step) + digit

    class InNativeStyle(*parents):
        def act(self, observation, state, is_first, sample=True):
            output = super().act(observation, state, is_first, sample)
            return output._replace(action=10 * output.action + digit)

        def loss(self, batch, log_step=False):
            output = super().loss(batch, log_step)
            return output._replace(loss=10 * output.loss + digit)

    return InReleasedStyle if style is Released else InNativeStyle


def assert_both_styles_give(agent, digits=""):
    actions, loss = [int(f"6{digits}"), int(f"1{digits}")], int(f"1{digits}")
    action, state, extras = ACT.method_of(agent)(STEP, torch.tensor([5, 5]), SECOND, False)
    assert (action.tolist(), state.tolist(), extras) == (actions, [6, 1], {"sample": False})
    state = agent.reset_hidden_state(torch.tensor([5, 5]), SECOND.numpy())
    action, state = agent.get_actions(*STEP, hidden_state=state, sample=True)
    assert (action.tolist(), state.tolist()) == (actions, [6, 1])
    assert agent.step_extras == {"sample": True}
    assert LOSS.method_of(agent)(None, True) == (loss, {"logged": True}, {})
    assert (agent(None, log_step=False), agent.update_info) == (loss, {"logged": False})


@pytest.mark.parametrize("cls", [Released, Native])
def test_an_agent_in_one_style_answers_in_both(cls):
    agent = make_agent(agent=cls)
    assert_both_styles_give(agent)
    assert agent.act(STEP, torch.tensor([5, 5]), SECOND).state.tolist() == [6, 1]
    assert agent.loss(None).loss == 1


def test_an_agent_in_neither_style_is_abstract():
    with pytest.raises(TypeError, match="abstract.*act.*loss"):
        make_agent(agent=type("Neither", (BaseAgent,), {}))


@pytest.mark.parametrize("shape", ["chain", "mixins", "diamond", "mixin in two parents"])
@pytest.mark.parametrize("styles", list(itertools.product([Released, Native], repeat=3)))
def test_super_runs_each_override_once_and_in_order(shape, styles):
    root, inner, outer = styles
    mixin = layer(inner, 2)
    parents = {
        "chain": (layer(outer, 3, layer(inner, 2, root)),),
        "mixins": (layer(outer, 3), mixin, root),
        "diamond": (layer(outer, 3, root), layer(inner, 2, root)),
        "mixin in two parents": (type("Empty", (mixin, root), {}), layer(outer, 3, mixin, root)),
    }[shape]
    assert_both_styles_give(make_agent(agent=type("Child", parents, {})), "23")


class Helpers:
    def act(self, x):
        return "helper"

    def loss(self, predicted, target):
        return "helper"


@pytest.mark.parametrize("parents", [(Helpers, Released), (Released, Helpers)])
def test_unrelated_methods_called_act_and_loss_stay_the_users_own(parents):
    cls = type("WithHelpers", parents, {})
    for agent_type, digits in ((cls, ""), (layer(Released, 2, cls), "2")):
        agent = make_agent(agent=agent_type)
        assert agent.act(0) == agent.loss(0, 0) == "helper"
        assert_both_styles_give(agent, digits)


def test_a_released_forward_may_call_its_own_loss_of_the_same_signature():
    class Template(Released):
        def forward(self, batch, log_step):
            return 10 * super().forward(batch, log_step) + self.loss(batch, log_step)

        def loss(self, batch, log_step):
            return 2

    class Filled(Template):
        def loss(self, batch, log_step):
            return 3

    assert LOSS.method_of(make_agent(agent=Template))(None).loss == 12
    assert make_agent(agent=Filled)(None, False) == 13


def test_layers_called_act_and_loss_stay_the_users_own():
    class WithLayers(Agent):
        def init_encoders(self):
            super().init_encoders()
            self.act, self.loss = nn.PReLU(), nn.MSELoss()

        def forward(self, batch, log_step):
            zero = torch.zeros(1)
            return super().forward(batch, log_step) + self.loss(self.act(zero + 3), zero)

    batch, results = random_batch([3, 2]), []
    for cls in (Agent, WithLayers):
        agent = make_agent(agent=cls).eval()
        action = ACT.method_of(agent)(STEP, None, SECOND, False).action
        results.append((action, LOSS.method_of(agent)(batch).loss))
    assert "act.weight" in agent.state_dict()
    torch.testing.assert_close(results[1], (results[0][0], results[0][1] + 9))


def test_a_released_method_replaced_on_an_instance_is_used():
    agent = make_agent(agent=Native)
    agent.get_actions = lambda hidden_state, **_: ("patched", hidden_state)
    action, state, _ = ACT.method_of(agent)(STEP, torch.tensor([5, 5]), SECOND)
    assert (action, state.tolist()) == ("patched", [5, 0])


def test_a_built_in_act_passes_over_a_users_helper_called_reset_state():
    class WithHelper(Agent):
        def reset_state(self):
            raise AssertionError("This is not the library's to call.")

    agent = make_agent(encoder=GRUTrajEncoder, agent=WithHelper).eval()
    state = agent.init_hidden_state(2, torch.device("cpu"))
    assert torch.equal(*(agent.act(STEP, one, SECOND).state[:, 1] for one in (state, state + 1)))


class ReleasedGRU(GRUTrajEncoder):
    def reset_hidden_state(self, hidden_state, dones):
        self.resets = [*getattr(self, "resets", []), dones.tolist()]
        return super().reset_hidden_state(hidden_state, dones)


class NativeGRU(ReleasedGRU):
    def reset_state(self, state, is_first):
        return super().reset_state(state, is_first)


class GRUWithHelper(ReleasedGRU):
    def reset_state(self):
        raise AssertionError("This is not the library's to call.")


@pytest.mark.parametrize("cls", [ReleasedGRU, NativeGRU, GRUWithHelper])
def test_an_encoder_resets_in_both_styles_and_the_released_one_only_when_an_episode_ends(cls):
    check_traj_encoder(cls, d_hidden=4, d_output=4)
    agent, ones = make_agent(encoder=cls), torch.ones(1, 2, 1)
    assert agent.reset_state(ones, torch.tensor([False, False])) is ones
    assert agent.reset_state(ones, SECOND).flatten().tolist() == [1, 0]
    assert agent.reset_hidden_state(ones, np.array([True, False])).flatten().tolist() == [0, 1]
    assert agent.traj_encoder.resets == [[False, True], [True, False]]


def test_a_released_reset_is_called_only_when_an_episode_has_ended():
    class Lazy(IdentityTrajEncoder):
        def reset_hidden_state(self, hidden_state, dones):
            return {"sum": hidden_state["sum"] * torch.from_numpy(~dones)}

    reset = RESET.method_of(Lazy(4, 8))
    assert reset({}, torch.tensor([False, False])) == {}
    assert reset({"sum": torch.ones(2)}, SECOND)["sum"].tolist() == [1, 0]


def test_the_check_finds_a_native_reset_that_leaks():
    class Leaky(GRUTrajEncoder):
        def reset_state(self, state, is_first):
            return state

    with pytest.raises(AssertionError, match="Leaky fails the check 'resets'"):
        check_traj_encoder(Leaky, d_hidden=4, d_output=4)
