import copy

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from amago_like.agent import Agent
from amago_like.nets import actor_critic, cnn, traj_encoders, transformer, tstep_encoders
from amago_like.nets.actor_critic import NCritics
from amago_like.nets.capabilities import declares, overrides, why_not
from amago_like.nets.ff import SigmaReparam
from amago_like.nets.layers.packing import MAGIC_PAD_VAL, Packing
from amago_like.nets.traj_encoders import FFTrajEncoder, GRUTrajEncoder, TformerTrajEncoder
from amago_like.nets.tstep_encoders import FFTstepEncoder, TstepEncoder
from tests.released.traces import TRACED, tiny_experiment

OBS = spaces.Dict(observation=spaces.Box(-1, 1, (2,)))
RL2 = spaces.Box(-np.inf, np.inf, (3,))
PACKING = Packing(np.array([1, 3]), 3, torch.device("cpu"))
ALL = ("packs", "fixed_shapes", "carries_state", "pure")


def declared(module):
    return {name for name in ALL if declares(module, name)}


def agent_of(cls=Agent, tstep=FFTstepEncoder, traj=GRUTrajEncoder):
    return cls(OBS, RL2, spaces.Discrete(2), 4, tstep, traj)


def padded_batch():
    obs, rl2s = torch.randn(2, 3, 2), torch.randn(2, 3, 3)
    obs[0, 1:] = rl2s[0, 1:] = MAGIC_PAD_VAL
    return {"observation": obs}, rl2s


def rl2s_seen_by(encoder):
    seen = {}  # by a global hook, since a module with hooks of its own does not pack
    with register_module_forward_pre_hook(lambda module, inputs: seen.update({module: inputs})):
        encoder.forward_packed(*padded_batch(), PACKING)
    return seen[encoder][1]


class Empty(FFTstepEncoder):
    pass


class Narrow(FFTstepEncoder):
    def __init__(self, obs_space, rl2_space):
        super().__init__(obs_space, rl2_space, d_hidden=8)

    def extra_repr(self):
        return self.nickname()

    def nickname(self):
        return "narrow"


class Doubling:
    def inner_forward(self, obs, rl2s, log_dict=None):
        return 2 * super().inner_forward(obs, rl2s, log_dict)


class Doubled(Doubling, FFTstepEncoder):
    pass


class DoubledAndDeclared(Doubled):
    packs = pure = True


class WithIdleLayer(FFTstepEncoder):
    def __init__(self, obs_space, rl2_space):
        super().__init__(obs_space, rl2_space)
        self.mlp.idle = nn.Linear(2, 2)


class OwnLayer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Own(TstepEncoder):
    emb_dim = 4

    def __init__(self, obs_space, rl2_space):
        super().__init__(obs_space, rl2_space)
        self.layer = OwnLayer(2, 4)

    def inner_forward(self, obs, rl2s, log_dict=None):
        return self.layer(obs["observation"])


@gin.configurable
class OwnAndDeclared(Own):
    packs = pure = fixed_shapes = True


@pytest.mark.parametrize("case", TRACED)
def test_every_method_is_pure_and_all_but_the_planners_act_in_fixed_shapes(case):
    with tiny_experiment(bindings=TRACED[case]) as run:
        run.start()
        assert run.policy.why_not("pure") is None
        assert run.policy.is_pure
        assert (run.policy.why_not("fixed_shapes") is None) == (case not in ("dagger", "video"))


def test_every_built_in_part_declares_for_all_of_its_methods():
    for package in (actor_critic, cnn, traj_encoders, transformer, tstep_encoders):
        for cls in (getattr(package, name) for name in package.__all__):
            if hasattr(cls, "pure") and not getattr(cls, "__abstractmethods__", ()):
                declarer = next(parent for parent in cls.__mro__ if "pure" in vars(parent))
                assert cls.pure and cls.fixed_shapes and not overrides(cls, declarer), cls


