"""Acting takes tensors of fixed shapes and resets by mask, so one recorded step serves for all."""

import functools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from amago_like import get_traj_encoder_cls
from amago_like.contract import StepInput
from amago_like.methods.dreamer import DreamerAgent
from amago_like.methods.ppo import PPOAgent
from amago_like.nets.traj_encoders import TformerTrajEncoder
from amago_like.nets.transformer import FlashAttention
from tests.methods.presets import DREAMER, PPO
from tests.support import make_agent

ENVS, CPU = 3, torch.device("cpu")
SINKS = (
    "TformerTrajEncoder.attention_type = @ClippedSlidingSinkAttention",
    "TformerTrajEncoder.pos_emb = 'rope'",
    "ClippedSlidingSinkAttention.window_size = 3",
    "ClippedSlidingSinkAttention.sink_size = 2",
)
SIGMA_REPARAM = ("TformerTrajEncoder.sigma_reparam = True",)
MODELS = [(name, ()) for name in ("identity", "ff", "rnn", "mamba", "transformer")]


def steps(agent, count):
    """One env never ends, one ends twice in a row, and one ends with a full context."""
    times = torch.zeros(ENVS, dtype=torch.int64)
    for step in range(count):
        times[torch.tensor([False, step in (3, 4), step == 11])] = 0
        obs, rl2s = torch.randn(ENVS, 1, 4), torch.randn(ENVS, 1, 1 + agent.action_dim)
        yield StepInput({"observation": obs}, rl2s, times.view(-1, 1, 1).clone()), times == 0
        times += 1


@pytest.mark.parametrize("actions", ["box", "discrete"])
@pytest.mark.parametrize(
    ("encoder", "bindings"), [*MODELS, ("transformer", SINKS), ("transformer", SIGMA_REPARAM)]
)
def test_a_recorded_step_replays_across_resets_and_past_the_context(encoder, bindings, actions):
    assert_replays(make_agent(actions, get_traj_encoder_cls(encoder), bindings=bindings).eval())


@pytest.mark.parametrize(("cls", "bindings"), [(PPOAgent, PPO), (DreamerAgent, DREAMER)])
def test_so_does_that_of_the_other_agents_with_fixed_shapes(cls, bindings):
    assert_replays(make_agent(agent=cls, bindings=bindings).eval())


@torch.no_grad()
def assert_replays(agent):
    inputs = list(steps(agent, 3 * agent.max_seq_len))
    eager, replayed, scratch = (agent.init_hidden_state(ENVS, CPU) for _ in range(3))
    shapes = tree_map(lambda leaf: getattr(leaf, "shape", None), eager)
    # It is recorded with an empty memory and no reset, where eager mode takes every shortcut.
    observation, no_resets = inputs[1]
    recorded = make_fx(lambda *args: agent.act(*args))(observation, scratch, no_resets)
    for step, (observation, is_first) in enumerate(inputs):
        if step == 6:  # the learner goes on updating the weights in place
            for parameter in agent.parameters():
                parameter.add_(0.01 * torch.randn_like(parameter))
        torch.manual_seed(step)
        expected, eager, extras = agent.act(observation, eager, is_first)
        torch.manual_seed(step)
        action, replayed, replayed_extras = recorded(observation, replayed, is_first)
        torch.testing.assert_close((action, replayed, replayed_extras), (expected, eager, extras))
        assert tree_map(lambda leaf: getattr(leaf, "shape", None), eager) == shapes


@pytest.mark.parametrize("name", ["rnn", "mamba", "transformer"])
@torch.no_grad()
def test_a_reset_clears_only_the_marked_envs_and_none_costs_no_copy(name):
    encoder = get_traj_encoder_cls(name)(4, 8).eval()
    tokens, times = torch.randn(ENVS, 1, 4), torch.zeros(ENVS, 1, 1, dtype=torch.int64)
    first, state = encoder(tokens, times, encoder.init_hidden_state(ENVS, CPU))
    _, state = encoder(-tokens, times, state)
    assert all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(state))
    assert encoder.reset_state(state, torch.zeros(ENVS, dtype=torch.bool)) is state
    again, _ = encoder(tokens, times, encoder.reset_state(state, torch.tensor([0, 1, 0]).bool()))
    assert torch.isclose(again, first, atol=1e-5).all(-1).flatten().tolist() == [False, True, False]


@torch.no_grad()
def test_eager_attention_on_a_cpu_reads_only_the_slots_that_some_env_has_reached():
    encoder, keys = TformerTrajEncoder(4, 3, n_layers=1).eval(), []
    encoder.attention.register_forward_pre_hook(lambda _, qkv: keys.append(qkv[1].shape[2]))
    cache = encoder.init_hidden_state(2, CPU)
    for is_first in ([0, 0], [0, 0], [1, 0], [0, 0], [0, 1], [1, 1]):
        cache = encoder.reset_state(cache, torch.tensor(is_first).bool())
        encoder(torch.randn(2, 1, 4), cache.steps.clone(), cache)
    assert keys == [1, 2, 3, 3, 3, 1]


def test_the_cache_takes_the_precision_of_autocast_and_can_be_reset_by_itself():
    encoder = TformerTrajEncoder(4, 3, d_model=8, n_heads=2, n_layers=2, pos_emb="rope").eval()
    cache = encoder.init_hidden_state(2, CPU)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        rings = encoder.init_hidden_state(2, CPU).layers
        encoder(torch.randn(2, 1, 4), cache.steps.clone(), cache)
    assert {ring.dtype for ring in rings + cache.layers} == {torch.bfloat16}
    assert not cache.layers[0].is_inference()
    cache.reset(np.array([True, False]))
    assert cache.steps.tolist() == [[0], [1]] and cache.slot_steps[:, 0].tolist() == [-1, 0]


@pytest.mark.parametrize("window", [-1, 20])
def test_an_env_far_into_its_episode_attends_apart_and_gets_the_same_result(window):
    torch.manual_seed(0)
    attention = functools.partial(FlashAttention, window_size=(window, -1))
    sizes = {"d_model": 512, "d_ff": 8, "n_layers": 1, "attention_type": attention}
    encoder = TformerTrajEncoder(4, 40, **sizes).eval()
    tokens, times = torch.randn(16, 40, 4), torch.arange(40).expand(16, 40)
    cache = encoder.init_hidden_state(16, torch.device("cpu"))
    with torch.no_grad():
        whole, _ = encoder(tokens, times)
        for t in range(40):
            encoder.reset_state(cache, torch.arange(16) != 3)
            stepped, _ = encoder(tokens[:, t, None], times[:, t, None], cache)
        alone, _ = encoder(tokens[:, -1:], times[:, -1:])
        spans = cache.spans(encoder.attention, 512)
    assert spans == [(slice(None), 1), (slice(3, 4), 40 if window < 0 else 21)]
    torch.testing.assert_close(stepped[3, 0], whole[3, -1], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(stepped[:3], alone[:3], rtol=1e-4, atol=1e-4)
