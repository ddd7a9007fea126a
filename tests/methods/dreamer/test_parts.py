import math

import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch.distributions import Normal

from amago_like.methods.dreamer import DreamerSize
from amago_like.methods.dreamer.actors import action_distribution
from amago_like.methods.dreamer.layers import (
    BlockLinear,
    NormAct,
    TwoHot,
    draw_one_hot,
    unimix,
)
from amago_like.methods.dreamer.returns import ReturnScale, lambda_returns
from amago_like.methods.dreamer.rssm import RSSM, kl_divergence
from amago_like.methods.dreamer.world_model import redundancy


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 3, 8)])
def test_the_cpu_norm_equals_torchs_with_its_gradients(shape):
    norm, weights = NormAct(8), torch.randn(shape)
    x = (torch.randn(shape) + 1).requires_grad_()
    norm.gain.data.uniform_(0.5, 2)
    ours, theirs = norm(x), F.silu(F.rms_norm(x, (8,), norm.gain, 1e-4))
    grads = [torch.autograd.grad(y, [x, norm.gain], weights) for y in (ours, theirs)]
    torch.testing.assert_close((ours, grads[0]), (theirs, grads[1]))
    with torch.no_grad():
        torch.testing.assert_close(norm(x), theirs)


def test_a_block_map_is_block_diagonal():
    blocks, x = BlockLinear(6, 9, 3), torch.randn(4, 6)
    torch.testing.assert_close(blocks(x).flatten(1), x @ torch.block_diag(*blocks.weight))


def test_two_hot_bins_means_and_losses():
    two_hot = TwoHot(255)
    assert two_hot.bins[[127, 128, -1]].tolist() == pytest.approx([0, 0.1706, 4.85e8], rel=1e-3)
    assert two_hot.mean(torch.zeros(255)) == 0
    logits = torch.randn(255)
    logs = logits.log_softmax(0)
    targets = torch.tensor([0.25 * two_hot.bins[128], -1e12, 0])
    expected = -torch.stack([0.75 * logs[127] + 0.25 * logs[128], logs[0], logs[127]])
    torch.testing.assert_close(two_hot.loss(logits, targets), expected)
    halves = torch.full((255,), -math.inf).index_fill(0, torch.tensor([126, 130]), 0)
    torch.testing.assert_close(two_hot.mean(halves), two_hot.bins[[126, 130]].mean())


def test_latents_follow_the_mixed_probabilities_and_pass_their_gradient():
    mixed = unimix(torch.tensor([0.0, -99, math.log(3)]))
    assert mixed.tolist() == pytest.approx([0.2475 + 0.01 / 3, 0.01 / 3, 0.7425 + 0.01 / 3])
    drawn = draw_one_hot(mixed.requires_grad_().expand(20_000, 3))
    assert set(drawn.flatten().tolist()) == {0, 1}
    torch.testing.assert_close(drawn.mean(0), mixed, atol=0.01, rtol=0)
    assert torch.autograd.grad(drawn[0, 1], mixed)[0].tolist() == [0, 1, 0]


def test_the_divergence_is_summed_over_variables():
    first, second = torch.tensor([[[0.5, 0.5]] * 3]), torch.tensor([[[0.25, 0.75]] * 3])
    assert kl_divergence(first, second).item() == pytest.approx(3 * 0.5 * math.log(4 / 3))


def test_a_step_of_the_core_follows_its_equations():
    rssm = RSSM(DreamerSize("cpu", memory=8, groups=2, units=3), 5, 2)
    memory, latent, action = torch.randn(1, 8), torch.rand(1, 64), torch.tensor([[3.0, -0.5]])
    parts = rssm.from_memory(memory), rssm.from_latent(latent)
    shared = torch.cat([*parts, rssm.from_action(torch.tensor([[1.0, -0.5]]))], -1)
    own = torch.cat([memory[:, 4 * g : 4 * g + 4] @ rssm.own.weight[g] for g in range(2)], -1)
    hidden, expected = rssm.activate(own + shared @ rssm.shared.weight.T), []
    for group, block in enumerate([slice(0, 4), slice(4, 8)]):
        reset, candidate, update = (hidden[:, block] @ rssm.gates.weight[group]).chunk(3, -1)
        gate = torch.sigmoid(update - 1)
        expected += [gate * (reset.sigmoid() * candidate).tanh() + (1 - gate) * memory[:, block]]
    found = rssm.advance(memory, latent, rssm.encode_actions(action))
    torch.testing.assert_close(found, torch.cat(expected, -1))


def test_lambda_returns_by_hand():
    rewards, values = torch.tensor([1.0, 2, 4]), torch.tensor([10.0, 20, 40])
    found = lambda_returns(rewards, torch.tensor([0.5, 0.5, 0.25]), values, 0.5)
    assert found.tolist() == [1 + 0.5 * (5 + 10.5 / 2), 2 + 0.5 * (10 + 14 / 2), 14]
    cut = lambda_returns(rewards, torch.full((3,), 0.5), values, torch.tensor([1.0, 0, 1]))
    assert cut.tolist() == [7, 12, 24]


def test_the_return_scale_moves_slowly_is_at_least_one_and_survives_nan():
    scale = ReturnScale()
    assert scale.update(torch.arange(101.0)) == 1
    assert scale.percentiles.tolist() == pytest.approx([0.05, 0.95])
    assert scale.update(torch.arange(101.0) * 10).item() == pytest.approx(0.99 * 0.9 + 9)
    assert scale.update(torch.full((3,), torch.nan)).item() == pytest.approx(0.99 * 0.9 + 9)


def test_the_redundancy_loss_by_hand():
    first = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    # The sample deviation makes a perfect correlation 3 / 4.
    assert redundancy(first, 7 * first + 2, 0.1).item() == pytest.approx(2 / 16)
    assert redundancy(first, first.flip(1), 0.1).item() == pytest.approx(2 + 0.1 * 2 * 9 / 16)


def test_the_actors_distributions():
    normal, outputs = action_distribution(spaces.Box(-1, 1, (2,))), torch.tensor([2.0, -1, 0, 0])
    same = Normal(outputs[:2].tanh(), 0.1 + 0.9 / (1 + math.exp(-2)))
    action = torch.tensor([1.7, 0.2])
    expected = same.log_prob(action).sum(), same.entropy().sum()
    torch.testing.assert_close(normal.log_prob_and_entropy(outputs, action), expected)
    assert normal.to_policy_form(action).tolist() == pytest.approx([1, 0.2])

    choices = action_distribution(spaces.MultiDiscrete([2, 3]))
    found = choices.log_prob_and_entropy(torch.zeros(5), torch.tensor([1.0, 0, 0, 0, 1]))
    assert [value.item() for value in found] == pytest.approx([-math.log(6), math.log(6)])
    mode = choices.choose(torch.tensor([0.0, 1, 5, 9, 2]), sample=False)
    assert choices.to_policy_form(mode).tolist() == [1, 1]
