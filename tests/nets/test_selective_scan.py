import math

import numpy as np
import pytest
import torch

from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders.selective_scan import selective_scan

CPU = torch.device("cpu")


def random_inputs(tokens, channels=3, states=2, dtype=torch.float64):
    torch.manual_seed(0)
    x, dt = torch.randn(tokens, channels), torch.rand(tokens, channels)
    a, (b, c) = -torch.rand(states, channels), torch.randn(2, tokens, states)
    return [tensor.to(dtype).clone().requires_grad_() for tensor in (x, dt, a, b, c)]


def test_a_state_that_halves_each_step():
    x, ones = torch.tensor([[8.0], [1], [4], [0], [2]]), torch.ones(5, 1)
    packing = Packing(np.array([2, 3]), 4, CPU)
    y = selective_scan(x, ones, torch.tensor([[-math.log(2)]]), 2 * ones, 3 * ones, packing)
    torch.testing.assert_close(y[:, 0], 6 * torch.tensor([8.0, 5, 4, 2, 3]))


@pytest.mark.parametrize("lengths", [[1], [2, 10, 5, 4], [7, 7]])
def test_the_backward_pass_matches_finite_differences(lengths):
    packing = Packing(np.array(lengths), max(lengths), CPU)
    inputs = random_inputs(sum(lengths))
    assert torch.autograd.gradcheck(lambda *parts: selective_scan(*parts, packing), inputs)


def test_it_keeps_far_less_than_a_state_for_each_timestep():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        selective_scan(*random_inputs(400, 64, 32), Packing(np.array([400]), 400, CPU))
    assert sum(tensor.numel() for tensor in saved) < 400 * 64 * 32 / 4


@pytest.mark.gpu
@pytest.mark.real_card
def test_the_cuda_kernel_agrees_with_the_plain_scan():
    pytest.importorskip("mamba_ssm")
    results = []
    for device in (CPU, torch.device("cuda")):
        inputs = random_inputs(45, 32, 16, torch.float32)
        packing = Packing(np.array([5, 40]), 40, device)
        y = selective_scan(*(tensor.to(device) for tensor in inputs), packing)
        results.append([y.cpu(), *torch.autograd.grad(y.sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