@pytest.mark.parametrize(
    ("name", "more"),
    [("FF", {"packs"}), ("GRU", {"carries_state"}), ("Tformer", {"packs"}),
     ("Mamba", {"packs", "carries_state"})],
)  # fmt: skip
def test_an_empty_subclass_of_a_sequence_model_computes_the_same_bits(name, more):
    parent = getattr(traj_encoders, f"{name}TrajEncoder")
    outputs = []
    for cls in (parent, type("Child", (parent,), {})):
        torch.manual_seed(0)
        encoder = cls(4, 3)
        assert declared(encoder) == {"pure", "fixed_shapes", *more}
        outputs.append(encoder.forward_packed(torch.randn(4, 4), torch.arange(4), PACKING))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("cls", [Empty, Narrow, OwnAndDeclared])
def test_an_unchanged_subclass_or_a_declaration_gets_the_fast_paths(cls):
    agent = copy.deepcopy(agent_of(tstep=cls))
    assert agent.is_pure
    assert agent.why_not("fixed_shapes") is None
    assert rl2s_seen_by(agent.tstep_encoder).shape == (1, 4, 3)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Doubled, "overrides `inner_forward` without declaring `pure` again"),
        (WithIdleLayer, "adds `mlp.idle` without declaring `pure` again"),
        (Own, "does not declare `pure`"),
    ],
)
def test_a_changed_subclass_sees_the_padding_and_the_agent_says_why(cls, reason):
    agent = agent_of(tstep=cls)
    assert agent.why_not("pure") == f"{cls.__name__} (tstep_encoder) {reason}"
    assert not agent.is_pure
    assert agent.why_not("fixed_shapes")
    assert (rl2s_seen_by(agent.tstep_encoder)[0, 1:] == MAGIC_PAD_VAL).all()


def test_each_capability_is_declared_and_lost_by_itself():
    class OwnReset(TformerTrajEncoder):
        def reset_hidden_state(self, hidden_state, dones):
            return super().reset_hidden_state(hidden_state, dones)

    class OptedOut(FFTrajEncoder):
        pure = False

    assert declared(DoubledAndDeclared(OBS, RL2)) == {"packs", "pure"}
    assert declared(OwnReset(4, 3)) == {"packs"}
    assert declared(OptedOut(4, 3)) == {"packs", "fixed_shapes"}
    with pytest.raises(ValueError, match="not a capability"):
        declares(OptedOut(4, 3), "pakcs")


def test_subclasses_of_an_agent_follow_the_same_rules():
    class Same(Agent):
        pass

    class Masked(Agent):
        def edit_actor_mask(self, batch, actor_loss, pad_mask):
            return ~pad_mask

    class Branching(Agent):
        fixed_shapes = False

    assert agent_of(Same).is_pure
    assert agent_of(Masked).why_not("pure").startswith("Masked overrides `edit_actor_mask`")
    assert agent_of(Branching).is_pure
    assert agent_of(Branching).why_not("fixed_shapes") is not None
    agent = agent_of()
    agent.idle = nn.Parameter(torch.ones(()))
    assert agent.why_not("pure").startswith("Agent adds `idle`")


def test_torchs_own_layers_are_known_by_identity():
    impostor = type("Linear", (OwnLayer,), {"__module__": nn.Linear.__module__})
    assert declared(nn.Linear(2, 2)) == declared(SigmaReparam(2, 2)) == {"pure", "fixed_shapes"}
    assert declared(impostor(2, 2)) == set()
    assert why_not(FFTrajEncoder(4, 3, layer_type=SigmaReparam), "pure") is None
    assert why_not(FFTrajEncoder(4, 3, layer_type=OwnLayer), "pure") is not None


def test_a_critics_shortcuts_never_skip_its_own_forward_pass():
    class Constant(NCritics):
        pure = True

        def critic_network_forward(self, state, action, log_dict=None):
            return torch.ones_like(super().critic_network_forward(state, action, log_dict))

    state, action, gammas = torch.randn(1, 2, 4), torch.zeros(1, 1, 2, 1, 2), torch.tensor([0.9])
    assert (Constant(4, 2, True, gammas).action_values(state) == 1).all()
    assert (torch.stack(Constant(4, 2, False, gammas).judge(state, action, action)) == 1).all()
