"""A class defines AMAGO's methods or ours, and callers of either style reach all of its code."""

import itertools
import sys

import numpy as np
import pytest
import torch
from torch import nn

from amago_like import Agent
from amago_like.agent import BaseAgent
from amago_like.contract import ActOutput, LossOutput, StepInput
from amago_like.errors import ConfigError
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
    action, state, extras = agent.act(STEP, torch.tensor([5, 5]), SECOND, False)
    assert (action.tolist(), state.tolist(), extras) == (actions, [6, 1], {"sample": False})
    state = agent.reset_hidden_state(torch.tensor([5, 5]), SECOND.numpy())
    action, state = agent.get_actions(*STEP, hidden_state=state, sample=True)
    assert (action.tolist(), state.tolist()) == (actions, [6, 1])
    assert agent.step_extras == {"sample": True}
    assert agent.loss(None, True) == (loss, {"logged": True}, {})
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


def test_a_class_with_both_forms_of_a_method_is_refused():
    with pytest.raises(ConfigError, match="Both defines both `loss` and `forward`.*rename `loss`"):

        class Both(Released):
            def forward(self, batch, log_step):
                return self.loss(batch, batch)

            def loss(self, predicted, target):
                return 0


@pytest.mark.parametrize("name", ["act", "loss", "get_actions", "reset_hidden_state"])
def test_an_attribute_that_the_engine_would_pass_over_is_refused(name):
    with pytest.raises(ConfigError, match=f"`{name}`"):
        setattr(make_agent(agent=Native), name, nn.PReLU())


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("in_amago_style", [False, True])
def test_training_goes_through_forward_only_for_amagos_style(experiment, in_amago_style, precision):
    callers = set()

    class Watched(Agent):
        def loss(self, batch, log_step=False):
            callers.add(sys._getframe(1).f_globals["__name__"])
            self.update_info["From a Hook"] = 7
            return super().loss(batch, log_step)

    class WithForward(Watched):
        def forward(self, batch, log_step):
            return super().forward(batch, log_step)

    run = experiment(
        agent_type=WithForward if in_amago_style else Watched, mixed_precision=precision
    )
    metrics = run.train_step(random_batch([3, 2]), log_step=True)
    assert callers == {"amago_like.compat.adapters" if in_amago_style else "amago_like.experiment"}
    assert metrics["From a Hook"] == 7 and "Critic Loss" in metrics


def test_a_forward_that_is_replaced_or_hooked_on_an_instance_is_trained_through(experiment):
    replaced, hooked = experiment(), experiment()
    usual = replaced.policy.forward
    replaced.policy.forward = lambda batch, log_step: 0 * usual(batch, log_step)
    hooked.policy.register_forward_hook(lambda _, inputs, loss: 0 * loss)
    for run in (replaced, hooked):
        assert run.train_step(random_batch([3, 2]), log_step=False)["Loss"] == 0


class ReleasedGRU(GRUTrajEncoder):
    def reset_hidden_state(self, hidden_state, dones):
        self.resets = [*getattr(self, "resets", []), dones.tolist()]
        return super().reset_hidden_state(hidden_state, dones)


class NativeGRU(ReleasedGRU):
    def reset_state(self, state, is_first):
        return super().reset_state(state, is_first)


@pytest.mark.parametrize("cls", [ReleasedGRU, NativeGRU])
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

    reset = Lazy(4, 8).reset_state
    assert reset({}, torch.tensor([False, False])) == {}
    assert reset({"sum": torch.ones(2)}, SECOND)["sum"].tolist() == [1, 0]


def test_the_check_finds_a_native_reset_that_leaks():
    class Leaky(GRUTrajEncoder):
        def reset_state(self, state, is_first):
            return state

    with pytest.raises(AssertionError, match="Leaky fails the check 'resets'"):
        check_traj_encoder(Leaky, d_hidden=4, d_output=4)
