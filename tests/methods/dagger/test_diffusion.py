import math

import pytest
import torch

from amago_like.methods.dagger import MaskedDiffusion

MASK, SCHEDULES = 3, ["linear", "cosine", "cosine_sq"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("schedule", "alpha", "weight"),
    [
        ("linear", 0.5, 2.0),
        ("cosine", 0.5**0.5, math.pi / 2 * 0.5**0.5 / (1 - 0.5**0.5)),
        ("cosine_sq", 0.5, math.pi),
    ],
)
def test_the_schedules_half_way(schedule, alpha, weight):
    diffusion, times = MaskedDiffusion(schedule), torch.tensor([0.0, 0.5, 1.0])
    assert diffusion.alpha(times).tolist() == pytest.approx([1, alpha, 0], abs=1e-6)
    assert diffusion.weight(times)[1].item() == pytest.approx(weight)
    assert diffusion.weight(torch.tensor([1e-5])).item() <= 1000


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_masked_share_follows_alpha_and_guessing_costs_ln_classes(schedule):
    diffusion, plans = MaskedDiffusion(schedule), torch.zeros(2000, 400, dtype=torch.long)
    tokens, times = diffusion.corrupt(plans, MASK)
    shares = (tokens == MASK).float().mean(1)
    assert (shares - (1 - diffusion.alpha(times))).abs().mean() < 0.02
    loss = diffusion.loss(torch.zeros(*plans.shape, 3), plans, tokens == MASK, times)
    assert loss.item() == pytest.approx(math.log(3), rel=0.05)


def test_losses_by_hand_and_unknown_tokens():
    logits = torch.tensor([[[0.5, 0.5], [0.25, 0.75]], [[0.9, 0.1], [0.5, 0.5]]]).log()
    plans, times = torch.tensor([[0, 1], [1, -1]]), torch.tensor([0.5, 0.25])
    scored = torch.tensor([[True, True], [True, False]])
    first, second = -math.log(0.5 * 0.75), -math.log(0.1)
    bound = MaskedDiffusion().loss(logits, plans, scored, times)
    assert bound.item() == pytest.approx((2 * first / 2 + 4 * second / 2) / 2)
    plain = MaskedDiffusion(weighted=False)
    assert plain.loss(logits, plans, scored, times).item() == pytest.approx((first + second) / 3)
    nothing = plain.loss(logits.requires_grad_(), plans, scored & False, times)
    assert nothing.item() == 0 and nothing.requires_grad
    assert (plain.corrupt(torch.full((50, 2), -1), MASK)[0] == MASK).all()


def test_the_three_ways_of_remasking():
    sure, filled = torch.tensor([[0.0, math.log(3), 0.5]]), torch.tensor([[True, True, False]])

    def chances(kind, most):
        return (
            MaskedDiffusion(remasking=kind, eta=0.2).remask_chance(most, sure, filled)[0].tolist()
        )

    assert chances("rescale", 0.5) == pytest.approx([0.1] * 3)
    assert chances("cap", 0.5) == pytest.approx([0.2] * 3)
    assert chances("cap", 0.1) == pytest.approx([0.1] * 3)
    assert chances("conf", 0.5) == pytest.approx([0.075, 0.025, 0])


def watched(probabilities):
    calls = []

    def denoise(tokens, times):
        calls.append((tokens, times[0].item()))
        return torch.tensor(probabilities).log().expand(*tokens.shape, -1)

    return denoise, calls


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("kind", "eta"), [("cap", 0), ("cap", 0.3), ("rescale", 1), ("conf", 1)])
def test_sampling_keeps_to_the_schedule_and_leaves_no_mask(schedule, kind, eta):
    diffusion = MaskedDiffusion(schedule, steps=4, remasking=kind, eta=eta)
    denoise, calls = watched([0.5, 0.3, 0.2])
    assert (diffusion.sample(denoise, torch.full((500, 32), MASK), MASK) != MASK).all()
    assert [time for _, time in calls] == [1, 0.75, 0.5, 0.25]
    for tokens, time in calls:
        visible = diffusion.alpha(torch.tensor(time)).item()
        assert (tokens != MASK).float().mean().item() == pytest.approx(visible, abs=0.04)
    pairs = zip(calls, calls[1:], strict=False)
    assert any(((a != MASK) & (b == MASK)).any() for (a, _), (b, _) in pairs) == (eta > 0)


def test_temperature_and_top_p():
    denoise, _ = watched([0.2, 0.5, 0.3])  # squared: 0.105, 0.658, 0.237
    plans = MaskedDiffusion(steps=1, top_p=0.8).sample(denoise, torch.full((500, 20), MASK), MASK)
    shares = plans.flatten().bincount() / plans.numel()
    assert shares.tolist() == pytest.approx([0, 25 / 34, 9 / 34], abs=0.02) and shares[0] == 0


def test_greedy_decoding_fills_an_equal_share_each_round_surest_first():
    sureness = torch.linspace(0.51, 0.99, 64)
    denoise, calls = watched(torch.stack([1 - sureness, sureness], -1).tolist())
    plans = MaskedDiffusion().decode_greedily(denoise, torch.full((1, 64), MASK), MASK)
    assert (plans == 1).all()
    assert [int((tokens != MASK).sum()) for tokens, _ in calls] == [0, 12, 25, 38, 51]
    assert [time for _, time in calls] == pytest.approx([1, 0.8, 0.6, 0.4, 0.2])
    assert (calls[1][0][0, -12:] == 1).all()
