import math

import pytest
import torch

from amago_like.errors import ConfigError
from amago_like.nets import policy_dists as dists
from amago_like.nets.actor_critic import (
    Actor,
    BaseCriticHead,
    NCritics,
    NCriticsTwoHot,
    PopArtLayer,
)
from amago_like.nets.ff import MLP, Normalization, SigmaReparam
from amago_like.nets.layers.activations import short_softmax
from amago_like.nets.layers.positions import FixedPosEmb, LearnablePosEmb, RotaryPosEmb, rotate
from amago_like.nets.utils import InputNorm, symexp, symlog

GAMMAS = torch.tensor([0.5, 0.9])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_input_norm_leaves_out_padding_and_bad_batches():
    norm = InputNorm(2)
    norm.update_stats(torch.tensor([[[2.0, 0], [6, 0], [4, 4]]]))
    norm.update_stats(torch.tensor([[[math.nan, 1]]]))
    assert norm.mu.tolist() == pytest.approx([2, 0], abs=1e-3)  # the first rate is about a half
    assert norm.nu.tolist() == pytest.approx([10.5, 0.5], abs=1e-3)
    norm.nu[1] = 0  # a constant feature is only centred
    assert norm(torch.tensor([2 + 6.5**0.5, 3])).tolist() == pytest.approx([1, 3], abs=1e-3)


def test_popart_moves_its_statistics_but_not_its_predictions():
    popart, raw = PopArtLayer(2), torch.ones(1, 2, 1)
    for _ in range(200):
        popart.update_stats(
            torch.tensor([[[5.0], [500]], [[9e9], [9e9]]]), torch.tensor([[[1]], [[0]]])
        )
    assert popart.mu.flatten().tolist() == pytest.approx([5, 500], rel=0.01)
    assert popart(raw, normalized=False).flatten().tolist() == [10, 10]
    torch.testing.assert_close(popart(raw) * popart.sigma + popart.mu, 10 * raw)


def test_sigma_reparam_has_unit_norm_and_never_acts_on_stale_weights():
    layer, x = SigmaReparam(6, 4).eval(), torch.randn(3, 6)
    assert torch.linalg.matrix_norm(layer.effective_weight(), 2).item() == pytest.approx(
        1, abs=1e-4
    )
    with torch.no_grad():
        before = layer(x)
        layer.load_state_dict(SigmaReparam(6, 4).state_dict())
        after = layer(x)
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, layer(x))


def test_positions():
    expected = [math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)]
    assert FixedPosEmb(4)(torch.tensor([3]))[0].tolist() == pytest.approx(expected, abs=1e-6)
    turned = rotate(torch.tensor([[[[1.0, 1, 0, 0]]]]), *RotaryPosEmb(1, 4)(torch.tensor([3])))
    assert turned.flatten().tolist() == pytest.approx([expected[i] for i in (1, 3, 0, 2)], abs=1e-6)
    with pytest.raises(ConfigError, match="reached step 9.*max_time_idx"):
        LearnablePosEmb(4, max_time_idx=8)(torch.tensor([9]))


@pytest.mark.parametrize("activation", ["leaky_relu", "relu", "gelu", "mish", "adaptive"])
@pytest.mark.parametrize("norm", [None, "layer", "rmsnorm", "unitball", "hypersphere", "simnorm"])
def test_every_activation_and_norm_has_a_right_gradient(activation, norm):
    mlp = MLP(3, 8, 2, 2, activation, norm).double()
    assert torch.autograd.gradcheck(
        mlp, torch.randn(1, 2, 3, dtype=torch.double, requires_grad=True)
    )


def test_norms_give_the_stated_lengths():
    x = torch.randn(5, 16)
    for method, length in [("unitball", 1.0), ("hypersphere", 4.0), ("rmsnorm", 4.0)]:
        assert Normalization(method, 16)(x).norm(dim=-1).tolist() == pytest.approx(
            [length] * 5, 1e-3
        )
    assert symlog(torch.tensor(1 - math.e)).item() == pytest.approx(-1)
    torch.testing.assert_close(symexp(symlog(x)), x)


def test_discrete_probabilities_are_clamped_and_sampled_at_their_rates():
    family = dists.Discrete(4)
    assert family(torch.tensor([50.0, 0, 0, 0])).probs[0].item() == pytest.approx(0.99 / 0.993)
    dist = family(torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(20_000, 4))
    for rates in (family.choose(dist, True).flatten().bincount(), family.sample(dist, 1)[0].sum(0)):
        assert (rates / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.012)


def test_a_policy_over_thousands_of_actions_still_has_a_gradient():
    logits = torch.zeros(5000, requires_grad=True)
    dists.Discrete(5000)(logits).logits[0].backward()
    assert logits.grad[0] > 0.9


