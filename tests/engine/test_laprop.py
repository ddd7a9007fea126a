import pytest
import torch

from amago_like.engine import LaProp


def test_two_steps_by_hand():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = LaProp([weight], lr=0.1, momentum=0.5, variance_decay=0.5, clip=None)
    found = []
    for gradient in (2.0, -4.0):
        weight.grad = torch.tensor([gradient])
        optimizer.step()
        found.append(weight.item())
    normalised = -4 / ((0.25 * 4 + 0.5 * 16) / 0.75) ** 0.5
    assert found == pytest.approx([-0.1, -0.1 - 0.1 * (0.25 + 0.5 * normalised) / 0.75])


def test_each_gradient_is_clipped_by_its_own_parameters_norm():
    weights = [torch.nn.Parameter(torch.tensor(v)) for v in ([3.0, 4], [0.0, 0], [9.0, 9], [1.0])]
    for weight, gradient in zip(weights, ([0.0, 30], [1.0, 0], [0.5, 0], [0.0]), strict=True):
        weight.grad = torch.tensor(gradient)
    LaProp(weights, lr=0.1).step()
    assert [w.grad.norm().item() for w in weights] == pytest.approx([1.5, 3e-4, 0.5, 0])
    assert weights[-1].item() == 1