@pytest.mark.parametrize("family_type", [dists.TanhGaussian, dists.Beta, dists.GMM])
def test_continuous_densities_integrate_to_one_and_match_their_samples(family_type):
    family = family_type(1, clip_actions_on_log_prob=(-0.99999, 0.99999))
    vec, grid = 0.3 * torch.randn(family.input_dimension), torch.linspace(-1, 1, 20_001)[:, None]
    mass = family.log_prob(family(vec), grid).exp() * 1e-4
    assert mass.sum().item() == pytest.approx(1, abs=0.01)
    many = family(vec.expand(20_000, -1))
    assert family.choose(many, True).mean().item() == pytest.approx(
        (mass * grid).sum().item(), abs=0.02
    )
    entropy = -(mass * (mass * 1e4).clamp(min=1e-30).log()).sum().item()
    assert family.entropy(many).mean().item() == pytest.approx(entropy, abs=0.03)


def test_the_gaussians_deviation_and_greedy_action():
    family = dists.TanhGaussian(1)
    dist = family(torch.tensor([0.5, 0]))
    assert dist.base.scale.item() == pytest.approx(math.exp(-1.5))
    assert family.choose(dist, False).item() == pytest.approx(math.tanh(0.5))


def test_bits_average_their_log_probabilities_and_parts_add_them():
    bits = dists.Multibinary(2)
    dist = bits(torch.tensor([0.8, 0.4]).logit())
    assert bits.log_prob(dist, torch.ones(2)).item() == pytest.approx(math.log(0.32) / 2)
    assert bits.choose(dist, False).tolist() == [1, 0]
    parts = dists.MultiDiscrete(5, [2, 3])
    dist = parts(torch.tensor([0.8, 0.2, 0.1, 0.2, 0.7]).log())
    assert parts.log_prob(dist, torch.tensor([1, 0, 0, 0, 1])).item() == pytest.approx(
        math.log(0.56)
    )
    assert parts.choose(dist, False).tolist() == [0, 2]


def test_projecting_the_state_once_equals_an_mlp_on_the_joined_input():
    critics = NCritics(5, 3, False, GAMMAS, num_critics=2, d_hidden=8, n_layers=1)
    state, action, net = torch.randn(2, 4, 5), torch.rand(3, 2, 4, 2, 3) * 0.9, critics.net
    joined = torch.cat([state[1, 2], torch.tensor([math.log(11)]), action[2, 1, 2, 1]])
    first = torch.cat([net.state_weight[8:], net.extra_weight[1].T], dim=1)
    hidden = torch.nn.functional.leaky_relu(first @ joined + net.state_bias[8:])
    expected = hidden @ net.weights[0][1] + net.biases[0][1, 0]
    torch.testing.assert_close(critics(state, action)[2, 1, 2, 1, 1], expected)


@pytest.mark.parametrize("critics", [1, 3])
def test_the_critics_shortcuts_equal_the_general_ways(critics):
    state = torch.randn(2, 4, 5)
    discrete = NCritics(5, 3, True, GAMMAS, critics)
    torch.testing.assert_close(
        discrete.action_values(state), BaseCriticHead.action_values(discrete, state)
    )
    continuous, actions = NCritics(5, 3, False, GAMMAS, critics), torch.rand(2, 1, 2, 4, 2, 3)
    general = BaseCriticHead.judge(continuous, state, *actions)
    torch.testing.assert_close(continuous.judge(state, *actions), general)


def test_bin_labels_honour_a_bound_of_zero():
    options = {"min_return": 0, "max_return": 4, "output_bins": 5, "use_symlog": False}
    critics = NCriticsTwoHot(5, 3, True, GAMMAS, **options)
    labels = critics.raw_vals_to_labels(torch.tensor([[1.25], [-7], [9]]))
    assert labels.tolist() == [[0, 0.75, 0.25, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]
    critics = NCriticsTwoHot(5, 3, True, GAMMAS, label_type="hlgauss", sigma=0.5, **options)
    assert critics.raw_vals_to_labels(torch.tensor([2.0]))[2].item() == pytest.approx(
        0.6827, abs=1e-3
    )


@pytest.mark.parametrize("label_type", ["twohot", "hlgauss"])
def test_bins_start_at_the_given_value(label_type):
    critics = NCriticsTwoHot(5, 3, True, GAMMAS, label_type=label_type, init_value=-123)
    values = critics.bin_dist_to_raw_vals(critics(torch.randn(1, 2, 5), torch.rand(1, 1, 2, 2, 3)))
    torch.testing.assert_close(values, torch.full_like(values, -123), rtol=0.01, atol=0)


def test_a_mixtures_entropy_has_the_right_gradient_and_its_modes_start_apart():
    family, vec = dists.GMM(1, gmm_modes=1), torch.tensor([0.0, -3, 0], requires_grad=True)
    family.entropy(family(vec.expand(200_000, 3))).mean().backward()
    # For a narrow Gaussian the entropy is ln(std) plus a constant.
    assert vec.grad[1].item() == pytest.approx(0.974, abs=0.05)
    assert Actor(
        4, 1, False, GAMMAS, continuous_dist_type=dists.GMM, zero_output=True
    ).mlp.output.weight.any()


@pytest.mark.parametrize("shape", [(5, 3), (200, 3, 4), (64, 32)])
@pytest.mark.parametrize("log", [False, True])
def test_a_short_softmax_is_torchs_with_its_gradient(shape, log):
    logits, weights = torch.randn(shape, requires_grad=True), torch.randn(shape)
    outputs = short_softmax(logits, log), (logits.log_softmax if log else logits.softmax)(-1)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, weights) for one in outputs))
